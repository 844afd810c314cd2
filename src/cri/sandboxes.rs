//! Pods, as CRI describes them.

use std::sync::Arc;

use super::{api, selects};
use crate::network::namespace;
use crate::pod::{Index, Pod};
use crate::request::{IdRange, Labels, PodName, Scope};

/// Returns the pods that match a filter, except those that the command line made. An empty ID or
/// selector matches every pod. An unknown or ambiguous ID matches none.
pub fn select(index: &Index, id: &str, selector: &Labels) -> Vec<Arc<Pod>> {
    let mut found = if id.is_empty() {
        index.pods()
    } else {
        Vec::from_iter(index.pod(id))
    };
    found.retain(|pod| !pod.config.by_cli && selects(selector, &pod.config.labels));
    found
}

/// Returns a summary of each pod that matches the filter.
pub fn list(index: &Index, filter: Option<api::PodSandboxFilter>) -> Vec<api::PodSandbox> {
    let filter = filter.unwrap_or_default();
    select(index, &filter.id, &filter.label_selector)
        .into_iter()
        .map(|pod| summary(&pod))
        .filter(|pod| filter.state.is_none_or(|wanted| wanted.state == pod.state))
        .collect()
}

fn summary(pod: &Pod) -> api::PodSandbox {
    api::PodSandbox {
        id: pod.id.clone(),
        metadata: Some(metadata(pod)),
        state: state(pod).into(),
        created_at: pod.created_at,
        labels: pod.config.labels.clone(),
        annotations: pod.config.annotations.clone(),
        runtime_handler: pod.config.handler.clone(),
    }
}

/// Returns the pod's full status.
pub fn status(pod: &Pod) -> api::PodSandboxStatus {
    let mut addresses = pod.addresses();
    // After a reboot the pod still has its lease, but nothing answers at the address.
    if !pod.is_ready() && !namespace::exists(&namespace::pin_path(&pod.id)) {
        addresses.clear();
    }
    let mut addresses = addresses.iter().map(ToString::to_string);
    let network = api::PodSandboxNetworkStatus {
        ip: addresses.next().unwrap_or_default(),
        additional_ips: addresses.map(|ip| api::PodIp { ip }).collect(),
    };

    let namespaces = &pod.config.namespaces;
    let options = api::NamespaceOption {
        network: mode(&namespaces.network).into(),
        pid: mode(&namespaces.pid).into(),
        ipc: mode(&namespaces.ipc).into(),
        userns_options: namespaces.users.map(|map| api::UserNamespace {
            mode: api::NamespaceMode::Pod.into(),
            uids: vec![mapping(map.uids)],
            gids: vec![mapping(map.gids)],
        }),
        ..Default::default()
    };

    api::PodSandboxStatus {
        id: pod.id.clone(),
        metadata: Some(metadata(pod)),
        state: state(pod).into(),
        created_at: pod.created_at,
        network: Some(network),
        linux: Some(api::LinuxPodSandboxStatus {
            namespaces: Some(api::Namespace {
                options: Some(options),
            }),
        }),
        labels: pod.config.labels.clone(),
        annotations: pod.config.annotations.clone(),
        runtime_handler: pod.config.handler.clone(),
    }
}

/// Returns the names and the attempt number that kubelet gave the pod.
pub fn metadata(pod: &Pod) -> api::PodSandboxMetadata {
    let PodName {
        namespace,
        name,
        uid,
        attempt,
    } = pod.config.name.clone();
    api::PodSandboxMetadata {
        name,
        uid,
        namespace,
        attempt,
    }
}

fn state(pod: &Pod) -> api::PodSandboxState {
    if pod.is_ready() {
        api::PodSandboxState::SandboxReady
    } else {
        api::PodSandboxState::SandboxNotready
    }
}

/// Converts a range of host IDs to CRI's form. Inside the pod, the range starts at 0.
pub fn mapping(range: IdRange) -> api::IdMapping {
    api::IdMapping {
        container_id: 0,
        host_id: range.host,
        length: range.length,
    }
}

/// Converts a namespace's scope to CRI's form.
pub fn mode(scope: &Scope) -> api::NamespaceMode {
    match scope {
        Scope::Pod => api::NamespaceMode::Pod,
        Scope::App => api::NamespaceMode::Container,
        Scope::Node => api::NamespaceMode::Node,
        Scope::Target(_) => api::NamespaceMode::Target,
    }
}
