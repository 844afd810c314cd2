//! Says where pods have their files, sockets and cgroups.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use protocol::Hierarchy;

use super::client::Sockets;

/// The directories in which the daemon keeps its pods.
pub struct Directories {
    /// Holds a directory for each pod, with its record and its apps' bundles.
    pub pods: PathBuf,
    /// Holds the supervisors' sockets, and the counters that guests report.
    pub sockets: PathBuf,
    /// Receives the directories whose records are damaged.
    pub damaged: PathBuf,
}

/// What is needed to find any pod's directory, socket and cgroups from its ID.
pub(super) struct PodPaths {
    pub directories: Directories,
    pub sockets: Sockets,
    pub hierarchies: Arc<[Hierarchy]>,
}

impl PodPaths {
    /// Returns the directory with a pod's record and its apps' bundles.
    pub fn pod_dir(&self, pod_id: &str) -> PathBuf {
        self.directories.pods.join(pod_id)
    }
}

/// Returns the directory, in a pod's own, that holds its apps' bundles.
pub(super) fn apps_dir(pod_dir: &Path) -> PathBuf {
    pod_dir.join("apps")
}
