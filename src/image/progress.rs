//! The progress of the pulls that are under way.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use super::document::Descriptor;
use super::registry::Registry;
use super::{Digest, Images};

/// Lists the current pulls, and counts the bytes of all pulls.
#[derive(Default)]
pub(super) struct PullTracker {
    pulls: Mutex<Vec<Weak<Progress>>>,
    total_bytes: Arc<AtomicU64>,
}

/// The progress of one pull. It is listed for as long as the pull holds it.
pub struct Progress {
    /// The image's complete name.
    pub name: String,
    /// In nanoseconds since the Unix epoch.
    pub started_at: i64,
    registry: Arc<Registry>,
    layers: OnceLock<Vec<Arc<LayerProgress>>>,
    total_bytes: Arc<AtomicU64>,
}

/// The progress of one layer of a pull.
pub struct LayerProgress {
    pub digest: Digest,
    /// The size of the blob, as the manifest gives it.
    pub size: u64,
    fetched: AtomicU64,
    is_done: AtomicBool,
    total_bytes: Arc<AtomicU64>,
}

impl Images {
    /// Returns the pulls that are under way.
    pub fn pulls(&self) -> Vec<Arc<Progress>> {
        self.tracker
            .pulls
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .collect()
    }

    /// Returns how many bytes of layers have been fetched since the daemon started.
    pub fn bytes_pulled(&self) -> u64 {
        self.tracker.total_bytes.load(Relaxed)
    }
}

impl PullTracker {
    /// Lists a new pull, until the returned value is dropped.
    pub fn register(&self, name: String, registry: Arc<Registry>) -> Arc<Progress> {
        let progress = Arc::new(Progress {
            name,
            started_at: protocol::now(),
            registry,
            layers: OnceLock::new(),
            total_bytes: self.total_bytes.clone(),
        });

        let mut pulls = self.pulls.lock();
        pulls.retain(|pull| pull.strong_count() > 0);
        pulls.push(Arc::downgrade(&progress));
        progress
    }
}

impl Progress {
    /// Returns the host that the pull is using at the moment.
    pub fn source(&self) -> String {
        self.registry.current_source()
    }

    /// Returns the progress of each layer. The list is empty until the manifest has arrived.
    pub fn layers(&self) -> &[Arc<LayerProgress>] {
        self.layers.get().map_or(&[], Vec::as_slice)
    }

    /// Records which layers the image has, and returns the progress of each.
    pub(super) fn set_layers(&self, blobs: &[Descriptor]) -> &[Arc<LayerProgress>] {
        self.layers
            .get_or_init(|| blobs.iter().map(|blob| self.new_layer(blob)).collect())
    }

    fn new_layer(&self, blob: &Descriptor) -> Arc<LayerProgress> {
        Arc::new(LayerProgress {
            digest: blob.digest.clone(),
            size: blob.size,
            fetched: 0.into(),
            is_done: false.into(),
            total_bytes: self.total_bytes.clone(),
        })
    }
}

impl LayerProgress {
    /// Returns the number of bytes fetched, and the name of the phase. Unpacking has no phase of
    /// its own, since it keeps up with fetching.
    pub fn state(&self) -> (u64, &'static str) {
        let fetched = self.fetched.load(Relaxed);
        if self.is_done.load(Relaxed) {
            (self.size, "done")
        } else if fetched == 0 {
            (0, "waiting")
        } else if fetched < self.size {
            (fetched, "fetching")
        } else {
            (fetched, "finishing")
        }
    }

    /// Counts `bytes` more as fetched.
    pub(super) fn advance(&self, bytes: usize) {
        self.fetched.fetch_add(bytes as u64, Relaxed);
        self.total_bytes.fetch_add(bytes as u64, Relaxed);
    }

    /// Marks the layer as done.
    pub(super) fn finish(&self) {
        self.is_done.store(true, Relaxed);
    }
}
