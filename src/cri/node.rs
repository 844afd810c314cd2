//! What kubelet learns about the runtime as a whole.

use super::api;
use crate::flavour::Feature;
use crate::pod::Pods;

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
pub async fn status(pods: &Pods) -> api::StatusResponse {
    let ready = |kind: &str| api::RuntimeCondition {
        r#type: kind.into(),
        status: true,
        ..Default::default()
    };
    let network = match pods.cni.check().await {
        Ok(()) => ready("NetworkReady"),
        Err(error) => api::RuntimeCondition {
            status: false,
            reason: "NetworkPluginNotReady".into(),
            message: format!("{error:#}"),
            ..ready("NetworkReady")
        },
    };

    api::StatusResponse {
        status: Some(api::RuntimeStatus {
            conditions: vec![ready("RuntimeReady"), network],
        }),
        runtime_handlers: pods
            .flavours
            .handlers()
            .into_iter()
            .filter_map(|name| handler(pods, name))
            .collect(),
        features: Some(api::RuntimeFeatures {
            supplemental_groups_policy: true,
            mount_options: true,
            user_namespaces_host_network: false,
        }),
        info: Default::default(),
    }
}

/// Describes a runtime handler. Returns `None` if its flavour cannot be loaded.
fn handler(pods: &Pods, name: String) -> Option<api::RuntimeHandler> {
    let flavour = pods.flavours.find(&name).ok()?.traits;
    let features = api::RuntimeHandlerFeatures {
        recursive_read_only_mounts: flavour.has(Feature::RecursiveReadOnly),
        user_namespaces: flavour.has(Feature::UserNamespaces) && pods.user_namespaces.is_ok(),
    };
    Some(api::RuntimeHandler {
        name,
        features: Some(features),
    })
}

/// Returns the cgroup driver that kubelet should use.
pub fn config(pods: &Pods) -> api::RuntimeConfigResponse {
    let driver = if pods.launcher.uses_systemd() {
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
