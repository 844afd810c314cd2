//! Describes pods and apps in NRI's messages.

use std::sync::Arc;

use oci_spec::runtime::Spec;
use protocol::bundle;

use crate::image::Digest;
use crate::nri::api::security_profile::ProfileType;
use crate::nri::{self, api, resources};
use crate::pod::{App, Pod};
use crate::request::{AppConfig, Profile};
use crate::support::{blocking, disk, text};

/// Returns the subject of an event for a pod.
pub fn pod_subject(pod: &Pod) -> api::Subject {
    api::Subject {
        pod: Some(self::pod(pod)),
        container: None,
    }
}

/// Returns the subject of an event for an app.
pub async fn app_subject(app: &Arc<App>) -> api::Subject {
    let for_thread = app.clone();
    let described = blocking(move || Ok(self::app(&for_thread))).await;
    api::Subject {
        pod: Some(pod(&app.pod)),
        container: Some(described.unwrap_or_else(|_| without_spec(app))),
    }
}

/// Describes a pod as it is now.
pub fn pod(pod: &Pod) -> api::PodSandbox {
    let config = &pod.config;
    let limits = pod.limits();
    api::PodSandbox {
        id: pod.id.clone(),
        name: config.name.name.clone(),
        uid: config.name.uid.clone(),
        namespace: config.name.namespace.clone(),
        labels: config.labels.clone(),
        annotations: config.annotations.clone(),
        runtime_handler: config.handler.clone(),
        linux: Some(api::LinuxPodSandbox {
            pod_overhead: Some(resources::describe(&limits.overhead)),
            pod_resources: Some(resources::describe(&limits.resources)),
            cgroup_parent: config.cgroup_parent.clone(),
            cgroups_path: pod.supervisor_cgroup().path(),
            namespaces: namespaces(pod),
        }),
        pid: pod.supervisor_pid().unwrap_or(0).unsigned_abs(),
        ips: pod.addresses().iter().map(ToString::to_string).collect(),
    }
}

/// Lists the pod's own namespaces that still exist. The network's outlives the supervisor.
fn namespaces(pod: &Pod) -> Vec<api::LinuxNamespace> {
    let mut paths = Vec::new();
    if let Some(network) = pod.network() {
        paths.push(("network", disk::to_text(&network.namespace())));
    }
    if let Some(info) = pod.supervisor_info.get()
        && pod.supervisor_pid().is_some()
    {
        let shared = info.shared_paths.clone();
        if pod.config.has_own_network() {
            paths.push(("uts", shared.uts_namespace));
        }
        if pod.config.has_own_ipc() {
            paths.push(("ipc", shared.ipc_namespace));
        }
        paths.extend([
            ("pid", shared.pid_namespace),
            ("user", shared.user_namespace),
        ]);
    }

    paths.retain(|(_, path)| !path.is_empty());
    let describe = |(kind, path): (&str, String)| api::LinuxNamespace {
        r#type: kind.into(),
        path,
    };
    paths.into_iter().map(describe).collect()
}

/// Describes an app as it is now. This reads its spec, so it blocks.
pub fn app(app: &App) -> api::Container {
    let mut container = without_spec(app);
    let limits = resources::describe(&app.resources());
    match text::read_json::<Spec>(&app.bundle().join(bundle::CONFIG)) {
        Ok(spec) => nri::spec::describe(&spec, limits, &mut container),
        // An event with fewer details is better than none.
        Err(error) => tracing::warn!("describe {app} to NRI plugins: {error:#}"),
    }
    container
}

/// Describes all of an app that is known without reading the disk.
fn without_spec(app: &App) -> api::Container {
    let status = app.status();
    let state = if status.has_exited() {
        api::ContainerState::ContainerStopped
    } else if status.is_running() {
        api::ContainerState::ContainerRunning
    } else {
        api::ContainerState::ContainerCreated
    };
    let image = image(app.image_name(), app.image_digest.as_deref(), &app.image_id);

    api::Container {
        state: state.into(),
        pid: status.pid.unsigned_abs(),
        created_at: app.created_at,
        started_at: status.started_at,
        finished_at: status.finished_at,
        exit_code: status.exit_code,
        status_reason: status.reason().into(),
        status_message: status.start_error,
        ..request(&app.id, &app.pod, &app.config, image)
    }
}

/// Describes what kubelet has asked of an app, apart from what its spec has.
pub fn request(id: &str, pod: &Pod, config: &AppConfig, image: api::Image) -> api::Container {
    let (profile_type, localhost_ref) = match &config.security.seccomp {
        Profile::Default => (ProfileType::RuntimeDefault, String::new()),
        Profile::Unconfined => (ProfileType::Unconfined, String::new()),
        Profile::Local(path) => (ProfileType::Localhost, path.clone()),
    };
    let cdi_devices = config.cdi_devices.iter().cloned();

    api::Container {
        id: id.into(),
        pod_sandbox_id: pod.id.clone(),
        name: config.name.name.clone(),
        labels: config.labels.clone(),
        annotations: config.annotations.clone(),
        cdi_devices: cdi_devices.map(|name| api::CdiDevice { name }).collect(),
        image: Some(image),
        linux: Some(api::LinuxContainer {
            seccomp_profile: Some(api::SecurityProfile {
                profile_type: profile_type.into(),
                localhost_ref,
            }),
            ..Default::default()
        }),
        ..Default::default()
    }
}

/// Describes an image. `by_digest` is its name in the form `REPOSITORY@DIGEST`.
pub fn image(name: String, by_digest: Option<&str>, id: &Digest) -> api::Image {
    let digest = by_digest.and_then(|name| name.rsplit('@').next());
    api::Image {
        name,
        digest: digest.unwrap_or_default().into(),
        config_digest: id.to_string(),
    }
}
