//! Sends plugins the events of a pod's life.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::{Stage, describe};
use crate::nri::api::{self, Event};
use crate::nri::resources;
use crate::pod::record::PodRecord;
use crate::pod::{Pod, PodLifecycle, PodLimits};
use crate::support::blocking;

impl PodLifecycle {
    /// Tells the plugins of a pod that is set up, and not listed yet. An error fails its start.
    pub(in crate::pod) async fn announce_start(&self, pod: &Pod) -> Result<()> {
        if pod.config.by_cli {
            return Ok(());
        }
        pod.announcements.advance(Stage::Unannounced, Stage::Live);
        match self.deps.plugins.turn_for(Event::RunPodSandbox).await {
            Some(turn) => {
                turn.propose(Event::RunPodSandbox, &describe::pod_subject(pod))
                    .await
            }
            None => Ok(()),
        }
    }

    /// Tells the plugins that a pod's apps have stopped, and then that the pod has.
    pub(in crate::pod) async fn announce_stop(&self, pod: &Pod) {
        for app in pod.apps() {
            self.deps.apps.announce_stop(&app).await;
        }
        if pod.announcements.advance(Stage::Live, Stage::Stopped) {
            self.report(Event::StopPodSandbox, pod).await;
        }
    }

    /// Tells the plugins that a pod has been removed.
    pub(in crate::pod) async fn announce_removal(&self, pod: &Pod) {
        if pod.announcements.advance(Stage::Stopped, Stage::Removed) {
            self.report(Event::RemovePodSandbox, pod).await;
        }
    }

    /// Takes note of a pod's new limits and resizes its guest, unless a plugin refuses them.
    /// kubelet changes the pod's cgroup itself.
    pub async fn resize(&self, pod: &Arc<Pod>, limits: PodLimits) -> Result<()> {
        self.change_limits(pod, limits)
            .await
            .with_context(|| format!("change the limits of {pod}"))
    }

    async fn change_limits(&self, pod: &Arc<Pod>, limits: PodLimits) -> Result<()> {
        let _lock = pod.change_lock.write().await;
        if pod.announcements.stage() != Stage::Live {
            return pod.resize_guest(&limits.resources).await;
        }

        if let Some(turn) = self.deps.plugins.turn_for(Event::UpdatePodSandbox).await {
            let request = api::UpdatePodSandboxRequest {
                pod: Some(describe::pod(pod)),
                overhead_linux_resources: Some(resources::describe(&limits.overhead)),
                linux_resources: Some(resources::describe(&limits.resources)),
            };
            for plugin in turn.plugins_for(Event::UpdatePodSandbox) {
                plugin
                    .ask::<api::Empty>(Event::UpdatePodSandbox, &request)
                    .await?;
            }
        }

        pod.resize_guest(&limits.resources).await?;

        // The resize is done by now, so a full disk must not fail it.
        *pod.resized.lock() = Some(limits.clone());
        let dir = pod.dir.clone();
        if let Err(error) = blocking(move || PodRecord::set_limits(&dir, &limits)).await {
            tracing::warn!("{error:#}");
        }
        self.report(Event::PostUpdatePodSandbox, pod).await;
        Ok(())
    }

    async fn report(&self, event: Event, pod: &Pod) {
        if let Some(turn) = self.deps.plugins.turn_for(event).await {
            turn.report(event, &describe::pod_subject(pod)).await;
        }
    }
}
