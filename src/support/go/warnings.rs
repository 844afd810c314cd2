//! Logs each warning only once, for files that are read again and again.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use parking_lot::Mutex;

use crate::support::text;

/// When this many messages are remembered, all are forgotten, and each may be logged once more.
const MAX_REMEMBERED: usize = 4096;

/// The hashes of the messages that were logged.
static LOGGED: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());

/// Logs `message` unless this process has logged it before.
pub fn warn_once(message: &str) {
    if is_new(message) {
        tracing::warn!("{}", text::printable(message));
    }
}

/// Remembers `message`, and returns whether it was new.
fn is_new(message: &str) -> bool {
    let mut hasher = DefaultHasher::new();
    message.hash(&mut hasher);

    let mut logged = LOGGED.lock();
    if logged.len() >= MAX_REMEMBERED {
        logged.clear();
    }
    logged.insert(hasher.finish())
}

#[test]
fn a_message_is_new_only_once() {
    assert_eq!(["one", "two", "one"].map(is_new), [true, true, false]);
}
