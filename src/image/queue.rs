//! Limits how many pulls fetch layers at once, since each takes a process and buffers.
//!
//! The limit is on whole pulls. One on layers could deadlock, because a layer waits for those below
//! it, which might then never get their turn.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const PULLS_AT_ONCE: usize = 64;
/// This is well below the total, so that a stalled registry leaves room for the others.
const PULLS_AT_ONCE_FROM_ONE_REGISTRY: usize = 16;

/// Gives pulls their turns, in the order in which they ask.
pub struct PullQueue {
    total: Arc<Semaphore>,
    by_registry: Mutex<HashMap<String, Weak<Semaphore>>>,
}

/// The right to fetch layers. Dropping it lets the next pull in.
pub struct Permit {
    _of_registry: OwnedSemaphorePermit,
    _of_total: OwnedSemaphorePermit,
}

impl Default for PullQueue {
    fn default() -> Self {
        Self {
            total: Arc::new(Semaphore::new(PULLS_AT_ONCE)),
            by_registry: Mutex::default(),
        }
    }
}

impl PullQueue {
    /// Waits until a pull from `registry` may fetch its layers.
    pub async fn admit(&self, registry: &str) -> Result<Permit> {
        // The registry comes first, so that pulls that wait for it take nothing from the total.
        let of_registry = self.semaphore_for(registry).acquire_owned().await?;
        let of_total = self.total.clone().acquire_owned().await?;
        Ok(Permit {
            _of_registry: of_registry,
            _of_total: of_total,
        })
    }

    fn semaphore_for(&self, registry: &str) -> Arc<Semaphore> {
        let mut by_registry = self.by_registry.lock();
        by_registry.retain(|_, semaphore| semaphore.strong_count() > 0);
        if let Some(semaphore) = by_registry.get(registry).and_then(Weak::upgrade) {
            return semaphore;
        }
        let semaphore = Arc::new(Semaphore::new(PULLS_AT_ONCE_FROM_ONE_REGISTRY));
        by_registry.insert(registry.into(), Arc::downgrade(&semaphore));
        semaphore
    }
}
