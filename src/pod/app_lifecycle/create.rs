//! Adds an app to a pod.
//!
//! This writes the app's bundle, and starts no process. The supervisor first hears of the app when
//! it is started.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use oci_spec::runtime::Spec;
use prost::Message;
use protocol::bundle::{CONFIG, STATUS};
use protocol::{bail_with_code, oci};

use super::labels::relabel_files;
use super::{AppLifecycle, START_MESSAGE};
use crate::bundle::PreparedBundle;
use crate::flavour::Feature;
use crate::image::{Image, ImageEntry};
use crate::nri::api::Event;
use crate::pod::plugins::NewApp;
use crate::pod::record::{AppRecord, Stored};
use crate::pod::{App, Change, Pod, journal};
use crate::request::{AppConfig, ImageName, Scope};
use crate::support::{blocking, disk, id, step, tree};
use crate::{bundle, network};

impl AppLifecycle {
    /// Creates an app. Repeating the request for an app that has not started returns that app.
    pub async fn create(self: &Arc<Self>, pod: Arc<Pod>, config: AppConfig) -> Result<Arc<App>> {
        journal::tag_call_with_app(&config.name);
        let action = format!("create app {} in {pod}", config.name.name);
        self.find_or_create_app(&pod, config).await.context(action)
    }

    async fn find_or_create_app(
        self: &Arc<Self>,
        pod: &Arc<Pod>,
        mut config: AppConfig,
    ) -> Result<Arc<App>> {
        let _name_lock = self.names.lock((pod.id.clone(), config.name.clone())).await;
        let _pod_lock = pod.change_lock.read().await;
        pod.expect_ready()?;
        self.index.unread().check_apps_of(&pod.id)?;
        if let Some(setting) = &pod.unknown_setting {
            bail_with_code!(
                FailedPrecondition,
                "its pod has {setting}, which only a later release of nacelle knows"
            );
        }

        if let Scope::Target(target) = &mut config.security.pid {
            *target = pid_target(pod, target)?.id.clone();
        }

        if config.by_cli && config.name.attempt == 0 {
            check_name_is_free(pod, &config.name.name)?;
        }
        let existing = pod
            .apps()
            .into_iter()
            .find(|app| app.config.name == config.name);
        if let Some(app) = existing {
            if app.config == config && !app.is_running() && !app.has_exited() {
                return Ok(app);
            }
            bail_with_code!(AlreadyExists, "its name is reserved for {}", app.id);
        }

        let id = id::random()?;
        let id_lock = self.ids.lock(id.clone()).await;
        let no_new_plugins = self.plugins.hold_new_plugins_back().await;
        let lifecycle = self.clone();
        let pod = pod.clone();
        let app = Arc::new(blocking(move || lifecycle.create_bundle(id, &pod, &config)).await?);
        self.index.insert_app(&app);
        drop((id_lock, no_new_plugins));

        app.publish_event(Change::Created);
        self.report(Event::PostCreateContainer, &app).await;
        Ok(app)
    }

    /// Builds a new app's spec, lets the plugins adjust it, and writes the bundle. This blocks.
    fn create_bundle(
        self: &Arc<Self>,
        id: String,
        pod: &Arc<Pod>,
        config: &AppConfig,
    ) -> Result<App> {
        let entry = self.trusted_image(&config.image)?;
        let volume_images = self.volume_images(config)?;

        let target_pid = match &config.security.pid {
            Scope::Target(target) => {
                Some(pid_target(pod, target)?.status().pid).filter(|pid| *pid != 0)
            }
            _ => None,
        };

        let supervisor = pod.supervisor_info.get().cloned().unwrap_or_default();
        let request = bundle::Request {
            id: &id,
            app: config,
            pod: &pod.config,
            flavour: &pod.flavour,
            image: &entry.image,
            volume_images: &volume_images,
            pod_id: &pod.id,
            pod_selinux_level: pod.selinux_level.as_deref(),
            pod_dir: &pod.dir,
            cgroup: &pod.app_cgroup(&id).path(),
            shared_paths: &supervisor.shared_paths,
            supervisor_pid: pod.supervisor_pid(),
            target_pid,
            has_unified_cgroups: pod.cgroup.is_unified(),
            bundle: &pod.apps_dir().join(&id),
            layer_store: self.images.layer_dir(),
        };
        let draft = step("build the spec").in_scope(|| self.bundles.draft(request))?;

        let (image_tag, image_digest) = entry.best_names(config.image.most_telling());
        let new = NewApp {
            id: &id,
            pod,
            config,
            image_id: &entry.image.id,
            image_tag,
            image_digest,
        };
        self.create_with_plugins(&new, draft, |draft| {
            let _step = step("write the bundle").entered();
            self.save(&new, &request, draft.finish()?)
        })
    }

    /// Makes the changes to the host that a finished spec needs, and writes the app's bundle.
    fn save(
        &self,
        new: &NewApp<'_>,
        request: &bundle::Request<'_>,
        prepared: PreparedBundle,
    ) -> Result<App> {
        let NewApp { pod, config, .. } = *new;
        pod.expect_capabilities(&prepared.start.needs)?;
        if let Some(label) = &prepared.files_label {
            relabel_files(pod, config, label)?;
        }
        self.move_net_devices(pod, &prepared.spec)?;

        let mut layers = Vec::new();
        let mut volume_images = BTreeMap::new();
        for (name, image) in request.volume_images {
            layers.extend(image.layers.clone());
            volume_images.insert(name.clone(), image.id.clone());
        }
        layers.extend(request.image.layers.clone());

        let is_adjusted = prepared.resources != config.resources;
        let mut record = AppRecord {
            created_at: protocol::now(),
            image_id: request.image.id.clone(),
            image_config_base64: Some(BASE64_STANDARD.encode(&request.image.config_json)),
            image_tag: new.image_tag.cloned(),
            image_digest: new.image_digest.cloned(),
            layers: layers.iter().map(|layer| layer.chain_id.clone()).collect(),
            volume_images,
            identity: Stored::store(&prepared.identity),
            stop_signal: prepared.start.stop_signal,
            resized: is_adjusted.then(|| Stored::store(&prepared.resources)),
            project: None,
            config: Stored::store(config),
        };

        if let Err(error) = self.write_bundle(request.bundle, &prepared, &mut record) {
            if let Err(error) = tree::remove(request.bundle) {
                tracing::warn!("{error:#}");
            }
            return Err(error);
        }
        let app = App::new(new.id.into(), pod.clone(), record, layers);
        let mut start = prepared.start;
        // The ID holds only while this daemon runs, so the bundle's copy of the message lacks it.
        if pod.flavour.has(Feature::HostKernel) {
            let rules = oci::device_rules(&prepared.spec);
            start.device_filter = self.device_filters.lock().id_for(rules);
        }
        *app.start_message.lock() = Some(Box::new(start));
        Ok(app)
    }

    /// Creates an app's bundle. Only the record must survive a power cut, because no app is started
    /// from a bundle of an earlier boot.
    fn write_bundle(
        &self,
        dir: &Path,
        prepared: &PreparedBundle,
        record: &mut AppRecord,
    ) -> Result<()> {
        write_unsynced_files(dir, prepared)
            .with_context(|| format!("write the bundle {}", dir.display()))?;
        if let Some(quotas) = &self.quotas {
            let project = quotas.assign(dir, &prepared.start);
            record.project = Some(project.context("set the quota of its writable layer")?);
        }
        record.write(dir)?;
        disk::sync_parent(dir).with_context(|| format!("sync the parent of {}", dir.display()))
    }

    /// Returns an image, if the signature policy allows it.
    fn trusted_image(&self, name: &ImageName) -> Result<ImageEntry> {
        let entry = self.images.get(&name.reference)?;
        self.images.check_trust(&entry, name.most_telling())?;
        Ok(entry)
    }

    /// Returns the images that the app mounts as volumes, by the names that the request uses.
    fn volume_images(&self, config: &AppConfig) -> Result<BTreeMap<String, Arc<Image>>> {
        let mut images = BTreeMap::new();
        for volume in &config.volumes {
            if let Some(name) = &volume.image {
                let entry = self.trusted_image(name).context("mount an image volume")?;
                images.insert(name.reference.clone(), entry.image);
            }
        }
        Ok(images)
    }

    /// Moves into the pod the host's network interfaces that the app's spec names. They
    /// belong to the pod from then on.
    fn move_net_devices(&self, pod: &Pod, spec: &Spec) -> Result<()> {
        let Some(linux) = spec.linux() else {
            return Ok(());
        };
        for (host_name, device) in linux.net_devices().iter().flatten() {
            let attachment = pod.network().context("the pod has no network of its own")?;
            let pin = attachment.namespace();
            let name = device.name().as_ref().unwrap_or(host_name);
            self.cni
                .in_bridge_namespace(|| network::devices::move_into(&pin, host_name, name))
                .with_context(|| format!("move the network interface {host_name} into the pod"))?;
        }
        Ok(())
    }
}

/// Fails if the command line has added an app of this name already, whatever its attempt.
fn check_name_is_free(pod: &Pod, name: &str) -> Result<()> {
    let is_namesake = |app: &Arc<App>| app.config.by_cli && app.config.name.name == name;
    if pod.apps().iter().any(is_namesake) {
        bail_with_code!(
            AlreadyExists,
            "the pod has an app of that name; choose another with --name, or remove it with \
             `nacelle app rm {}/{name}`",
            pod.config.name.name
        );
    }
    Ok(())
}

/// Returns the app whose PID namespace a new app asks to join, by its ID or a prefix of that.
fn pid_target(pod: &Pod, prefix: &str) -> Result<Arc<App>> {
    let mut running = BTreeMap::new();
    for app in pod.running_apps() {
        running.insert(app.id.clone(), app);
    }
    match id::find(&running, prefix)? {
        Some(app) => Ok(app.clone()),
        None => bail_with_code!(
            InvalidArgument,
            "its target {prefix:?} is no running app of the pod"
        ),
    }
}

fn write_unsynced_files(dir: &Path, prepared: &PreparedBundle) -> std::io::Result<()> {
    fs::create_dir(dir)?;
    fs::write(dir.join(CONFIG), serde_json::to_vec(&prepared.spec)?)?;
    // The status file takes its disk block now, so that the app's start and exit can be recorded
    // on a full disk.
    fs::write(dir.join(STATUS), "\n")?;
    fs::write(dir.join(START_MESSAGE), prepared.start.encode_to_vec())
}
