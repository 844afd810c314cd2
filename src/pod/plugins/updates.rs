//! Changes the limits of existing apps for plugins.

use std::sync::Arc;

use anyhow::Result;
use tokio::time::{Instant, timeout_at};

use crate::nri::{Update, Updates};
use crate::pod::AppLifecycle;
use crate::support::{id, text};

impl AppLifecycle {
    /// Makes the updates, and returns the IDs of the apps for which a plugin minds that this has
    /// failed. Each failure is logged.
    ///
    /// The caller may have the plugins' turn, so a pod that is stuck must not keep it for long.
    /// Such an update goes on by itself, and still comes before any later one of the same app.
    pub(super) async fn apply_updates(self: &Arc<Self>, updates: Updates) -> Vec<String> {
        let mut tasks = Vec::new();
        for (app_id, update) in updates.by_app {
            let must_succeed = update.must_succeed;
            let task = tokio::spawn(self.clone().update_or_warn(app_id.clone(), update));
            tasks.push((app_id, must_succeed, task));
        }

        // A plugin that has asked for the updates in a call waits only this long for the answer.
        let deadline = Instant::now() + self.plugins.timeout / 2;
        let mut failed = Vec::new();
        for (app_id, must_succeed, task) in tasks {
            let has_failed = matches!(timeout_at(deadline, task).await, Ok(Ok(false) | Err(_)));
            if has_failed && must_succeed {
                failed.push(app_id);
            }
        }
        failed
    }

    /// Updates one app, and returns whether that has succeeded.
    async fn update_or_warn(self: Arc<Self>, app_id: String, update: Update) -> bool {
        let Err(error) = self.update(&app_id, &update).await else {
            return true;
        };
        let line = format!("NRI plugin {}: {error:#}", update.sources.join(" and "));
        tracing::warn!("{}", text::printable(&line));
        false
    }

    /// An app that has gone needs no update. Plugins learn of that only a moment later.
    async fn update(&self, app_id: &str, update: &Update) -> Result<()> {
        let _id_lock = self.ids.lock(app_id.into()).await;
        if id::is_valid(app_id)
            && let Some(app) = self.index.find_app(app_id)?
            && app.announcements.is_known()
            && !app.has_exited()
        {
            self.apply_limits(&app, &update.patch).await?;
        }
        Ok(())
    }
}
