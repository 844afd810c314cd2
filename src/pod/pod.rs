//! One pod: its request, which never changes, and its current state.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, Weak};

use anyhow::Result;
use linux::cgroup::Cgroup;
use parking_lot::Mutex;
use protocol::{SharedPaths, bail_with_code};
use tokio::sync::RwLock;

use super::client::SupervisorSocket;
use super::paths::{self, PodPaths};
use super::plugins::{Announcements, Stage};
use super::record::{Phase, PodRecord, Progress, Stored};
use super::state::{Lifecycle, State, Supervisor, Transition};
use super::stats::CpuRate;
use super::{App, EventBus};
use crate::flavour::FlavourInfo;
use crate::network::Attachment;
use crate::request::{PodConfig, Resources};

/// A pod, which CRI calls a sandbox.
pub struct Pod {
    /// The pod's 64 hex digits.
    pub id: String,
    /// When the pod was created, in Unix nanoseconds.
    pub created_at: i64,
    /// The request that made the pod.
    pub config: PodConfig,
    /// The pod's own cgroup, which is its unit's.
    pub cgroup_path: String,
    /// Whether the apps' cgroups are to be beside the pod's own, and not in it.
    pub(super) flat_cgroups: bool,
    /// The pod's flavour, as it was when the pod was created.
    pub flavour: FlavourInfo,
    /// Where the stage1 puts copies of the cgroup counters in its guest.
    pub(super) counters_dir: PathBuf,
    /// The ID of the boot in which the pod was created.
    pub(super) boot_id: String,
    /// No other pod is given this level for as long as this one holds it.
    pub(super) selinux_level: Option<Arc<str>>,
    pub(super) dir: PathBuf,
    pub(super) cgroup: Cgroup,
    pub(super) socket: SupervisorSocket,
    pub(super) events: EventBus,
    /// This is set once, when the supervisor has set the pod up.
    pub(super) supervisor_info: OnceLock<SupervisorInfo>,
    /// A value in the pod's record that only a later release knows.
    pub(super) unknown_setting: Option<String>,
    state: Mutex<State>,
    /// This is set from before CNI ADD until after CNI DEL.
    network: Mutex<Option<Attachment>>,
    /// The pod's limits, if kubelet has changed them since it created the pod.
    pub(super) resized: Mutex<Option<PodLimits>>,
    pub(super) announcements: Announcements,
    /// The pod's apps. The references are weak because each app holds its pod.
    pub(super) own_apps: Mutex<Vec<Weak<App>>>,
    pub(super) cpu_rate: Mutex<CpuRate>,
    /// This is held shared while an app is added, and exclusively while the pod is resized,
    /// stopped, started again or removed.
    pub(super) change_lock: RwLock<()>,
}

/// The limits of a whole pod, which kubelet enforces itself.
#[derive(Clone)]
pub struct PodLimits {
    /// The sum of the apps' limits.
    pub resources: Resources,
    /// What the pod's RuntimeClass adds.
    pub overhead: Resources,
}

/// What a pod's supervisor said of itself when it started. A supervisor of release 0.1.0
/// says nothing.
#[derive(Clone, Default)]
pub struct SupervisorInfo {
    pub capabilities: Vec<String>,
    pub shared_paths: SharedPaths,
}

impl Pod {
    pub(super) fn new(paths: &PodPaths, events: EventBus, id: String, record: PodRecord) -> Self {
        let lifecycle = match record.progress.phase {
            Phase::Creating => Lifecycle::Creating,
            // Watching the supervisor does no harm, whatever a later release meant by its phase.
            Phase::Created | Phase::Unknown(_) => Lifecycle::Started,
            Phase::Stopped => Lifecycle::Stopped,
        };
        let stage = match lifecycle {
            _ if record.config.is_by_cli() => Stage::Unannounced,
            Lifecycle::Started => Stage::Live,
            Lifecycle::Stopped => Stage::Stopped,
            _ => Stage::Unannounced,
        };
        let supervisor_info = match record.supervisor {
            Some(info) => OnceLock::from(info.load()),
            None => OnceLock::new(),
        };

        Self {
            dir: paths.pod_dir(&id),
            cgroup: Cgroup::new(paths.hierarchies.clone(), &record.cgroup),
            socket: paths.sockets.for_pod(&id),
            counters_dir: paths.directories.sockets.join(format!("{id}.counters")),
            id,
            events,
            created_at: record.created_at,
            unknown_setting: record.config.unknown_setting(),
            config: record.config.load(),
            flavour: record.flavour.load(),
            cgroup_path: record.cgroup,
            flat_cgroups: record.flat_cgroups,
            resized: Mutex::new(record.resized.load()),
            selinux_level: record.selinux_level,
            boot_id: record.boot_id,
            supervisor_info,
            state: Mutex::new(State {
                lifecycle,
                supervisor: Supervisor::Silent,
            }),
            network: Mutex::new(record.progress.network),
            announcements: Announcements::at(stage),
            own_apps: Mutex::default(),
            cpu_rate: Mutex::default(),
            change_lock: RwLock::new(()),
        }
    }

    /// Returns the record that describes the pod as it is now.
    pub(super) fn record(&self) -> PodRecord {
        let phase = match self.state().lifecycle {
            Lifecycle::Creating | Lifecycle::RollingBack => Phase::Creating,
            Lifecycle::Started | Lifecycle::Stopping => Phase::Created,
            Lifecycle::Stopped => Phase::Stopped,
        };
        PodRecord {
            created_at: self.created_at,
            boot_id: self.boot_id.clone(),
            cgroup: self.cgroup_path.clone(),
            flat_cgroups: self.flat_cgroups,
            resized: Stored::store(&*self.resized.lock()),
            selinux_level: self.selinux_level.clone(),
            flavour: Stored::store(&self.flavour),
            config: Stored::store(&self.config),
            progress: Progress {
                phase,
                network: self.network(),
            },
            supervisor: self.supervisor_info.get().map(Stored::store),
        }
    }

    pub(super) fn state(&self) -> State {
        *self.state.lock()
    }

    /// Moves the pod to its next state, and publishes the events for that.
    pub(super) fn apply(self: &Arc<Self>, transition: Transition) {
        let mut state = self.state.lock();
        let (next, events) = state.after(transition);
        *state = next;
        drop(state);

        for change in events {
            self.publish_event(change);
        }
    }

    /// Returns whether the pod has started, still has its supervisor, and is not being stopped.
    pub fn is_ready(&self) -> bool {
        self.state().is_ready()
    }

    /// Returns whether the pod was asked to stop. A supervisor that ends by itself does not count.
    pub fn stop_has_begun(&self) -> bool {
        self.state().stop_has_begun()
    }

    /// Fails with `FailedPrecondition` unless the pod is ready.
    pub fn expect_ready(&self) -> Result<()> {
        if !self.is_ready() {
            bail_with_code!(FailedPrecondition, "the pod is not running");
        }
        Ok(())
    }

    /// Fails, naming the capability, unless the pod's supervisor has all that are `needed`.
    pub(super) fn expect_capabilities(&self, needed: &[impl AsRef<str>]) -> Result<()> {
        let offered = match self.supervisor_info.get() {
            Some(info) => info.capabilities.as_slice(),
            None => &[],
        };
        protocol::capability::check_supervisor(needed, offered)
    }

    /// Returns the pod's CNI attachment. A stopped pod, or one on the host's network, has none.
    pub fn network(&self) -> Option<Attachment> {
        self.network.lock().clone()
    }

    pub(super) fn set_network(&self, attachment: Option<Attachment>) {
        *self.network.lock() = attachment;
    }

    /// Returns the addresses that CNI gave the pod, with the primary one first.
    pub fn addresses(&self) -> Vec<IpAddr> {
        match &*self.network.lock() {
            Some(network) => network.addresses(),
            None => Vec::new(),
        }
    }

    /// Returns the PID of a live supervisor, which is in the pod's network, UTS and IPC namespaces.
    pub fn supervisor_pid(&self) -> Option<i32> {
        match self.state().supervisor {
            Supervisor::Alive { pid } if pid != 0 => Some(pid),
            _ => None,
        }
    }

    /// Returns the pod's apps, whatever their state.
    pub fn apps(&self) -> Vec<Arc<App>> {
        self.own_apps
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .collect()
    }

    /// Returns the apps that have started and not yet exited.
    pub fn running_apps(&self) -> Vec<Arc<App>> {
        self.apps()
            .into_iter()
            .filter(|app| app.is_running())
            .collect()
    }

    /// Returns why the supervisor gave up, if it did and was able to say so. This reads the disk.
    pub fn exit_reason(&self) -> Option<String> {
        std::fs::read_to_string(self.dir.join(protocol::EXIT_REASON_FILE)).ok()
    }

    /// Returns the pod's current limits.
    pub(super) fn limits(&self) -> PodLimits {
        self.resized.lock().clone().unwrap_or_else(|| PodLimits {
            resources: self.config.resources.clone(),
            overhead: self.config.overhead.clone(),
        })
    }

    pub(super) fn apps_dir(&self) -> PathBuf {
        paths::apps_dir(&self.dir)
    }
}

impl fmt::Display for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pod {}", self.config.name)
    }
}
