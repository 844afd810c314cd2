//! Apps, as CRI describes them.

use std::sync::Arc;

use protocol::AppStatus;

use super::requests::signal_number;
use super::{api, sandboxes, selects};
use crate::pod::{App, Index};
use crate::request::{ImageName, Labels, Propagation, Resources, Volume};
use crate::support::disk;

/// Returns the apps that match a filter, except those that the command line made.
///
/// An empty ID or selector matches every app. An unknown or ambiguous ID matches none.
pub fn select(index: &Index, id: &str, pod_id: &str, selector: &Labels) -> Vec<Arc<App>> {
    let mut found = if !id.is_empty() {
        Vec::from_iter(index.app(id))
    } else if !pod_id.is_empty() {
        index.pod(pod_id).map(|pod| pod.apps()).unwrap_or_default()
    } else {
        index.apps()
    };
    found.retain(|app| {
        !app.config.by_cli
            && app.pod.id.starts_with(pod_id)
            && selects(selector, &app.config.labels)
    });
    found
}

/// Returns a summary of each app that matches the filter.
pub fn list(index: &Index, filter: Option<api::ContainerFilter>) -> Vec<api::Container> {
    let filter = filter.unwrap_or_default();
    let selected = select(
        index,
        &filter.id,
        &filter.pod_sandbox_id,
        &filter.label_selector,
    );
    selected
        .iter()
        .map(|app| summary(app))
        .filter(|app| filter.state.is_none_or(|wanted| wanted.state == app.state))
        .collect()
}

fn summary(app: &App) -> api::Container {
    api::Container {
        id: app.id.clone(),
        pod_sandbox_id: app.pod.id.clone(),
        metadata: Some(metadata(app)),
        image: Some(image_spec(&app.config.image)),
        image_ref: app.image_id.to_string(),
        image_id: app.image_id.to_string(),
        state: state(&app.status()).into(),
        created_at: app.created_at,
        labels: app.config.labels.clone(),
        annotations: app.config.annotations.clone(),
    }
}

/// Returns the app's full status.
pub fn status(app: &App) -> api::ContainerStatus {
    let config = &app.config;
    let status = app.status();
    let image_id = app.image_id.to_string();

    let user = api::LinuxContainerUser {
        uid: app.identity.uid.into(),
        gid: app.identity.gid.into(),
        supplemental_groups: app
            .identity
            .groups
            .iter()
            .map(|gid| i64::from(*gid))
            .collect(),
    };
    api::ContainerStatus {
        id: app.id.clone(),
        metadata: Some(metadata(app)),
        state: state(&status).into(),
        created_at: app.created_at,
        started_at: status.started_at,
        finished_at: status.finished_at,
        exit_code: status.exit_code,
        reason: status.reason().into(),
        message: status.failure().into(),
        image: Some(api::ImageSpec {
            image: app.image_name(),
            ..image_spec(&config.image)
        }),
        image_ref: app.image_digest.clone().unwrap_or_else(|| image_id.clone()),
        image_id,
        labels: config.labels.clone(),
        annotations: config.annotations.clone(),
        mounts: config
            .volumes
            .iter()
            .map(|volume| mount(app, volume))
            .collect(),
        log_path: app
            .log_path()
            .map(|path| disk::to_text(&path))
            .unwrap_or_default(),
        resources: Some(api::ContainerResources {
            linux: Some(resources(app.resources())),
            windows: None,
        }),
        user: Some(api::ContainerUser { linux: Some(user) }),
        stop_signal: signal(app.stop_signal).into(),
    }
}

/// Returns the name and the attempt number that kubelet gave the app.
pub fn metadata(app: &App) -> api::ContainerMetadata {
    let name = &app.config.name;
    api::ContainerMetadata {
        name: name.name.clone(),
        attempt: name.attempt,
    }
}

fn state(status: &AppStatus) -> api::ContainerState {
    if status.has_exited() {
        api::ContainerState::ContainerExited
    } else if status.is_running() {
        api::ContainerState::ContainerRunning
    } else {
        api::ContainerState::ContainerCreated
    }
}

/// Returns CRI's value for a signal number, or the default value if CRI has none.
pub fn signal(number: i32) -> api::Signal {
    let mut all = (1..).map_while(|value| api::Signal::try_from(value).ok());
    all.find(|signal| signal_number(*signal) == Some(number))
        .unwrap_or_default()
}

/// Converts an image's name to CRI's form.
pub fn image_spec(name: &ImageName) -> api::ImageSpec {
    api::ImageSpec {
        image: name.reference.clone(),
        user_specified_image: name.as_written.clone(),
        ..Default::default()
    }
}

/// Converts one of the app's volumes to CRI's form.
pub fn mount(app: &App, volume: &Volume) -> api::Mount {
    let image = |name: &ImageName| {
        let id = app.volume_images.get(&name.reference);
        api::ImageSpec {
            image_ref: id.map(ToString::to_string).unwrap_or_default(),
            ..image_spec(name)
        }
    };
    let propagation = match volume.propagation {
        Propagation::Private => api::MountPropagation::PropagationPrivate,
        Propagation::FromHost => api::MountPropagation::PropagationHostToContainer,
        Propagation::Bidirectional => api::MountPropagation::PropagationBidirectional,
    };
    api::Mount {
        container_path: volume.destination.clone(),
        host_path: volume.host_path.clone(),
        readonly: volume.read_only,
        recursive_read_only: volume.recursive_read_only,
        selinux_relabel: volume.relabel,
        propagation: propagation.into(),
        image: volume.image.as_ref().map(image),
        image_sub_path: volume.image_sub_path.clone(),
        mount_options: volume.options.clone(),
        uid_mappings: volume
            .id_map
            .iter()
            .map(|map| sandboxes::mapping(map.uids))
            .collect(),
        gid_mappings: volume
            .id_map
            .iter()
            .map(|map| sandboxes::mapping(map.gids))
            .collect(),
    }
}

/// Converts an app's limits to CRI's form.
pub fn resources(resources: Resources) -> api::LinuxContainerResources {
    api::LinuxContainerResources {
        cpu_period: resources.cpu_period,
        cpu_quota: resources.cpu_quota,
        cpu_shares: resources.cpu_shares,
        memory_limit_in_bytes: resources.memory,
        memory_swap_limit_in_bytes: resources.memory_and_swap,
        oom_score_adj: resources.oom_score_adj,
        cpuset_cpus: resources.cpus,
        cpuset_mems: resources.memory_nodes,
        hugepage_limits: resources
            .hugepages
            .into_iter()
            .map(|(page_size, limit)| api::HugepageLimit { page_size, limit })
            .collect(),
        unified: resources.unified,
    }
}
