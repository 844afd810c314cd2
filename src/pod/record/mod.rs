//! The formats of `pod.json` and `app.json`, from which a later daemon recovers pods and apps.
//!
//! That daemon may be of an earlier release, after a rollback. So the formats have types of their
//! own, and change only by these rules:
//!
//! - A field may be added, with a default. It is never renamed or removed.
//! - An enum never gains a variant, because release 0.1.0 would take the record for damaged,
//!   and kill the pod. The new value goes in a new field.
//! - A record is written whole only when its app is created or its pod gets a new supervisor. Any
//!   other change replaces single values, and so keeps all that this release does not know.

mod app;
mod common;
mod pod;
mod stored;
#[cfg(test)]
mod tests;

use std::path::Path;

use anyhow::{Context, Result};
pub use app::AppRecord;
pub use pod::{Phase, PodRecord, Progress};
use serde_json::Value;
pub use stored::Stored;

use crate::support::{disk, text};

/// Sets values in the record at `path`, and keeps its other content. Each value is named by the
/// keys that lead to it.
fn replace_values(path: &Path, changes: Vec<(&[&str], Value)>) -> Result<()> {
    let mut record: Value = text::read_json(path)?;
    for (keys, value) in changes {
        let mut place = &mut record;
        for key in keys {
            let object = place
                .as_object_mut()
                .with_context(|| format!("{} has no place for {key}", path.display()))?;
            place = object.entry(*key).or_insert(Value::Null);
        }
        *place = value;
    }
    disk::save(path, &record)
}
