//! Carries out the admin API's calls about images.

use std::path::Path;

use anyhow::Result;
use protocol::bail_with_code;

use super::api;
use crate::image::{Credentials, LayerProgress, Listed, Progress};
use crate::pod::{App, Pods};

/// Returns the named image with its configuration. If `name` is empty, it returns all images,
/// without theirs.
pub fn list(pods: &Pods, name: &str) -> Result<api::ImageList> {
    if name.is_empty() {
        let entries = pods.images.list();
        let images = entries.iter().map(|entry| describe(pods, entry)).collect();
        return Ok(api::ImageList { images });
    }

    let entry = pods.images.get(name)?;
    let image = api::Image {
        config: String::from_utf8_lossy(&entry.image.config_json).into(),
        ..describe(pods, &entry)
    };
    Ok(api::ImageList {
        images: vec![image],
    })
}

/// Pulls an image with the credentials in the request, and describes it.
pub async fn pull(pods: &Pods, asked: api::PullRequest) -> Result<api::Image> {
    let credentials = Credentials {
        login: non_empty(asked.login),
        identity_token: non_empty(asked.identity_token),
        registry_token: non_empty(asked.registry_token),
        ..Credentials::default()
    };
    let image = pods.images.clone().pull(&asked.name, credentials).await?;
    let entry = pods.images.get(image.id.hex())?;
    Ok(describe(pods, &entry))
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

/// Imports the images in a directory or an archive, and describes them. It blocks.
pub fn import(pods: &Pods, asked: &api::Transfer) -> Result<api::ImageList> {
    let name = non_empty(asked.name.clone());
    let ids = pods.images.import(absolute_path(asked)?, name.as_deref())?;

    let mut images = Vec::new();
    for id in &ids {
        let entry = pods.images.get(id.hex())?;
        images.push(describe(pods, &entry));
    }
    Ok(api::ImageList { images })
}

/// Writes an archive of an image, or of an app's files if the request names an app. It blocks.
pub fn export(pods: &Pods, asked: &api::Transfer) -> Result<()> {
    if !asked.app_id.is_empty() {
        let app = pods.app(&asked.app_id)?;
        return pods.export_app(&app, &asked.name, absolute_path(asked)?);
    }

    let entry = pods.images.get(&asked.name)?;
    let (tag, _) = entry.best_names(&asked.name);
    let name = tag.cloned().unwrap_or_default();
    pods.images
        .export(&entry.image, None, &name, absolute_path(asked)?)
}

fn absolute_path(asked: &api::Transfer) -> Result<&Path> {
    if !asked.path.starts_with('/') {
        bail_with_code!(InvalidArgument, "the path {:?} is not absolute", asked.path);
    }
    Ok(Path::new(&asked.path))
}

fn non_empty(text: String) -> Option<String> {
    if text.is_empty() { None } else { Some(text) }
}

fn describe(pods: &Pods, entry: &Listed) -> api::Image {
    let users = pods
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
        config: String::new(),
    }
}

/// Returns whether the app has the image as its root or as a volume.
fn uses_image(app: &App, entry: &Listed) -> bool {
    let id = &entry.image.id;
    app.record.image_id == *id || app.record.volume_images.values().any(|volume| volume == id)
}
