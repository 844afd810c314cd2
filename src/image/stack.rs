//! The layers of an image that is being pulled or imported, as far as they have been unpacked.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::unpack::LowerLayers;
use super::unpacker::mount_read_only;
use crate::support::blocking;

/// The complete layers, which the next one's unpacking reads. Dropping it may block.
#[derive(Default)]
pub struct Stack {
    lower: Arc<Mutex<LowerLayers>>,
    /// How many layers there are.
    height: watch::Sender<usize>,
}

/// The place of one layer in a [`Stack`].
#[derive(Clone, Copy)]
pub struct Place<'a> {
    stack: &'a Stack,
    index: usize,
}

impl Stack {
    /// Returns the place of a layer. The lowest has the index 0.
    pub fn place(&self, index: usize) -> Place<'_> {
        Place { stack: self, index }
    }
}

impl Place<'_> {
    /// Waits until all layers below this place are complete.
    pub async fn wait_for_lower(self) {
        let mut height = self.stack.height.subscribe();
        // This cannot fail, since the stack has the sender.
        let _ = height.wait_for(|height| *height >= self.index).await;
    }

    /// Waits for the layers below, and then runs `work` on them in a thread that may block.
    pub async fn with_lower<T: Send + 'static>(
        self,
        work: impl FnOnce(&mut LowerLayers) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.wait_for_lower().await;
        let lower = self.stack.lower.clone();
        blocking(move || work(&mut lower.lock())).await
    }

    /// Waits for the layers below, and puts the one whose files are in `dir` on top. The directory
    /// may be renamed afterwards.
    pub async fn fill(self, dir: PathBuf) -> Result<()> {
        self.with_lower(move |lower| {
            let mount =
                mount_read_only(&dir).with_context(|| format!("mount {}", dir.display()))?;
            lower.push(mount);
            Ok(())
        })
        .await?;
        self.stack.height.send_replace(self.index + 1);
        Ok(())
    }
}
