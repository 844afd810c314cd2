//! What kubelet learns about the runtime as a whole.

use super::api;
use crate::flavour::Feature;
use crate::pod::Pods;

/// It becomes the prefix of every container ID in a pod's status, so it never changes.
const RUNTIME_NAME: &str = "nacelle";

pub fn version() -> api::VersionResponse {
    api::VersionResponse {
        // kubelet accepts no other.
        version: "0.1.0".into(),
        runtime_name: RUNTIME_NAME.into(),
        runtime_version: env!("CARGO_PKG_VERSION").into(),
        runtime_api_version: "v1".into(),
    }
}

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
    let handler = |name: String| {
        let traits = pods.flavours.find(&name).ok()?.traits;
        let features = api::RuntimeHandlerFeatures {
            recursive_read_only_mounts: traits.has(Feature::RecursiveReadOnly),
            user_namespaces: traits.has(Feature::UserNamespaces) && pods.user_namespaces.is_ok(),
        };
        Some(api::RuntimeHandler {
            name,
            features: Some(features),
        })
    };
    api::StatusResponse {
        status: Some(api::RuntimeStatus {
            conditions: vec![ready("RuntimeReady"), network],
        }),
        runtime_handlers: pods
            .flavours
            .handlers()
            .into_iter()
            .filter_map(handler)
            .collect(),
        features: Some(api::RuntimeFeatures {
            supplemental_groups_policy: true,
            mount_options: true,
            user_namespaces_host_network: false,
        }),
        info: Default::default(),
    }
}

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
