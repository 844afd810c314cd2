//! Takes pods through their lives.
//!
//! `plan` checks a request, `start` brings the pod up, `watch` follows its supervisor, and `stop`
//! takes it down again. `network` has the steps that concern CNI, and `resume` brings a stopped pod
//! up again. `guest_size` resizes a pod's virtual machine.

mod files;
mod guest_size;
mod network;
mod plan;
mod ports;
mod resolver;
mod resume;
mod start;
mod stop;
mod users;
mod volumes;
mod watch;

use std::sync::Arc;

use anyhow::{Context, Result};
pub use users::probe as probe_user_namespaces;
pub use volumes::SubPath;

use super::client::Sockets;
use super::paths::PodPaths;
use super::record::PodRecord;
use super::{AppLifecycle, CgroupLayout, Directories, EventBus, Index, Pod};
use crate::bundle;
use crate::flavour::Flavours;
use crate::launch::Launcher;
use crate::network::Cni;
use crate::nri::Plugins;
use crate::request::PodName;
use crate::support::keyed_lock::KeyedLock;

/// Starts, stops and removes pods.
pub struct PodLifecycle {
    pub(super) deps: PodDependencies,
    pub(super) paths: PodPaths,
    /// The kernel's ID for this boot, which tells a restart of the daemon from a reboot.
    pub(super) boot_id: String,
    /// A name is locked while a pod is created under it. A retry therefore waits for the first
    /// attempt, and sees its result.
    pub(super) names: KeyedLock<PodName>,
    /// This is held while a pod of the command line's takes host ports, until it is listed.
    taking_ports: tokio::sync::Mutex<()>,
}

/// The other parts of the daemon that a [`PodLifecycle`] uses.
pub struct PodDependencies {
    /// Lists each pod once it has started.
    pub index: Arc<Index>,
    /// Gets the events of the pods and of their apps.
    pub events: EventBus,
    /// Removes a pod's apps with the pod.
    pub apps: Arc<AppLifecycle>,
    /// Connects pods to their networks.
    pub cni: Arc<Cni>,
    /// Starts the supervisors.
    pub launcher: Arc<Launcher>,
    /// Finds the flavour that a pod asks for.
    pub flavours: Arc<Flavours>,
    /// Chooses the pods' SELinux levels.
    pub bundles: Arc<bundle::Builder>,
    /// The NRI plugins, which are told of each pod.
    pub plugins: Arc<Plugins>,
    /// Where the apps of new pods get their cgroups.
    pub cgroup_layout: CgroupLayout,
    /// What [`probe_user_namespaces`] returned.
    pub user_namespaces: Result<()>,
}

impl PodLifecycle {
    /// Opens the directories. [`recover`](super::recover) then finds the pods that are in them.
    pub fn new(directories: Directories, deps: PodDependencies) -> Result<Self> {
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
            .context("read the boot ID")?;
        Ok(Self {
            paths: PodPaths {
                hierarchies: deps.launcher.hierarchies()?.into(),
                sockets: Sockets::open(&directories.sockets)?,
                directories,
            },
            deps,
            boot_id: boot_id.trim().into(),
            names: KeyedLock::default(),
            taking_ports: tokio::sync::Mutex::default(),
        })
    }

    /// Returns whether pods can have user namespaces on this node.
    pub fn supports_user_namespaces(&self) -> bool {
        self.deps.user_namespaces.is_ok()
    }

    /// Returns the pod that a record describes. It is not listed yet.
    pub(super) fn pod_from(&self, id: String, record: PodRecord) -> Arc<Pod> {
        Arc::new(Pod::new(&self.paths, self.deps.events.clone(), id, record))
    }
}
