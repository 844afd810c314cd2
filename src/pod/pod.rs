//! One pod: what was asked for, which never changes, and how far it has come.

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
use super::{App, Site};
use crate::flavour::FlavourInfo;
use crate::network::Attachment;
use crate::request::PodConfig;
use crate::support::{blocking, disk};

pub(super) const RECORD: &str = "pod.json";

#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    pub created_at: i64,
    /// Of the boot in which it was created.
    pub boot_id: String,
    pub cgroup: String,
    #[serde(default)]
    pub selinux_level: Option<String>,
    #[serde(default)]
    pub flavour: FlavourInfo,
    pub config: PodConfig,
    pub progress: Progress,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Progress {
    pub phase: Phase,
    /// From before ADD until after DEL.
    pub network: Option<Attachment>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Phase {
    /// Nobody has been told of it. A daemon that finds it so removes it.
    Creating,
    Created,
    /// Nothing of it is left but files.
    Stopped,
}

pub struct Pod {
    pub id: String,
    pub created_at: i64,
    pub config: PodConfig,
    pub cgroup_path: String,
    pub flavour: FlavourInfo,
    pub(super) counters_dir: PathBuf,
    pub(super) boot_id: String,
    pub(super) selinux_level: Option<String>,
    pub(super) dir: PathBuf,
    pub(super) cgroup: Cgroup,
    pub(super) stage1: Stage1,
    pub(super) progress: Mutex<Progress>,
    pub(super) members: Mutex<Vec<Weak<App>>>,
    /// 0 until the supervisor has said hello.
    pub(super) supervisor_pid: AtomicI32,
    pub(super) supervisor_gone: watch::Sender<bool>,
    pub(super) stopping: AtomicBool,
    /// Listeners may think that it runs, and are owed the news of its end.
    pub(super) is_announced: AtomicBool,
    pub(super) cpu_rate: Mutex<CpuRate>,
    /// Shared while an app is added; exclusive while the pod is stopped or removed.
    pub(super) changing: RwLock<()>,
}

impl Pod {
    pub(super) fn new(
        site: &Site,
        id: String,
        Record {
            created_at,
            boot_id,
            cgroup,
            selinux_level,
            flavour,
            config,
            progress,
        }: Record,
    ) -> Self {
        Self {
            dir: site.directories.pods.join(&id),
            cgroup: Cgroup::new(site.hierarchies.clone(), &cgroup),
            stage1: site.sockets.of(&id),
            counters_dir: site.directories.sockets.join(format!("{id}.counters")),
            flavour,
            id,
            created_at,
            config,
            cgroup_path: cgroup,
            selinux_level,
            boot_id,
            is_announced: AtomicBool::new(progress.phase == Phase::Created),
            cpu_rate: Mutex::default(),
            progress: Mutex::new(progress),
            members: Mutex::default(),
            supervisor_pid: AtomicI32::new(0),
            supervisor_gone: watch::Sender::new(false),
            stopping: AtomicBool::new(false),
            changing: RwLock::new(()),
        }
    }

    pub fn is_ready(&self) -> bool {
        self.phase() == Phase::Created
            && !*self.supervisor_gone.borrow()
            && !self.stopping.load(Ordering::Relaxed)
    }

    /// Somebody has asked for that, as against its supervisor having gone by itself.
    pub fn was_stopped(&self) -> bool {
        self.phase() == Phase::Stopped || self.stopping.load(Ordering::Relaxed)
    }

    pub fn expect_ready(&self) -> Result<()> {
        if !self.is_ready() {
            bail_with_code!(FailedPrecondition, "the pod is not running");
        }
        Ok(())
    }

    pub(super) fn phase(&self) -> Phase {
        self.progress.lock().phase
    }

    pub fn network(&self) -> Option<Attachment> {
        self.progress.lock().network.clone()
    }

    pub fn addresses(&self) -> Vec<IpAddr> {
        self.progress
            .lock()
            .network
            .as_ref()
            .map(Attachment::addresses)
            .unwrap_or_default()
    }

    /// It is in the pod's network, UTS and IPC namespaces.
    pub fn supervisor_pid(&self) -> Option<i32> {
        Some(self.supervisor_pid.load(Ordering::Relaxed))
            .filter(|pid| *pid != 0 && !*self.supervisor_gone.borrow())
    }

    pub fn apps(&self) -> Vec<Arc<App>> {
        self.members
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .collect()
    }

    /// Why its supervisor gave up, if it did and could say so. Reads the disk.
    pub fn last_words(&self) -> Option<String> {
        std::fs::read_to_string(self.dir.join(protocol::LAST_WORDS)).ok()
    }

    pub fn running_apps(&self) -> Vec<Arc<App>> {
        self.apps()
            .into_iter()
            .filter(|app| app.is_running())
            .collect()
    }

    /// The one that has the pod's limits, and is charged for its volumes in memory: kubelet's, if there is one.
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

    pub(super) fn record(&self) -> Record {
        let (boot_id, cgroup, config) = (
            self.boot_id.clone(),
            self.cgroup_path.clone(),
            self.config.clone(),
        );
        Record {
            created_at: self.created_at,
            boot_id,
            cgroup,
            selinux_level: self.selinux_level.clone(),
            flavour: self.flavour.clone(),
            config,
            progress: self.progress.lock().clone(),
        }
    }

    pub(super) async fn save(&self) -> Result<()> {
        let (path, record) = (self.dir.join(RECORD), self.record());
        blocking(move || disk::save(&path, &record)).await
    }
}

impl fmt::Display for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pod {}", self.config.name)
    }
}
