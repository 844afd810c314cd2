//! One pod: its request, which never changes, and its current state.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Arc, Weak};

use anyhow::Result;
use linux::cgroup::Cgroup;
use parking_lot::Mutex;
use protocol::bail_with_code;
use serde::{Deserialize, Serialize};
use tokio::sync::{RwLock, watch};

use super::client::Stage1;
use super::stats::CpuRate;
use super::{App, PodPaths};
use crate::flavour::FlavourInfo;
use crate::network::Attachment;
use crate::request::PodConfig;
use crate::support::{blocking, disk};

/// The name of the file, in a pod's directory, that holds its [`Record`].
pub(super) const RECORD: &str = "pod.json";

/// What is kept on disk about a pod, so that a later daemon can recover it.
#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    pub created_at: i64,
    /// The ID of the boot in which the pod was created.
    pub boot_id: String,
    pub cgroup: String,
    #[serde(default)]
    pub selinux_level: Option<String>,
    #[serde(default)]
    pub flavour: FlavourInfo,
    pub config: PodConfig,
    pub progress: Progress,
}

/// The part of a pod's record that changes.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Progress {
    pub phase: Phase,
    /// This is set from before CNI ADD until after CNI DEL.
    pub network: Option<Attachment>,
}

/// How far a pod is in its life.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Phase {
    /// No caller has been told of the pod. A daemon that finds it in this phase removes it.
    Creating,
    /// The pod has started. Its supervisor may have died since.
    Created,
    /// Only the pod's files are left.
    Stopped,
}

/// A pod, which CRI calls a sandbox.
pub struct Pod {
    pub id: String,
    pub created_at: i64,
    pub config: PodConfig,
    /// The cgroup that holds the cgroups of the supervisor and the apps.
    pub cgroup_path: String,
    pub flavour: FlavourInfo,
    /// Where the stage1 puts copies of the cgroup counters in its guest.
    pub(super) counters_dir: PathBuf,
    pub(super) boot_id: String,
    pub(super) selinux_level: Option<String>,
    pub(super) dir: PathBuf,
    pub(super) cgroup: Cgroup,
    pub(super) stage1: Stage1,
    pub(super) progress: Mutex<Progress>,
    /// The pod's apps. The references are weak because each app holds its pod.
    pub(super) members: Mutex<Vec<Weak<App>>>,
    /// This is 0 until the supervisor has said hello.
    pub(super) supervisor_pid: AtomicI32,
    pub(super) supervisor_gone: watch::Sender<bool>,
    /// Whether this daemon has begun to stop the pod.
    pub(super) stopping: AtomicBool,
    /// Whether listeners may think that the pod runs, and so must be told when it ends.
    pub(super) owes_stop_event: AtomicBool,
    pub(super) cpu_rate: Mutex<CpuRate>,
    /// This is held shared while an app is added, and exclusively while the pod is stopped or
    /// removed.
    pub(super) changing: RwLock<()>,
}

impl Pod {
    pub(super) fn new(paths: &PodPaths, id: String, record: Record) -> Self {
        let Record {
            created_at,
            boot_id,
            cgroup,
            selinux_level,
            flavour,
            config,
            progress,
        } = record;

        Self {
            dir: paths.directories.pods.join(&id),
            cgroup: Cgroup::new(paths.hierarchies.clone(), &cgroup),
            stage1: paths.sockets.for_pod(&id),
            counters_dir: paths.directories.sockets.join(format!("{id}.counters")),
            flavour,
            id,
            created_at,
            config,
            cgroup_path: cgroup,
            selinux_level,
            boot_id,
            owes_stop_event: AtomicBool::new(progress.phase == Phase::Created),
            cpu_rate: Mutex::default(),
            progress: Mutex::new(progress),
            members: Mutex::default(),
            supervisor_pid: AtomicI32::new(0),
            supervisor_gone: watch::Sender::new(false),
            stopping: AtomicBool::new(false),
            changing: RwLock::new(()),
        }
    }

    /// Returns whether the pod has started, still has its supervisor, and is not being stopped.
    pub fn is_ready(&self) -> bool {
        self.phase() == Phase::Created
            && !*self.supervisor_gone.borrow()
            && !self.stopping.load(Ordering::Relaxed)
    }

    /// Returns whether the pod was asked to stop. A supervisor that ends by itself does not count.
    pub fn was_stopped(&self) -> bool {
        self.phase() == Phase::Stopped || self.stopping.load(Ordering::Relaxed)
    }

    /// Fails with `FailedPrecondition` unless the pod is ready.
    pub fn expect_ready(&self) -> Result<()> {
        if !self.is_ready() {
            bail_with_code!(FailedPrecondition, "the pod is not running");
        }
        Ok(())
    }

    pub(super) fn phase(&self) -> Phase {
        self.progress.lock().phase
    }

    /// Returns the pod's CNI attachment. A stopped pod, or one on the host's network, has none.
    pub fn network(&self) -> Option<Attachment> {
        self.progress.lock().network.clone()
    }

    /// Returns the addresses that CNI gave the pod, with the primary one first.
    pub fn addresses(&self) -> Vec<IpAddr> {
        match &self.progress.lock().network {
            Some(network) => network.addresses(),
            None => Vec::new(),
        }
    }

    /// Returns the PID of a live supervisor, which is in the pod's network, UTS and IPC namespaces.
    pub fn supervisor_pid(&self) -> Option<i32> {
        let pid = self.supervisor_pid.load(Ordering::Relaxed);
        if pid == 0 || self.is_supervisor_gone() {
            return None;
        }
        Some(pid)
    }

    pub(super) fn is_supervisor_gone(&self) -> bool {
        *self.supervisor_gone.borrow()
    }

    /// Returns the pod's apps, whatever their state.
    pub fn apps(&self) -> Vec<Arc<App>> {
        self.members
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .collect()
    }

    /// Reads from disk why the supervisor gave up, if it did and was able to say so.
    pub fn last_words(&self) -> Option<String> {
        std::fs::read_to_string(self.dir.join(protocol::LAST_WORDS)).ok()
    }

    /// Returns the apps that have started and not yet exited.
    pub fn running_apps(&self) -> Vec<Arc<App>> {
        self.apps()
            .into_iter()
            .filter(|app| app.is_running())
            .collect()
    }

    /// Returns the cgroup that has the pod's limits and is charged for its volumes in memory. That
    /// is kubelet's cgroup for the pod, if there is one.
    pub(super) fn outer_cgroup(&self) -> Cgroup {
        if self.config.cgroup_parent.trim_matches('/').is_empty() {
            self.cgroup.clone()
        } else {
            self.cgroup.parent()
        }
    }

    pub(super) fn apps_dir(&self) -> PathBuf {
        self.dir.join("apps")
    }

    /// Returns the record that describes the pod as it is now.
    pub(super) fn record(&self) -> Record {
        Record {
            created_at: self.created_at,
            boot_id: self.boot_id.clone(),
            cgroup: self.cgroup_path.clone(),
            selinux_level: self.selinux_level.clone(),
            flavour: self.flavour.clone(),
            config: self.config.clone(),
            progress: self.progress.lock().clone(),
        }
    }

    /// Writes the pod's record to disk.
    pub(super) async fn save(&self) -> Result<()> {
        let path = self.dir.join(RECORD);
        let record = self.record();
        blocking(move || disk::save(&path, &record)).await
    }
}

impl fmt::Display for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pod {}", self.config.name)
    }
}
