//! One app: its record, and the latest status that its supervisor has reported.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::Result;
use linux::cgroup::Cgroup;
use parking_lot::Mutex;
use protocol::{AppStatus, Hierarchy, bail_with_code};
use tokio::sync::watch;

use super::Pod;
use super::plugins::{Announcements, Stage};
use super::record::{AppRecord, Stored};
use super::state::Lifecycle;
use super::stats::{CpuRate, Measurement};
use crate::bundle::Identity;
use crate::flavour::Feature;
use crate::image::{Digest, Layer};
use crate::request::{AppConfig, Resources};
use crate::support::disk;

/// An app, which CRI calls a container.
pub struct App {
    /// The app's 64 hex digits.
    pub id: String,
    /// The pod that the app is in.
    pub pod: Arc<Pod>,
    /// When the app was created, in Unix nanoseconds.
    pub created_at: i64,
    /// The request as it was when the app was created.
    pub config: AppConfig,
    /// The ID of the app's image, which may have been removed since.
    pub image_id: Digest,
    /// The tag that the image had when the app was created.
    pub image_tag: Option<String>,
    /// The name by digest that the image had when the app was created.
    pub image_digest: Option<String>,
    /// The IDs of the images that the app's volumes name.
    pub volume_images: BTreeMap<String, Digest>,
    /// The user and the groups that the app runs as.
    pub identity: Identity,
    /// The number of the signal that asks the app to stop.
    pub stop_signal: i32,
    /// The filesystem project whose quota limits the app's writable directories.
    pub(super) project: Option<u32>,
    pub(super) resources: Mutex<Resources>,
    /// Holding these keeps the layers from being collected as garbage.
    pub(super) layers: Mutex<Vec<Arc<Layer>>>,
    /// The start message of an app that this daemon has created, until the first attempt to start
    /// it. That attempt then need not read the bundle.
    pub(super) start_message: Mutex<Option<Box<protocol::App>>>,
    pub(super) status: watch::Sender<AppStatus>,
    /// This is held while the status file is checked for an exit, so that a lost app is recorded
    /// only once.
    pub(super) updating_status: tokio::sync::Mutex<()>,
    /// Whether this daemon has sent the stop signal.
    pub(super) was_asked_to_stop: AtomicBool,
    /// Who has asked this daemon to stop or signal the app.
    pub(super) stop_request: Mutex<Option<StopRequest>>,
    pub(super) writable_layer: Mutex<Measurement>,
    pub(super) cpu_rate: Mutex<CpuRate>,
    pub(super) announcements: Announcements,
    /// This is held while the app is started, resized or removed.
    pub(super) change_lock: tokio::sync::Mutex<()>,
}

/// A caller's request to send an app a signal.
#[derive(Clone)]
pub struct StopRequest {
    /// The caller, such as `kubelet[812]`.
    pub by: String,
    pub at: i64,
    pub signal: i32,
    /// SIGKILL follows after this long, unless it is zero.
    pub grace: Duration,
}

impl App {
    pub(super) fn new(
        id: String,
        pod: Arc<Pod>,
        record: AppRecord,
        layers: Vec<Arc<Layer>>,
    ) -> Self {
        let status = AppStatus {
            id: id.clone(),
            ..AppStatus::default()
        };
        let config = record.config.load();
        let resources = match record.resized {
            Some(resized) => resized.load(),
            None => config.resources.clone(),
        };
        let stage = if config.by_cli || pod.config.by_cli {
            Stage::Unannounced
        } else if pod.state().lifecycle == Lifecycle::Stopped {
            Stage::Stopped
        } else {
            Stage::Live
        };

        Self {
            announcements: Announcements::at(stage),
            id,
            pod,
            created_at: record.created_at,
            config,
            image_id: record.image_id,
            image_tag: record.image_tag,
            image_digest: record.image_digest,
            volume_images: record.volume_images,
            identity: record.identity.load(),
            stop_signal: record.stop_signal,
            project: record.project,
            resources: Mutex::new(resources),
            layers: Mutex::new(layers),
            start_message: Mutex::default(),
            status: watch::Sender::new(status),
            updating_status: tokio::sync::Mutex::default(),
            was_asked_to_stop: AtomicBool::new(false),
            stop_request: Mutex::default(),
            writable_layer: Mutex::default(),
            cpu_rate: Mutex::default(),
            change_lock: tokio::sync::Mutex::default(),
        }
    }

    /// Returns the latest known status, without asking the supervisor.
    pub fn status(&self) -> AppStatus {
        self.status.borrow().clone()
    }

    /// Returns whether the app has started and not yet exited.
    pub fn is_running(&self) -> bool {
        self.status.borrow().is_running()
    }

    /// Returns whether the app has ended, which includes failing to start.
    pub fn has_exited(&self) -> bool {
        self.status.borrow().has_exited()
    }

    /// Fails with `FailedPrecondition` unless the app is running.
    pub fn expect_running(&self) -> Result<()> {
        if !self.is_running() {
            bail_with_code!(FailedPrecondition, "it is not running");
        }
        Ok(())
    }

    /// Returns who has asked for the app's end, if this daemon knows.
    pub fn stop_request(&self) -> Option<StopRequest> {
        self.stop_request.lock().clone()
    }

    /// Returns how many of a running app's processes the OOM killer has killed. It reads a file.
    pub fn oom_kills(&self) -> u64 {
        self.counters().oom_kills().unwrap_or(0)
    }

    /// Returns the app's current limits, with any changes since its creation.
    pub fn resources(&self) -> Resources {
        self.resources.lock().clone()
    }

    pub(super) fn cgroup(&self) -> Cgroup {
        self.pod.app_cgroup(&self.id)
    }

    /// Returns where the app's counters are read. That is its cgroup, or the stage1's copy of its
    /// cgroup in the guest.
    pub(super) fn counters(&self) -> Cgroup {
        if self.pod.flavour.has(Feature::HostKernel) {
            return self.cgroup();
        }
        let copies = Hierarchy {
            mount_point: disk::to_text(&self.pod.counters_dir),
            v2: true,
            controllers: Vec::new(),
        };
        Cgroup::new([copies].into(), &self.id)
    }

    /// Returns the chain IDs of the layers that the app keeps on disk.
    pub fn layer_ids(&self) -> Vec<Digest> {
        let layers = self.layers.lock();
        layers.iter().map(|layer| layer.chain_id.clone()).collect()
    }

    /// Returns the most readable name that the app's image had.
    pub fn image_name(&self) -> String {
        if let Some(tag) = &self.image_tag {
            tag.clone()
        } else if let Some(digest) = &self.image_digest {
            digest.clone()
        } else {
            self.image_id.to_string()
        }
    }

    /// Returns the directory with the app's record, spec, status file and writable layer.
    pub fn bundle(&self) -> PathBuf {
        self.pod.apps_dir().join(&self.id)
    }

    /// Returns the absolute path of the app's log, if it has one.
    pub fn log_path(&self) -> Option<PathBuf> {
        let directory = &self.pod.config.log_directory;
        let path = self.config.log_path.trim_start_matches('/');
        if directory.is_empty() || path.is_empty() {
            return None;
        }
        Some(Path::new(directory).join(path).components().collect())
    }
}

impl fmt::Display for App {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "app {} of {}", self.config.name.name, self.pod)
    }
}
