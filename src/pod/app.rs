//! One app: its record, and the latest status that its supervisor has reported.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
use linux::cgroup::Cgroup;
use parking_lot::Mutex;
use protocol::{AppStatus, Hierarchy, bail_with_code};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::Pod;
use super::stats::{CpuRate, Measurement};
use crate::bundle::Identity;
use crate::flavour::Feature;
use crate::image::{Digest, Layer};
use crate::request::{AppConfig, Resources};
use crate::support::disk;

/// The name of the file, in an app's bundle, that holds its [`Record`].
pub(super) const RECORD: &str = "app.json";
/// The name of the file that holds the stage1 protocol's `App` message, ready to send.
pub(super) const START_MESSAGE: &str = "start.pb";

/// What is kept on disk about an app, apart from its status.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub created_at: i64,
    /// The request as it was when the app was created.
    pub config: AppConfig,
    /// The current limits, if they have been changed since.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) resized: Option<Resources>,
    pub image_id: Digest,
    /// The tag that the image had when the app was created.
    pub image_tag: Option<String>,
    /// The name by digest that the image had when the app was created.
    pub image_digest: Option<String>,
    /// The layers of the app's image and image volumes. They stay on disk as long as the app does.
    pub(super) layers: Vec<Digest>,
    /// The IDs of the images that the app's volumes name.
    pub volume_images: BTreeMap<String, Digest>,
    pub identity: Identity,
    pub stop_signal: i32,
}

/// An app, which CRI calls a container.
pub struct App {
    pub id: String,
    pub pod: Arc<Pod>,
    pub record: Record,
    pub(super) resources: Mutex<Resources>,
    /// Holding these keeps the layers from being collected as garbage.
    pub(super) layers: Mutex<Vec<Arc<Layer>>>,
    pub(super) status: watch::Sender<AppStatus>,
    /// Whether this daemon has sent the stop signal.
    pub(super) was_asked_to_stop: AtomicBool,
    pub(super) writable_layer: Mutex<Measurement>,
    pub(super) cpu_rate: Mutex<CpuRate>,
    /// This is held while the app is started, resized or removed.
    pub(super) changing: tokio::sync::Mutex<()>,
}

impl App {
    pub(super) fn new(id: String, pod: Arc<Pod>, record: Record, layers: Vec<Arc<Layer>>) -> Self {
        let status = AppStatus {
            id: id.clone(),
            ..AppStatus::default()
        };
        let resources = match &record.resized {
            Some(resized) => resized.clone(),
            None => record.config.resources.clone(),
        };

        Self {
            status: watch::Sender::new(status),
            resources: Mutex::new(resources),
            id,
            pod,
            record,
            layers: Mutex::new(layers),
            was_asked_to_stop: AtomicBool::new(false),
            writable_layer: Mutex::default(),
            cpu_rate: Mutex::default(),
            changing: tokio::sync::Mutex::default(),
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

    /// Returns the app's current limits, with any changes since its creation.
    pub fn resources(&self) -> Resources {
        self.resources.lock().clone()
    }

    pub(super) fn cgroup(&self) -> Cgroup {
        self.pod.cgroup.child(&self.id)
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

    /// Returns the most readable name that the app's image had.
    pub fn image_name(&self) -> String {
        if let Some(tag) = &self.record.image_tag {
            tag.clone()
        } else if let Some(digest) = &self.record.image_digest {
            digest.clone()
        } else {
            self.record.image_id.to_string()
        }
    }

    /// Returns the directory with the app's record, spec, status file and writable layer.
    pub fn bundle(&self) -> PathBuf {
        self.pod.apps_dir().join(&self.id)
    }

    /// Returns the absolute path of the app's log, if it has one.
    pub fn log_path(&self) -> Option<PathBuf> {
        let directory = &self.pod.config.log_directory;
        let path = self.record.config.log_path.trim_start_matches('/');
        if directory.is_empty() || path.is_empty() {
            return None;
        }
        Some(Path::new(directory).join(path).components().collect())
    }
}

impl fmt::Display for App {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "app {} of {}", self.record.config.name.name, self.pod)
    }
}
