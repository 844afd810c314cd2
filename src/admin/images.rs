//! Images, as the admin API describes them.

use std::path::Path;

use anyhow::Result;
use protocol::bail_with_code;

use super::api;
use crate::image::{Credentials, Listed, Progress};
use crate::pod::Pods;

pub fn list(pods: &Pods, name: &str) -> Result<api::ImageList> {
    if name.is_empty() {
        return Ok(api::ImageList {
            images: pods
                .images
                .list()
                .iter()
                .map(|listed| describe(pods, listed))
                .collect(),
        });
    }
    let listed = pods.images.get(name)?;
    Ok(api::ImageList {
        images: vec![api::Image {
            config: String::from_utf8_lossy(&listed.image.config_json).into(),
            ..describe(pods, &listed)
        }],
    })
}

pub async fn pull(
    pods: &Pods,
    api::PullRequest {
        name,
        login,
        identity_token,
        registry_token,
    }: api::PullRequest,
) -> Result<api::Image> {
    let present = |text: String| (!text.is_empty()).then_some(text);
    let credentials = Credentials {
        login: present(login),
        identity_token: present(identity_token),
        registry_token: present(registry_token),
        ..Credentials::default()
    };
    let image = pods.images.clone().pull(&name, credentials).await?;
    Ok(describe(pods, &pods.images.get(image.id.hex())?))
}

pub fn progress(pull: &Progress) -> api::Pull {
    let layer = |layer: &std::sync::Arc<crate::image::LayerProgress>| {
        let (fetched, phase) = layer.state();
        api::LayerProgress {
            digest: layer.digest.to_string(),
            size: layer.size,
            fetched,
            phase: phase.into(),
        }
    };
    api::Pull {
        name: pull.name.clone(),
        started_at: pull.started_at,
        source: pull.source(),
        layers: pull.layers().iter().map(layer).collect(),
    }
}

pub fn import(pods: &Pods, asked: &api::Transfer) -> Result<api::ImageList> {
    let ids = pods.images.import(
        path(asked)?,
        Some(asked.name.as_str()).filter(|name| !name.is_empty()),
    )?;
    Ok(api::ImageList {
        images: ids
            .iter()
            .map(|id| Ok(describe(pods, &pods.images.get(id.hex())?)))
            .collect::<Result<_>>()?,
    })
}

pub fn export(pods: &Pods, asked: &api::Transfer) -> Result<()> {
    if !asked.app_id.is_empty() {
        return pods.export_app(&*pods.app(&asked.app_id)?, &asked.name, path(asked)?);
    }
    let listed = pods.images.get(&asked.name)?;
    let name = listed
        .best_names(&asked.name)
        .0
        .cloned()
        .unwrap_or_default();
    pods.images.export(&listed.image, None, &name, path(asked)?)
}

fn path(asked: &api::Transfer) -> Result<&Path> {
    if !asked.path.starts_with('/') {
        bail_with_code!(InvalidArgument, "the path {:?} is not absolute", asked.path);
    }
    Ok(Path::new(&asked.path))
}

fn describe(pods: &Pods, listed: &Listed) -> api::Image {
    let id = &listed.image.id;
    let users = pods.apps().into_iter().filter(|app| {
        app.record.image_id == *id || app.record.volume_images.values().any(|it| it == id)
    });
    api::Image {
        id: id.to_string(),
        tags: listed.tags().cloned().collect(),
        digests: listed.digests.clone(),
        size: listed.image.size(),
        pinned: listed.pinned,
        apps: users.count().try_into().unwrap_or(u32::MAX),
        config: String::new(),
    }
}
