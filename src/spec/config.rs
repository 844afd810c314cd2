//! What a pod and an app were asked to be. These are stored in records, so a field may be added, with a default, but
//! never renamed.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{IdMap, Resources, selinux};
use crate::network::Port;

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PodConfig {
    pub name: PodName,
    pub handler: String,
    pub labels: Labels,
    pub annotations: Labels,
    pub hostname: String,
    pub log_directory: String,
    /// Without it, the pod gets the host's `resolv.conf`.
    pub dns: Option<Dns>,
    pub ports: Vec<Port>,
    pub cgroup_parent: String,
    pub namespaces: Namespaces,
    pub privileged: bool,
    pub sysctls: BTreeMap<String, String>,
    /// kubelet is not told of it, and its logs are in its own directory.
    pub by_cli: bool,
    /// Rather than on the node's CNI configuration, whose plugins may want a Kubernetes pod.
    pub on_cli_network: bool,
    /// Those of all its apps together. kubelet enforces them; a virtual machine is sized by them.
    pub resources: Resources,
    pub selinux: selinux::Options,
}

impl PodConfig {
    /// And its own hostname with it.
    pub fn has_own_network(&self) -> bool {
        self.namespaces.network != Scope::Node
    }

    pub fn has_own_ipc(&self) -> bool {
        self.namespaces.ipc != Scope::Node
    }

    pub fn effective_hostname(&self) -> String {
        if self.has_own_network() && !self.hostname.is_empty() {
            return self.hostname.clone();
        }
        rustix::system::uname().nodename().to_string_lossy().into()
    }
}

/// No two pods have the same.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PodName {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub attempt: u32,
}

impl fmt::Display for PodName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Dns {
    pub servers: Vec<String>,
    pub searches: Vec<String>,
    pub options: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Namespaces {
    pub network: Scope,
    pub pid: Scope,
    pub ipc: Scope,
    /// Without one, the host's.
    pub users: Option<IdMap>,
}

/// Who shares a namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    #[default]
    Pod,
    App,
    Node,
    /// The app with this ID.
    Target(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AppConfig {
    pub name: AppName,
    pub image: ImageName,
    pub labels: Labels,
    pub annotations: Labels,
    pub command: Vec<String>,
    pub args: Vec<String>,
    pub working_directory: String,
    pub env: Vec<(String, EnvValue)>,
    pub volumes: Vec<Volume>,
    pub devices: Vec<Device>,
    /// Such as `vendor.com/gpu=0`.
    pub cdi_devices: Vec<String>,
    /// Relative to the pod's log directory.
    pub log_path: String,
    pub stdin: bool,
    pub stdin_once: bool,
    pub terminal: bool,
    pub stop_signal: Option<i32>,
    pub resources: Resources,
    pub security: Security,
    /// Whether the request calls the pod privileged. kubelet does so for a privileged app that is added to a plain pod
    /// later, as by `kubectl debug`.
    pub pod_is_privileged: bool,
    /// kubelet is not told of it.
    pub by_cli: bool,
}

/// No two apps of a pod have the same.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AppName {
    pub name: String,
    pub attempt: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ImageName {
    /// From kubelet, this is the ID.
    pub reference: String,
    /// As the pod's author wrote it.
    pub as_written: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum EnvValue {
    Text(String),
    Bytes(Vec<u8>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Volume {
    pub destination: String,
    pub host_path: String,
    /// Instead of a host path.
    pub image: Option<ImageName>,
    pub image_sub_path: String,
    pub read_only: bool,
    pub recursive_read_only: bool,
    pub propagation: Propagation,
    pub options: Vec<String>,
    pub relabel: bool,
    pub id_map: Option<IdMap>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Propagation {
    #[default]
    Private,
    FromHost,
    Bidirectional,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Device {
    pub destination: String,
    pub host_path: String,
    /// Some of `r`, `w` and `m`.
    pub permissions: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Security {
    pub privileged: bool,
    pub pid: Scope,
    pub users: Option<IdMap>,
    /// A number or a name. Without one, the image chooses both user and group.
    pub user: Option<String>,
    pub group: Option<u32>,
    pub groups: Vec<u32>,
    /// Leaves out the groups that the image's `/etc/group` gives the user.
    pub strict_groups: bool,
    pub add_capabilities: Vec<String>,
    pub drop_capabilities: Vec<String>,
    pub ambient_capabilities: Vec<String>,
    pub no_new_privileges: bool,
    pub readonly_root: bool,
    pub masked_paths: Vec<String>,
    pub readonly_paths: Vec<String>,
    pub seccomp: Profile,
    /// Without one, the default applies where there is AppArmor.
    pub apparmor: Option<Profile>,
    pub selinux: selinux::Options,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Profile {
    #[default]
    Unconfined,
    Default,
    /// One that the node's operator has installed.
    Local(String),
}

/// The files that the daemon writes for a pod, by their names in its directory and in its apps' `/etc`.
pub mod pod_file {
    pub const HOSTNAME: &str = "hostname";
    pub const HOSTS: &str = "hosts";
    pub const RESOLV_CONF: &str = "resolv.conf";
    pub const ALL: [&str; 3] = [HOSTNAME, HOSTS, RESOLV_CONF];
}
