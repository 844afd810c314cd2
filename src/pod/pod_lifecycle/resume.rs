//! Starts a stopped pod of the command line's again, with the same ID and directory.
//!
//! Its record never goes back to the phase `creating`, in which the next daemon would delete it
//! with its data. After a crash it is a pod whose supervisor has died.

use std::sync::Arc;

use anyhow::{Context, Result};
use protocol::bail_with_code;

use super::PodLifecycle;
use super::plan::Setup;
use crate::pod::record::{AppRecord, Phase};
use crate::pod::{App, Change, Pod};
use crate::support::{blocking, disk};

impl PodLifecycle {
    /// Gives a pod a new supervisor and network, unless it is ready. It starts no app.
    pub async fn resume(self: &Arc<Self>, pod: &Arc<Pod>) -> Result<()> {
        self.replace(pod)
            .await
            .with_context(|| format!("start {pod}"))
    }

    /// Returns what has taken the place of `pod`, if it has been started again since it was looked
    /// up. The caller holds its lock.
    pub(super) fn successor(&self, pod: &Arc<Pod>) -> Option<Arc<Pod>> {
        if !pod.config.by_cli {
            return None;
        }
        let listed = self.deps.index.pod_named(&pod.config.name)?;
        Some(listed).filter(|listed| listed.id == pod.id && !Arc::ptr_eq(listed, pod))
    }

    async fn replace(self: &Arc<Self>, old: &Arc<Pod>) -> Result<()> {
        if !old.config.by_cli {
            bail_with_code!(FailedPrecondition, "it belongs to kubelet");
        }
        let _lock = old.change_lock.write().await;
        // It may have been removed meanwhile.
        self.deps.index.pod(&old.id)?;
        if old.is_ready() || self.successor(old).is_some() {
            return Ok(());
        }
        self.deps.index.unread().check_apps_of(&old.id)?;
        self.tear_down(old).await?;

        let _ports_lock = self.lock_ports(&old.config).await;
        let (lifecycle, stopped) = (self.clone(), old.clone());
        let (pod, apps, setup) = blocking(move || lifecycle.plan_again(&stopped)).await?;

        let _new_lock = pod.change_lock.write().await;
        for app in &apps {
            self.deps.index.insert_app(app);
        }
        let _starting = self.deps.index.mark_starting(&pod);
        if let Err(error) = self.bring_up(&pod, setup).await {
            if let Err(error) = self.tear_down(&pod).await {
                tracing::warn!("stop {pod}: {error:#}");
            }
            self.deps.index.insert_pod(&pod);
            return Err(error);
        }
        pod.publish_event(Change::Started);
        Ok(())
    }

    /// Returns the pod and the apps that take the place of `old` and its apps. This blocks.
    fn plan_again(&self, old: &Pod) -> Result<(Arc<Pod>, Vec<Arc<App>>, Setup)> {
        let flavour = self.deps.flavours.find(&old.config.handler)?;
        let (mut record, setup) = self.prepare(&old.id, &old.config, flavour)?;
        record.created_at = old.created_at;
        record.progress.phase = Phase::Created;
        // Its files have this level.
        record.selinux_level = old.selinux_level.clone();
        let pod = self.pod_from(old.id.clone(), record);
        disk::remove_file(&pod.dir.join(protocol::EXIT_REASON_FILE))?;

        let mut apps = Vec::new();
        for earlier in old.apps() {
            let record = AppRecord::read(&earlier.bundle())?;
            let layers = earlier.layers.lock().clone();
            let app = App::new(earlier.id.clone(), pod.clone(), record, layers);
            app.status.send_replace(earlier.status());
            *app.stop_request.lock() = earlier.stop_request();
            apps.push(Arc::new(app));
        }
        Ok((pod, apps, setup))
    }
}
