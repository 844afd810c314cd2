//! Mutual exclusion by key.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use tokio::sync::{Mutex, OwnedMutexGuard};

/// An async lock for each key. A key's lock exists only while someone holds it or waits for it.
pub struct KeyedLock<K>(parking_lot::Mutex<HashMap<K, Weak<Mutex<()>>>>);

impl<K> Default for KeyedLock<K> {
    fn default() -> Self {
        Self(parking_lot::Mutex::default())
    }
}

impl<K: Eq + Hash> KeyedLock<K> {
    /// Waits until nobody else holds the lock for `key`, and takes it.
    pub async fn lock(&self, key: K) -> OwnedMutexGuard<()> {
        self.mutex_for(key).lock_owned().await
    }

    /// Returns the mutex for `key`, creating it if needed. Keys that are no longer in use are
    /// removed.
    fn mutex_for(&self, key: K) -> Arc<Mutex<()>> {
        let mut mutexes = self.0.lock();
        mutexes.retain(|_, mutex| mutex.strong_count() > 0);

        let entry = mutexes.entry(key).or_default();
        let mutex = entry.upgrade().unwrap_or_default();
        *entry = Arc::downgrade(&mutex);
        mutex
    }
}
