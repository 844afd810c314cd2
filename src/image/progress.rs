//! How far the pulls that are under way have come.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use super::document::Descriptor;
use super::registry::Registry;
use super::{Digest, Images};

#[derive(Default)]
pub(super) struct Board {
    pulls: Mutex<Vec<Weak<Progress>>>,
    bytes: Arc<AtomicU64>,
}

/// It is on the board for as long as its pull holds it.
pub struct Progress {
    pub name: String,
    pub started_at: i64,
    registry: Arc<Registry>,
    layers: OnceLock<Vec<Arc<LayerProgress>>>,
    all_bytes: Arc<AtomicU64>,
}

pub struct LayerProgress {
    pub digest: Digest,
    pub size: u64,
    fetched: AtomicU64,
    is_done: AtomicBool,
    all_bytes: Arc<AtomicU64>,
}

impl Images {
    pub fn pulls(&self) -> Vec<Arc<Progress>> {
        self.board
            .pulls
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .collect()
    }

    /// Since the daemon started.
    pub fn bytes_pulled(&self) -> u64 {
        self.board.bytes.load(Relaxed)
    }
}

impl Board {
    pub fn post(&self, name: String, registry: Arc<Registry>) -> Arc<Progress> {
        let progress = Arc::new(Progress {
            name,
            started_at: protocol::now(),
            registry,
            layers: OnceLock::new(),
            all_bytes: self.bytes.clone(),
        });
        let mut pulls = self.pulls.lock();
        pulls.retain(|pull| pull.strong_count() > 0);
        pulls.push(Arc::downgrade(&progress));
        progress
    }
}

impl Progress {
    pub fn source(&self) -> String {
        self.registry.current_source()
    }

    /// Empty until the manifest has come.
    pub fn layers(&self) -> &[Arc<LayerProgress>] {
        self.layers.get().map_or(&[], Vec::as_slice)
    }

    pub(super) fn expect(&self, blobs: &[Descriptor]) -> &[Arc<LayerProgress>] {
        let begin = |blob: &Descriptor| LayerProgress {
            digest: blob.digest.clone(),
            size: blob.size,
            fetched: 0.into(),
            is_done: false.into(),
            all_bytes: self.all_bytes.clone(),
        };
        self.layers
            .get_or_init(|| blobs.iter().map(begin).map(Arc::new).collect())
    }
}

impl LayerProgress {
    /// Bytes fetched, and the phase. Unpacking keeps pace with fetching.
    pub fn state(&self) -> (u64, &'static str) {
        match self.fetched.load(Relaxed) {
            _ if self.is_done.load(Relaxed) => (self.size, "done"),
            0 => (0, "waiting"),
            fetched => (
                fetched,
                if fetched < self.size {
                    "fetching"
                } else {
                    "finishing"
                },
            ),
        }
    }

    pub(super) fn advance(&self, bytes: usize) {
        self.fetched.fetch_add(bytes as u64, Relaxed);
        self.all_bytes.fetch_add(bytes as u64, Relaxed);
    }

    pub(super) fn finish(&self) {
        self.is_done.store(true, Relaxed);
    }
}
