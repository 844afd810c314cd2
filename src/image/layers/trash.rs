//! Deletes the layers that have been moved to `drafts/`.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};
use tokio::sync::watch;

use crate::support::tree;

/// Knows which directories still take up space, although no layer is listed for them.
#[derive(Clone, Default)]
pub struct Trash(watch::Sender<Vec<PathBuf>>);

/// Layers that have left the store, and whose files are yet to be deleted.
#[must_use]
pub struct Deletion {
    trash: Trash,
    /// The directory that they were moved out of.
    layers_dir: PathBuf,
    paths: Vec<PathBuf>,
}

impl Trash {
    /// Notes that `paths` have been moved out of `layers_dir`.
    pub fn add(&self, layers_dir: PathBuf, paths: Vec<PathBuf>) -> Deletion {
        self.0.send_modify(|all| all.extend(paths.iter().cloned()));
        Deletion {
            trash: self.clone(),
            layers_dir,
            paths,
        }
    }

    /// Waits for the deletions that are under way. It does not wait for later ones.
    pub async fn wait_until_deleted(&self) {
        let mut pending = self.0.subscribe();
        let earlier = pending.borrow().clone();
        let are_gone = |now: &Vec<PathBuf>| !earlier.iter().any(|path| now.contains(path));
        // This cannot fail, since `self` has the sender.
        let _ = pending.wait_for(are_gone).await;
    }
}

impl Deletion {
    /// Deletes the files. It blocks.
    pub fn run(self) -> Result<()> {
        if self.paths.is_empty() {
            return Ok(());
        }
        // Otherwise a power cut could bring a layer back with some of its files gone.
        File::open(&self.layers_dir)
            .and_then(|dir| dir.sync_all())
            .with_context(|| format!("sync {}", self.layers_dir.display()))?;

        // One layer that cannot be deleted must not keep the others on the disk.
        let mut first_error = Ok(());
        for path in &self.paths {
            first_error = first_error.and(tree::remove(path));
        }
        first_error
    }
}

impl Drop for Deletion {
    fn drop(&mut self) {
        let remove_own = |all: &mut Vec<PathBuf>| all.retain(|path| !self.paths.contains(path));
        self.trash.0.send_modify(remove_own);
    }
}
