//! Carries out the admin API's calls about images.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use protocol::bail_with_code;

use super::api;
use crate::image::{Credentials, ImageEntry, LayerProgress, Progress};
use crate::length_limits;
use crate::pod::App;
use crate::services::Services;
use crate::support::thread::outside_pool;

/// Returns the named image with its configuration. If `name` is empty, it returns all images,
/// without theirs.
pub fn list(services: &Services, name: &str) -> Result<api::ImageList> {
    if name.is_empty() {
        let entries = services.images.list();
        let shares = services.images.shares();
        let apps = services.index.apps();
        let held = apps.iter().flat_map(|app| app.layer_ids()).collect();
        let with_own_size = |entry: &ImageEntry| api::Image {
            own_size: shares.own_size_of(&entry.image, &held),
            ..describe(services, entry)
        };
        return Ok(api::ImageList {
            images: entries.iter().map(with_own_size).collect(),
            total_size: services.images.usage().bytes,
        });
    }

    let entry = services.images.get(name)?;
    let image = api::Image {
        config: String::from_utf8_lossy(&entry.image.config_json).into(),
        ..describe(services, &entry)
    };
    Ok(api::ImageList {
        images: vec![image],
        total_size: 0,
    })
}

/// Pulls an image with the credentials in the request, and describes it.
pub async fn pull(services: &Services, asked: api::PullRequest) -> Result<api::Image> {
    let credentials = Credentials {
        login: non_empty(asked.login),
        identity_token: non_empty(asked.identity_token),
        registry_token: non_empty(asked.registry_token),
        follows_server: true,
        ..Credentials::default()
    };
    let platform = non_empty(asked.platform)
        .map(|text| text.parse())
        .transpose()?;
    let image = services
        .images
        .clone()
        .pull(&asked.name, credentials, platform)
        .await?;
    let entry = services.images.get(image.id.hex())?;
    Ok(describe(services, &entry))
}

/// Describes a pull that is under way.
pub fn progress(pull: &Progress) -> api::Pull {
    api::Pull {
        name: pull.name.clone(),
        started_at: pull.started_at,
        source: pull.source(),
        layers: pull
            .layers()
            .iter()
            .map(|layer| layer_progress(layer))
            .collect(),
    }
}

fn layer_progress(layer: &LayerProgress) -> api::LayerProgress {
    let (fetched, phase) = layer.state();
    api::LayerProgress {
        digest: layer.digest.to_string(),
        size: layer.size,
        fetched,
        phase: phase.into(),
    }
}

/// Imports the images in a directory or an archive, and describes them. The archive may be a
/// pipe, whose writer can take for ever.
pub async fn import(services: Arc<Services>, asked: api::Transfer) -> Result<api::ImageList> {
    outside_pool(move || import_and_describe(&services, &asked)).await
}

fn import_and_describe(services: &Services, asked: &api::Transfer) -> Result<api::ImageList> {
    let name = non_empty(asked.name.clone());
    let ids = services
        .images
        .import(absolute_path(asked)?, name.as_deref())?;

    let mut images = Vec::new();
    for id in &ids {
        let entry = services.images.get(id.hex())?;
        images.push(describe(services, &entry));
    }
    Ok(api::ImageList {
        images,
        total_size: 0,
    })
}

/// Writes an archive of an image, or of an app's files if the request names an app. The path may
/// be on a network's filesystem that does not answer.
pub async fn export(services: Arc<Services>, asked: api::Transfer) -> Result<api::Empty> {
    outside_pool(move || write_archive(&services, &asked)).await?;
    Ok(api::Empty {})
}

fn write_archive(services: &Services, asked: &api::Transfer) -> Result<()> {
    if !asked.app_id.is_empty() {
        let app = services.index.app(&asked.app_id)?;
        return services
            .apps
            .export(&app, &asked.name, absolute_path(asked)?);
    }

    let entry = services.images.get(&asked.name)?;
    let (tag, _) = entry.best_names(&asked.name);
    let name = tag.cloned().unwrap_or_default();
    let path = absolute_path(asked)?;
    let export = services.images.prepare_export(&entry.image, None, &name)?;
    export.write_to(path)
}

fn absolute_path(asked: &api::Transfer) -> Result<&Path> {
    length_limits::check_path("the path", &asked.path)?;
    if !asked.path.starts_with('/') {
        bail_with_code!(InvalidArgument, "the path {:?} is not absolute", asked.path);
    }
    Ok(Path::new(&asked.path))
}

fn non_empty(text: String) -> Option<String> {
    if text.is_empty() { None } else { Some(text) }
}

fn describe(services: &Services, entry: &ImageEntry) -> api::Image {
    let users = services
        .index
        .apps()
        .iter()
        .filter(|app| uses_image(app, entry))
        .count();
    api::Image {
        id: entry.image.id.to_string(),
        tags: entry.tags().cloned().collect(),
        digests: entry.digests.clone(),
        size: entry.image.size(),
        pinned: entry.pinned,
        apps: users.try_into().unwrap_or(u32::MAX),
        ..api::Image::default()
    }
}

/// Returns whether the app has the image as its root or as a volume.
fn uses_image(app: &App, entry: &ImageEntry) -> bool {
    let id = &entry.image.id;
    app.image_id == *id || app.volume_images.values().any(|volume| volume == id)
}
