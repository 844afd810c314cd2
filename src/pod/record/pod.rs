//! The format of `pod.json`.

use std::ops::Not;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};

use super::common::{IdMap, Resources, Scope, SeLinuxOptions, Texts};
use super::stored::{Stored, stored_struct};
use crate::flavour::{Feature, FlavourInfo};
use crate::network::Attachment;
use crate::request;
use crate::support::{disk, text};

/// What is kept on disk about a pod. [`Pod`](crate::pod::Pod) describes the fields.
#[derive(Serialize, Deserialize)]
pub struct PodRecord {
    pub created_at: i64,
    pub boot_id: String,
    pub cgroup: String,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub flat_cgroups: bool,
    #[serde(default)]
    pub selinux_level: Option<Arc<str>>,
    #[serde(default)]
    pub flavour: Flavour,
    pub config: PodConfig,
    pub progress: Progress,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub supervisor: Option<SupervisorInfo>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resized: Option<PodLimits>,
}

stored_struct! {
    /// A pod's limits after a resize.
    struct PodLimits for crate::pod::PodLimits {
        resources: Resources,
        overhead: Resources,
    }
}

/// The part of a pod's record that changes.
#[derive(Serialize, Deserialize)]
pub struct Progress {
    pub phase: Phase,
    /// This is set from before CNI ADD until after CNI DEL.
    pub network: Option<Attachment>,
}

/// How far a pod is in its life.
#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// No caller has been told of the pod. A daemon that finds it in this phase removes it.
    Creating,
    /// The pod has started. Its supervisor may have died since.
    Created,
    /// Only the pod's files are left.
    Stopped,
    #[serde(untagged)]
    Unknown(String),
}

impl PodRecord {
    /// Returns the path of the record in a pod's directory.
    pub fn path(pod_dir: &Path) -> PathBuf {
        pod_dir.join("pod.json")
    }

    /// Reads the record in a pod's directory.
    pub fn read(pod_dir: &Path) -> Result<Self> {
        text::read_json(&Self::path(pod_dir))
    }

    /// Writes the whole record, which only the daemon that starts the pod's supervisor may do.
    pub fn write(&self, pod_dir: &Path) -> Result<()> {
        disk::save(&Self::path(pod_dir), self)
    }

    /// Records a pod's new limits.
    pub fn set_limits(pod_dir: &Path, limits: &crate::pod::PodLimits) -> Result<()> {
        let resized = to_value(PodLimits::store(limits))?;
        super::replace_values(&Self::path(pod_dir), vec![(&["resized"], resized)])
    }

    /// Records that only the pod's files are left.
    pub fn mark_stopped(pod_dir: &Path) -> Result<()> {
        let changes: Vec<(&[&str], _)> = vec![
            (&["progress", "phase"], to_value(Phase::Stopped)?),
            (&["progress", "network"], Value::Null),
        ];
        super::replace_values(&Self::path(pod_dir), changes)
    }
}

stored_struct! {
    /// The request that made a pod.
    struct PodConfig for request::PodConfig {
        name: PodName,
        handler: String,
        labels: Texts,
        annotations: Texts,
        hostname: String,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        extra_hosts: Vec<String>,
        log_directory: String,
        dns: Option<Dns>,
        ports: Vec<Port>,
        cgroup_parent: String,
        namespaces: Namespaces,
        #[serde(skip_serializing_if = "Not::not")]
        is_isolated: bool,
        privileged: bool,
        sysctls: Texts,
        by_cli: bool,
        on_cli_network: bool,
        resources: Resources,
        #[serde(skip_serializing_if = "Resources::is_empty")]
        overhead: Resources,
        selinux: SeLinuxOptions,
    }
}

impl PodConfig {
    /// Returns whether the command line made the pod.
    pub fn is_by_cli(&self) -> bool {
        self.by_cli
    }

    /// Returns the ports of the host that lead to the pod.
    pub fn host_ports(&self) -> Vec<request::Port> {
        self.ports.clone().load()
    }

    /// Describes a value that the pod's apps depend on, and that only a later release knows.
    pub fn unknown_setting(&self) -> Option<String> {
        let namespaces = &self.namespaces;
        for (kind, scope) in [
            ("network", &namespaces.network),
            ("PID", &namespaces.pid),
            ("IPC", &namespaces.ipc),
        ] {
            if let Scope::Unknown(value) = scope {
                return Some(format!("the {kind} namespace {value}"));
            }
        }
        None
    }
}

stored_struct! {
    /// The caller's name for a pod.
    struct PodName for request::PodName {
        namespace: String,
        name: String,
        uid: String,
        attempt: u32,
    }
}

stored_struct! {
    /// The content of a pod's `resolv.conf`.
    struct Dns for request::Dns {
        servers: Vec<String>,
        searches: Vec<String>,
        options: Vec<String>,
    }
}

stored_struct! {
    /// A port of the host that leads to a pod.
    #[derive(Clone)]
    struct Port for request::Port {
        #[serde(rename = "hostPort")]
        host_port: u16,
        #[serde(rename = "containerPort")]
        container_port: u16,
        protocol: String,
        #[serde(rename = "hostIP")]
        host_ip: String,
    }
}

stored_struct! {
    /// The namespaces that a pod has asked for.
    struct Namespaces for request::Namespaces {
        network: Scope,
        pid: Scope,
        ipc: Scope,
        users: Option<IdMap>,
    }
}

stored_struct! {
    /// What a pod's supervisor said of itself.
    struct SupervisorInfo for crate::pod::pod::SupervisorInfo {
        capabilities: Vec<String>,
        shared_paths: SharedPaths,
    }
}

stored_struct! {
    /// The paths of what a pod's apps share.
    struct SharedPaths for protocol::SharedPaths {
        uts_namespace: String,
        ipc_namespace: String,
        pid_namespace: String,
        user_namespace: String,
        shm: String,
    }
}

/// A pod's flavour, as it was when the pod was created.
#[derive(Serialize, Deserialize)]
pub struct Flavour {
    name: String,
    /// Release 0.1.0 reads this list as an enum, so it may have only the names below.
    features: Vec<String>,
    mounts: Texts,
}

const ALL_FEATURES: [Feature; 6] = [
    Feature::HostKernel,
    Feature::HostNamespaces,
    Feature::OwnNamespaces,
    Feature::UserNamespaces,
    Feature::MountPropagation,
    Feature::RecursiveReadOnly,
];

fn feature_name(feature: Feature) -> &'static str {
    match feature {
        Feature::HostKernel => "host-kernel",
        Feature::HostNamespaces => "host-namespaces",
        Feature::OwnNamespaces => "own-namespaces",
        Feature::UserNamespaces => "user-namespaces",
        Feature::MountPropagation => "mount-propagation",
        Feature::RecursiveReadOnly => "recursive-read-only",
    }
}

impl Default for Flavour {
    fn default() -> Self {
        Self::store(&FlavourInfo::default())
    }
}

impl Stored for Flavour {
    type Live = FlavourInfo;

    fn store(live: &FlavourInfo) -> Self {
        let names = live.features.iter().map(|feature| feature_name(*feature));
        Self {
            name: live.name.clone(),
            features: names.map(String::from).collect(),
            mounts: live.mounts.clone(),
        }
    }

    /// An unknown feature is left out. That only makes the daemon refuse more requests.
    fn load(self) -> FlavourInfo {
        let features = ALL_FEATURES
            .into_iter()
            .filter(|feature| {
                self.features
                    .iter()
                    .any(|name| name == feature_name(*feature))
            })
            .collect();
        FlavourInfo {
            name: self.name,
            features,
            mounts: self.mounts,
        }
    }
}
