//! Removes an app. Every step can be repeated, and none needs free disk space.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::AppLifecycle;
use crate::pod::record::AppRecord;
use crate::pod::{App, Change};
use crate::support::{blocking, disk, tree};

impl AppLifecycle {
    /// Removes an app, and kills it first if it is running. Its log is left for kubelet to remove.
    pub async fn remove(&self, app: &Arc<App>) -> Result<()> {
        let _lock = app.change_lock.lock().await;
        self.kill_and_delete(app)
            .await
            .with_context(|| format!("remove {app}"))?;

        let was_listed = self.index.remove_app(app);
        if was_listed {
            app.publish_event(Change::Removed);
        }
        Ok(())
    }

    /// Kills an app, and deletes its bundle and any layers that nothing else uses.
    async fn kill_and_delete(&self, app: &Arc<App>) -> Result<()> {
        app.kill().await?;

        let app = app.clone();
        let images = self.images.clone();
        blocking(move || {
            let bundle = app.bundle();
            disk::remove_file(&AppRecord::path(&bundle))?;
            tree::remove(&bundle)?;
            app.layers.lock().clear();
            images.collect_garbage()
        })
        .await
    }
}
