//! Gives a pod the volumes and the apps that its manifest describes.

use anyhow::{Context, Result, bail, ensure};

use super::keeper::Plan;
use super::manifest::{Container, Facts, Manifest, Translation};
use super::pods;
use crate::admin::api::{ImageName, NewApp, PodVolume, Renewal};
use crate::cli::support::Client;
use crate::image::RunConfig;
use crate::support::go;

/// The part of an image's configuration that says how it is run.
#[derive(serde::Deserialize)]
struct ImageConfig {
    config: RunConfig,
}

/// Pulls the images of a manifest's containers by their policies, and checks their users.
pub async fn pull_images(client: &mut Client, translation: &Translation) -> Result<()> {
    let mut done = Vec::new();
    for container in &translation.containers {
        let wish = (&container.request.image, container.pull);
        if !done.contains(&wish) {
            container.pull.apply(client, wish.0).await?;
            done.push(wish);
        }
        user_of(client, container).await?;
    }
    Ok(())
}

/// Makes the volumes and creates the apps, without starting any. An app that the pod has already
/// gets its next attempt.
pub async fn from_manifest(client: &mut Client, pod_id: &str, manifest: &Manifest) -> Result<Plan> {
    let pod = pods::get(client, pod_id)
        .await?
        .context("the pod has been removed")?;
    let translation = manifest.translate(&Facts::of(&pod))?;

    for volume in translation.volumes {
        client
            .make_pod_volume(PodVolume {
                pod_id: pod_id.into(),
                ..volume
            })
            .await?;
    }
    for container in translation.containers {
        let request = NewApp {
            pod_id: pod_id.into(),
            user: user_of(client, &container).await?,
            ..container.request
        };
        match pods::latest(&pod, &request.name) {
            Some(last) => {
                let renewal = Renewal {
                    id: last.id.clone(),
                    replacement: Some(request),
                };
                client.renew_app(renewal).await?
            }
            None => client.add_app(request).await?,
        };
    }
    Ok(translation.plan)
}

/// Returns `USER[:GROUP]`, or nothing for the image's own. As for kubelet, only a number can show
/// that a user is not root.
async fn user_of(client: &mut Client, container: &Container) -> Result<String> {
    let NewApp {
        name, image, user, ..
    } = &container.request;
    let mut user = user.clone();
    if user.is_empty() && (container.must_not_be_root || container.group.is_some()) {
        let found = client
            .list_images(ImageName {
                name: image.clone(),
            })
            .await?
            .into_inner();
        let config = &found
            .images
            .first()
            .context("the image has been removed")?
            .config;
        let ImageConfig { config } = go::json(image, config.as_bytes())?;
        user = match config.user.split(':').next() {
            None | Some("") => "0".into(),
            Some(user) => user.into(),
        };
    }

    if container.must_not_be_root {
        let Ok(uid) = user.parse::<u32>() else {
            bail!(
                "the container {name} has runAsNonRoot, and its image's user {user:?} is no number; set runAsUser"
            );
        };
        ensure!(
            uid != 0,
            "the container {name} has runAsNonRoot, and would run as root"
        );
    }
    match container.group {
        Some(group) => Ok(format!("{user}:{group}")),
        // The image's user was only needed for the check. Naming it would drop the image's group.
        None => Ok(container.request.user.clone()),
    }
}
