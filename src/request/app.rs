//! What an app was asked to be.

use serde::{Deserialize, Serialize};

use super::{IdMap, Labels, Resources, Scope, SeLinuxOptions};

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
    pub selinux: SeLinuxOptions,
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
