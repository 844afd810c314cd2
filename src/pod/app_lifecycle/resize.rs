//! Changes an app's limits.

use std::path::Path;

use anyhow::{Context, Result};
use oci_spec::runtime::LinuxResources;
use protocol::{Update, bundle, request};
use serde_json::Value;

use super::AppLifecycle;
use crate::pod::App;
use crate::pod::record::AppRecord;
use crate::request::Resources;
use crate::support::{blocking, disk, text};

impl AppLifecycle {
    /// Changes the limits that `patch` mentions, or none of them if there is an error. For an app
    /// that is not running, only its files change.
    pub(in crate::pod) async fn apply_limits(&self, app: &App, patch: &Resources) -> Result<()> {
        let _lock = app.change_lock.lock().await;
        let old = app.resources();
        let new = old.patched(patch);

        self.change_limits(app, &old, &new)
            .await
            .with_context(|| format!("change the limits of {app}"))?;
        *app.resources.lock() = new;
        Ok(())
    }

    /// Saves the new limits and has the supervisor apply them. If either fails, saves the old again.
    async fn change_limits(&self, app: &App, old: &Resources, new: &Resources) -> Result<()> {
        let update = Update {
            app: app.id.clone(),
            resources: serde_json::to_string(&self.bundles.limits(new)?)?,
        };

        app.make_room(old, new).await?;

        let mut outcome = self.save_limits(app, new).await;
        if outcome.is_ok() && app.is_running() {
            outcome = app.pod.socket.ask(request::Kind::Update(update)).await;
        }
        if outcome.is_err()
            && let Err(error) = self.save_limits(app, old).await
        {
            tracing::warn!("{error:#}");
        }
        outcome
    }

    /// Saves limits in the app's record, and also in its spec, because a start reads them there.
    async fn save_limits(&self, app: &App, resources: &Resources) -> Result<()> {
        let bundle = app.bundle();
        let limits = self.bundles.limits(resources)?;
        let resources = resources.clone();
        blocking(move || {
            replace_limits_in_spec(&bundle.join(bundle::CONFIG), &limits)?;
            AppRecord::set_resources(&bundle, &resources)
        })
        .await
    }
}

/// Replaces a spec's limits, and keeps those that a resize has no say in. The spec is edited as plain JSON, so
/// that it loses nothing that a later release has put there.
fn replace_limits_in_spec(path: &Path, limits: &LinuxResources) -> Result<()> {
    let mut spec: Value = text::read_json(path)?;
    let old = spec
        .pointer_mut("/linux/resources")
        .with_context(|| format!("{} has no limits", path.display()))?;

    let mut new = serde_json::to_value(limits)?;
    for key in ["devices", "pids"] {
        if let Some(value) = old.get(key) {
            new[key] = value.clone();
        }
    }
    *old = new;
    disk::save(path, &spec)
}
