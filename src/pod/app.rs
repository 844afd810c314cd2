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

pub(super) const RECORD: &str = "app.json";
/// The stage1 protocol's `App`, ready to send.
pub(super) const START_MESSAGE: &str = "start.pb";

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub created_at: i64,
    /// As it was created.
    pub config: AppConfig,
    /// The limits, once they have been changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) resized: Option<Resources>,
    pub image_id: Digest,
    /// The names that the image had then.
    pub image_tag: Option<String>,
    pub image_digest: Option<String>,
    /// Of its image and of its image volumes. They stay on disk for as long as the app does.
    pub(super) layers: Vec<Digest>,
    /// The IDs of the images that its volumes name.
    pub volume_images: BTreeMap<String, Digest>,
    pub identity: Identity,
    pub stop_signal: i32,
}

pub struct App {
    pub id: String,
    pub pod: Arc<Pod>,
    pub record: Record,
    pub(super) resources: Mutex<Resources>,
    pub(super) layers: Mutex<Vec<Arc<Layer>>>,
    pub(super) status: watch::Sender<AppStatus>,
    pub(super) was_asked_to_stop: AtomicBool,
    pub(super) writable_layer: Mutex<Measurement>,
    pub(super) cpu_rate: Mutex<CpuRate>,
    /// Held while the app is started, resized or removed.
    pub(super) changing: tokio::sync::Mutex<()>,
}

impl App {
    pub(super) fn new(id: String, pod: Arc<Pod>, record: Record, layers: Vec<Arc<Layer>>) -> Self {
        Self {
            status: watch::Sender::new(AppStatus {
                id: id.clone(),
                ..AppStatus::default()
            }),
            resources: Mutex::new(
                record
                    .resized
                    .clone()
                    .unwrap_or_else(|| record.config.resources.clone()),
            ),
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

    pub fn status(&self) -> AppStatus {
        self.status.borrow().clone()
    }

    pub fn is_running(&self) -> bool {
        self.status.borrow().is_running()
    }

    pub fn has_exited(&self) -> bool {
        self.status.borrow().has_exited()
    }

    pub fn expect_running(&self) -> Result<()> {
        if !self.is_running() {
            bail_with_code!(FailedPrecondition, "it is not running");
        }
        Ok(())
    }

    pub fn resources(&self) -> Resources {
        self.resources.lock().clone()
    }

    pub(super) fn cgroup(&self) -> Cgroup {
        self.pod.cgroup.child(&self.id)
    }

    /// Where its counters are read: its cgroup, or the stage1's copy of the one in its guest.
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

    /// The most readable of the names that its image had.
    pub fn image_name(&self) -> String {
        let Record {
            image_tag,
            image_digest,
            image_id,
            ..
        } = &self.record;
        image_tag
            .as_ref()
            .or(image_digest.as_ref())
            .cloned()
            .unwrap_or_else(|| image_id.to_string())
    }

    pub fn bundle(&self) -> PathBuf {
        self.pod.apps_dir().join(&self.id)
    }

    /// Absolute, if there is one.
    pub fn log_path(&self) -> Option<PathBuf> {
        let (directory, path) = (
            &self.pod.config.log_directory,
            self.record.config.log_path.trim_start_matches('/'),
        );
        (!directory.is_empty() && !path.is_empty())
            .then(|| Path::new(directory).join(path).components().collect())
    }
}

impl fmt::Display for App {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "app {} of {}", self.record.config.name.name, self.pod)
    }
}
