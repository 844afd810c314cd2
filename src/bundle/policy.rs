//! The operator's settings for all apps.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{SeccompDialect, Ulimit};

/// The daemon's settings that affect how bundles are built.
#[derive(Default)]
pub struct Policy {
    /// The directories that hold CDI specs. A later one takes precedence.
    pub cdi_dirs: Vec<PathBuf>,
    pub seccomp_dialect: SeccompDialect,
    /// Whether unprivileged apps get SELinux labels.
    pub selinux: bool,
    /// Whether apps in user namespaces may make the standard device nodes.
    pub emulate_mknod: bool,
    /// The cgroup controllers that a rootless daemon may use. It is `None` for root's daemon.
    pub delegated_controllers: Option<Vec<String>>,
    /// Whether an app runs even if its limits need a controller that is not delegated.
    pub ignore_limits: bool,
    /// Limits that replace the built-in defaults.
    pub ulimits: Vec<Ulimit>,
    /// Whether a device's node belongs to the user and group in the app's request, and not to its
    /// owner on the host.
    pub devices_belong_to_app: bool,
    pub quirks: Vec<Quirk>,
    /// The directories that hold hook files. A later one takes precedence.
    pub hook_dirs: Vec<PathBuf>,
    /// The highest real-time priority that a pod may ask for. With zero, it may ask for none.
    pub max_real_time_priority: u8,
    pub log_limits: LogLimits,
}

/// The limits on each app's log. A limit of zero is none.
#[derive(Clone, Copy, Default)]
pub struct LogLimits {
    pub bytes_per_second: u64,
    pub bytes: u64,
}

/// Something that containerd does and we do not, unless the operator has pods that depend on it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Quirk {
    /// Dropping a capability by a name that begins with CAP_ does nothing
    IgnorePrefixedDrops,
    /// A writable volume is writable even where the host has mounted it read-only
    RemountReadOnlyVolumes,
    /// An app's huge pages are limited only by its pod's limit
    IgnoreHugepageLimits,
}

impl Policy {
    /// Returns whether the operator has turned a quirk on.
    pub(super) fn has(&self, quirk: Quirk) -> bool {
        self.quirks.contains(&quirk)
    }
}
