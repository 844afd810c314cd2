//! The configuration that a caller gives an app.

use serde::Serialize;

use super::{IdMap, Labels, Resources, Scope, SeLinuxOptions};

/// All that a caller has asked of one app.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AppConfig {
    pub name: AppName,
    pub image: ImageName,
    pub labels: Labels,
    pub annotations: Labels,
    /// If it is not empty, this replaces the image's entry point and the image's arguments.
    pub command: Vec<String>,
    pub args: Vec<String>,
    pub working_directory: String,
    pub env: Vec<(String, EnvValue)>,
    pub volumes: Vec<Volume>,
    pub tmpfs: Vec<Tmpfs>,
    /// The most processes and threads that the app may have.
    pub pids_limit: Option<i64>,
    pub devices: Vec<Device>,
    /// The names of CDI devices, such as `vendor.com/gpu=0`.
    pub cdi_devices: Vec<String>,
    /// The path of the app's log, relative to the pod's log directory.
    pub log_path: String,
    pub stdin: bool,
    /// Whether the app's stdin is closed after the first client that attached to it has left.
    pub stdin_once: bool,
    pub terminal: bool,
    /// The number of the signal that stops the app. Without one, the image's is used.
    pub stop_signal: Option<i32>,
    pub resources: Resources,
    pub security: Security,
    /// Whether the request calls the pod privileged. kubelet does so for a privileged app that is
    /// added to a plain pod later, as by `kubectl debug`.
    pub pod_is_privileged: bool,
    /// Whether the command line made the app. kubelet is not told of such an app.
    pub by_cli: bool,
}

/// The caller's name for an app. No two apps of a pod have the same one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct AppName {
    pub name: String,
    pub attempt: u32,
}

/// The two names by which a request refers to an image.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ImageName {
    /// The name that the image is looked up by. kubelet gives the image's ID.
    pub reference: String,
    /// The name as the pod's author wrote it.
    pub as_written: String,
}

impl ImageName {
    /// Returns the name as it was written, if the caller has said that.
    pub fn most_telling(&self) -> &str {
        if self.as_written.is_empty() {
            &self.reference
        } else {
            &self.as_written
        }
    }
}

/// The value of an environment variable, which need not be UTF-8.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum EnvValue {
    Text(String),
    Bytes(Vec<u8>),
}

/// A path of the host, or an image, that is mounted in an app.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Volume {
    pub destination: String,
    pub host_path: String,
    /// The image to mount, instead of a host path.
    pub image: Option<ImageName>,
    /// The part of the image to mount. If it is empty, the whole image is mounted.
    pub image_sub_path: String,
    pub read_only: bool,
    /// Whether the mounts below the volume are read-only too.
    pub recursive_read_only: bool,
    pub propagation: Propagation,
    /// Further mount options, such as `noexec`.
    pub options: Vec<String>,
    /// Whether the volume's files get the app's SELinux label.
    pub relabel: bool,
    /// Whether that label is one that all pods may use.
    pub shares_label: bool,
    /// The mapping for the owners of the volume's files. It must be the same as the pod's.
    pub id_map: Option<IdMap>,
}

/// A filesystem in memory that one app has to itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Tmpfs {
    pub destination: String,
    pub options: Vec<String>,
}

/// The directions in which later mounts below a volume pass between the host and the app.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Propagation {
    #[default]
    Private,
    FromHost,
    Bidirectional,
}

/// A device of the host, or a directory of devices, that an app gets.
#[derive(Clone, Debug, PartialEq)]
pub struct Device {
    pub destination: String,
    pub host_path: String,
    /// Some of the letters `r`, `w` and `m`, for read, write and mknod.
    pub permissions: String,
}

/// The settings that say who an app runs as and how it is confined.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Security {
    pub privileged: bool,
    /// Who shares the app's PID namespace.
    pub pid: Scope,
    /// The app's user namespace, which must be the same as the pod's.
    pub users: Option<IdMap>,
    /// The user's number or name. Without one, the image chooses both the user and the group.
    pub user: Option<String>,
    pub group: Option<u32>,
    /// The supplementary groups.
    pub groups: Vec<u32>,
    /// Whether to leave out the groups that the image's `/etc/group` gives the user.
    pub strict_groups: bool,
    pub add_capabilities: Vec<String>,
    pub drop_capabilities: Vec<String>,
    pub ambient_capabilities: Vec<String>,
    pub no_new_privileges: bool,
    pub readonly_root: bool,
    pub masked_paths: Vec<String>,
    pub readonly_paths: Vec<String>,
    pub seccomp: Profile,
    /// The AppArmor profile. Without one, the default profile applies if the node has AppArmor.
    pub apparmor: Option<Profile>,
    pub selinux: SeLinuxOptions,
    /// Whether the app gets a cgroup namespace of its own, if the caller has said.
    pub own_cgroup_namespace: Option<bool>,
    /// Whether the app may write to its cgroup, if the caller has said.
    pub writable_cgroup: Option<bool>,
    /// The limits that replace the node's defaults.
    pub ulimits: Vec<Ulimit>,
}

/// A limit on each of an app's processes, such as `nofile`. A value of -1 means no limit.
#[derive(Clone, Debug, PartialEq)]
pub struct Ulimit {
    pub name: String,
    pub soft: i64,
    pub hard: i64,
}

/// A choice of seccomp or AppArmor profile.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Profile {
    #[default]
    Unconfined,
    Default,
    /// A profile that the node's operator has installed: a path for seccomp, or a name for
    /// AppArmor.
    Local(String),
}
