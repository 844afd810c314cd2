//! Removes an app. Every step can be repeated, and none needs free disk space.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::AppLifecycle;
use crate::pod::record::AppRecord;
use crate::pod::{App, Change, quota};
use crate::support::{blocking, disk, tree};

impl AppLifecycle {
    /// Removes an app, and kills it first if it is running. Its log is left for kubelet to remove.
    pub async fn remove(self: &Arc<Self>, app: &Arc<App>) -> Result<()> {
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
    async fn kill_and_delete(self: &Arc<Self>, app: &Arc<App>) -> Result<()> {
        // A plugin's update needs the app's lock, so that is not held while plugins are told.
        if self.plugins.are_connected() {
            let lock = app.change_lock.lock().await;
            app.kill().await?;
            drop(lock);
        }
        self.announce_removal(app).await;

        let _lock = app.change_lock.lock().await;
        app.kill().await?;

        let app = app.clone();
        let images = self.images.clone();
        blocking(move || {
            let bundle = app.bundle();
            disk::remove_file(&AppRecord::path(&bundle))?;
            if let Some(project) = app.project {
                quota::release(&bundle, project);
            }
            tree::remove(&bundle)?;
            app.layers.lock().clear();
            images.collect_garbage()
        })
        .await
    }
}
