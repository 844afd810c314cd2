//! What the operator has decided for all apps.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{SeccompDialect, Ulimit};

pub struct Policy {
    pub cdi_dirs: Vec<PathBuf>,
    pub seccomp_dialect: SeccompDialect,
    pub label_all: bool,
    pub emulate_mknod: bool,
    /// The only cgroup controllers that there are, where the daemon is rootless.
    pub delegated: Option<Vec<String>>,
    pub ignore_limits: bool,
    /// These replace our own defaults.
    pub ulimits: Vec<Ulimit>,
    /// Whether a device's node belongs to the user and group that the app's request names, rather than the host's.
    pub devices_belong_to_app: bool,
    pub quirks: Vec<Quirk>,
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
    pub(super) fn has(&self, quirk: Quirk) -> bool {
        self.quirks.contains(&quirk)
    }
}
