//! Decides whether a pull may use several connections at once.
//!
//! Some registries refuse a client's further connections, and some caches send the wrong bytes for
//! a range. After a failure that either could explain, the pull starts again with one connection.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use protocol::error::{Code, code_of};

/// What one pull has done in parallel, and how that has gone.
#[derive(Default)]
pub struct Parallelism {
    is_off: AtomicBool,
    layers: AtomicUsize,
    has_used_ranges: AtomicBool,
    was_refused: AtomicBool,
}

impl Parallelism {
    /// Returns whether the pull may fetch several layers, or several parts of one, at once.
    pub fn is_on(&self) -> bool {
        !self.is_off.load(Relaxed)
    }

    /// Notes that the download of a layer has started.
    pub(super) fn note_layer(&self) {
        self.layers.fetch_add(1, Relaxed);
    }

    /// Notes that a part of a blob was asked for.
    pub(super) fn note_range(&self) {
        self.has_used_ranges.store(true, Relaxed);
    }

    /// Notes that a request for a blob has failed at every host.
    pub(super) fn note_failure(&self, error: &anyhow::Error) {
        if matches!(code_of(error), Code::ResourceExhausted | Code::Unavailable) {
            self.was_refused.store(true, Relaxed);
        }
    }

    /// Turns parallel downloads off if they may have caused `error`, and returns whether it has.
    pub fn turn_off_after(&self, error: &anyhow::Error) -> bool {
        let has_used_ranges = self.has_used_ranges.load(Relaxed);
        let was_parallel = has_used_ranges || self.layers.load(Relaxed) > 1;
        let is_suspect = (was_parallel && self.was_refused.load(Relaxed))
            || (has_used_ranges && code_of(error) == Code::DataLoss);
        is_suspect && !self.is_off.swap(true, Relaxed)
    }
}
