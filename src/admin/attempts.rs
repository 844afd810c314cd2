//! Creates the next attempt of one of the command line's apps.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use oci_spec::runtime::Spec;
use protocol::{bail_with_code, bundle, oci};

use super::{api, rotation, volumes};
use crate::pod::App;
use crate::request::{AppConfig, Volume};
use crate::services::Services;
use crate::support::{blocking, disk, text};

/// Creates the attempt that follows an app, and keeps only that app of the earlier ones. An app
/// that nobody has tried to start has nothing to keep, so the one before it stays instead.
pub async fn renew(services: Arc<Services>, asked: api::Renewal) -> Result<api::Id> {
    let last = services.index.app(&asked.id)?;
    let pod = last.pod.clone();
    if !last.config.by_cli || last.is_running() {
        bail_with_code!(
            FailedPrecondition,
            "start {last} again: it is running, or is kubelet's"
        );
    }

    let mut config = match asked.replacement {
        Some(replacement) => volumes::app_config(&services, &pod, replacement).await?,
        None => same_again(&services, &last),
    };
    let name = &last.config.name;
    config.name = name.clone();
    config.name.attempt = name.attempt.saturating_add(1);
    // No app has an `@` in its name.
    config.log_path = format!("{}@{}.log", name.name, config.name.attempt);
    // Nobody is attached to a new attempt, so its input must outlast the first who comes.
    config.stdin_once = false;

    let earlier = last.clone();
    let config = blocking(move || with_image_volumes(&earlier, config))
        .await
        .with_context(|| format!("keep the volumes of {last}"))?;

    // Nothing is removed before this has succeeded, or a failure would lose the app.
    let next = services.apps.create(pod.clone(), config).await?;
    if !last.has_exited() {
        services.apps.remove(&last).await?;
        return Ok(api::Id {
            id: next.id.clone(),
        });
    }
    for app in pod.apps() {
        let other = &app.config.name;
        if app.config.by_cli && other.name == name.name && other.attempt < name.attempt {
            services.apps.remove(&app).await?;
            blocking(move || rotation::remove_logs(&app)).await?;
        }
    }
    Ok(api::Id {
        id: next.id.clone(),
    })
}

/// Returns an app's request, for the image that it had. The name may lead to another by now, and
/// that is used only if the app's own is gone.
fn same_again(services: &Services, app: &App) -> AppConfig {
    let mut config = app.config.clone();
    let id = app.image_id.to_string();
    if services.images.get(&id).is_ok() {
        config.image.reference = id;
    } else {
        config.image.reference = config.image.as_written.clone();
    }
    config
}

/// Adds to `config` the directories that `last` has for its image's VOLUMEs. Those in its bundle
/// are first moved to the pod's directory, which outlives it.
fn with_image_volumes(last: &App, mut config: AppConfig) -> Result<AppConfig> {
    let kept_dir = last.pod.kept_volumes_dir();
    let bundle_dir = last.bundle();
    let mut kept = last.config.volumes.clone();
    kept.retain(|volume| Path::new(&volume.host_path).starts_with(&kept_dir));

    // An app that did not start may have only a part of the image's files.
    if last.status().started_at != 0 {
        let spec: Spec = text::read_json(&bundle_dir.join(bundle::CONFIG))?;
        for mount in oci::mounts(&spec) {
            let Some(source) = mount.source() else {
                continue;
            };
            if source.parent() != Some(&bundle_dir) || !disk::name(source).starts_with("volume-") {
                continue;
            }

            let target = kept_dir.join(format!("{}-{}", last.id, disk::name(source)));
            if source.exists() {
                fs::create_dir_all(&kept_dir)?;
                fs::rename(source, &target)?;
                disk::sync_parent(&target)?;
            }
            if target.exists() {
                kept.push(Volume {
                    destination: disk::to_text(mount.destination()),
                    host_path: disk::to_text(&target),
                    relabel: true,
                    ..Volume::default()
                });
            }
        }
    }

    for volume in kept {
        let destination = Path::new(&volume.destination);
        if !config
            .volumes
            .iter()
            .any(|other| Path::new(&other.destination) == destination)
        {
            config.volumes.push(volume);
        }
    }
    Ok(config)
}
