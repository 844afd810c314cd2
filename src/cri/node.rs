//! What kubelet learns about the runtime as a whole.

use std::sync::Arc;

use anyhow::Result;

use super::api;
use crate::flavour::Feature;
use crate::services::Services;
use crate::support::blocking;

/// The prefix of every container ID in a pod's status. It must therefore never change.
const RUNTIME_NAME: &str = "nacelle";

/// Returns the runtime's name and versions.
pub fn version() -> api::VersionResponse {
    api::VersionResponse {
        // kubelet accepts no other version here.
        version: "0.1.0".into(),
        runtime_name: RUNTIME_NAME.into(),
        runtime_version: env!("CARGO_PKG_VERSION").into(),
        runtime_api_version: "v1".into(),
    }
}

/// Returns whether the runtime and the network are ready, and what each handler supports.
pub async fn status(services: Arc<Services>) -> Result<api::StatusResponse> {
    let ready = |kind: &str| api::RuntimeCondition {
        r#type: kind.into(),
        status: true,
        ..Default::default()
    };
    let network = match services.cni.check().await {
        Ok(()) => ready("NetworkReady"),
        Err(error) => api::RuntimeCondition {
            status: false,
            reason: "NetworkPluginNotReady".into(),
            message: format!("{error:#}"),
            ..ready("NetworkReady")
        },
    };

    let mut conditions = vec![ready("RuntimeReady"), network];

    // kubelet ignores this condition, which is for admins and their monitoring.
    let read_errors = services.index.unread().errors();
    if !read_errors.is_empty() {
        conditions.push(api::RuntimeCondition {
            r#type: "PodsRecovered".into(),
            status: false,
            reason: "RecordsUnreadable".into(),
            message: read_errors.join("; "),
        });
    }

    let runtime_handlers = blocking(move || Ok(handlers(&services))).await?;
    Ok(api::StatusResponse {
        status: Some(api::RuntimeStatus { conditions }),
        runtime_handlers,
        features: Some(api::RuntimeFeatures {
            supplemental_groups_policy: true,
            mount_options: true,
            user_namespaces_host_network: false,
            cgroup_mount_mode: true,
            seccomp_profile_oci: false,
            pod_network_isolated: true,
            container_ulimits: true,
        }),
        info: Default::default(),
    })
}

/// Describes each runtime handler. This reads the flavours' manifests, so it blocks.
fn handlers(services: &Services) -> Vec<api::RuntimeHandler> {
    let names = services.flavours.handlers().into_iter();
    names.filter_map(|name| handler(services, name)).collect()
}

/// Describes a runtime handler. Returns `None` if its flavour cannot be loaded.
fn handler(services: &Services, name: String) -> Option<api::RuntimeHandler> {
    let flavour = services.flavours.find(&name).ok()?.info;
    let features = api::RuntimeHandlerFeatures {
        recursive_read_only_mounts: flavour.has(Feature::RecursiveReadOnly),
        user_namespaces: flavour.has(Feature::UserNamespaces)
            && services.pods.supports_user_namespaces(),
        cgroup_namespaces: flavour.has(Feature::OwnNamespaces)
            && flavour.has(Feature::HostNamespaces),
    };
    Some(api::RuntimeHandler {
        name,
        features: Some(features),
    })
}

/// Returns the cgroup driver that kubelet should use.
pub fn config(services: &Services) -> api::RuntimeConfigResponse {
    let driver = if services.launcher.uses_systemd() {
        api::CgroupDriver::Systemd
    } else {
        api::CgroupDriver::Cgroupfs
    };
    api::RuntimeConfigResponse {
        linux: Some(api::LinuxRuntimeConfiguration {
            cgroup_driver: driver.into(),
        }),
    }
}
