//! Sends plugins the events of an existing app, around the changes that those are about.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use super::Stage;
use super::describe::app_subject;
use crate::nri::api::{self, Event};
use crate::nri::{Turn, Updates, resources, warn_of_evictions};
use crate::pod::{App, AppLifecycle};
use crate::request::Resources;
use crate::support::text;

impl AppLifecycle {
    /// Starts an app, unless a plugin refuses that. A refusal counts as a failed start.
    pub async fn start(&self, app: &Arc<App>) -> Result<()> {
        let _order = app.announcements.order.lock().await;
        if app.is_running() || app.has_exited() {
            return app.start().await;
        }

        if let Err(refusal) = self.propose_start(app).await {
            return app.refuse_start(refusal).await;
        }
        if let Err(refusal) = app.make_room_for_start().await {
            return app.refuse_start(refusal).await;
        }
        app.start().await?;
        self.report(Event::PostStartContainer, app).await;
        Ok(())
    }

    async fn propose_start(&self, app: &Arc<App>) -> Result<()> {
        match self.turn_for(Event::StartContainer, app).await {
            Some(turn) => {
                turn.propose(Event::StartContainer, &app_subject(app).await)
                    .await
            }
            None => Ok(()),
        }
    }

    /// Stops an app. On return, plugins have had the chance to hand its resources to others.
    pub async fn stop(self: &Arc<Self>, app: &Arc<App>, grace: Duration) -> Result<()> {
        app.stop(grace).await?;
        if app.has_exited() {
            self.announce_stop(app).await;
        }
        Ok(())
    }

    /// Changes the limits that `patch` mentions. Plugins may refuse that, or change the patch.
    pub async fn resize(self: &Arc<Self>, app: &Arc<App>, patch: &Resources) -> Result<()> {
        let patch = self
            .propose_resize(app, patch)
            .await
            .with_context(|| format!("change the limits of {app}"))?;
        self.apply_limits(app, &patch).await?;
        self.report(Event::PostUpdateContainer, app).await;
        Ok(())
    }

    /// Returns the patch as the plugins have changed it. Their updates of other apps are made.
    async fn propose_resize(
        self: &Arc<Self>,
        app: &Arc<App>,
        patch: &Resources,
    ) -> Result<Resources> {
        const EVENT: Event = Event::UpdateContainer;
        let Some(turn) = self.turn_for(EVENT, app).await else {
            return Ok(patch.clone());
        };
        let api::Subject { pod, container } = app_subject(app).await;
        let mut request = api::UpdateContainerRequest {
            pod,
            container,
            linux_resources: None,
        };

        let mut patch = patch.clone();
        let mut updates = Updates::default();
        for plugin in turn.plugins_for(EVENT) {
            request.linux_resources = Some(resources::describe(&patch));
            let answer: Option<api::UpdateContainerResponse> = plugin.ask(EVENT, &request).await?;
            let answer = answer.unwrap_or_default();
            warn_of_evictions(&plugin, &answer.evict);
            updates.add(&plugin, answer.update)?;
            if let Some(own) = updates.by_app.remove(&app.id) {
                patch = patch.patched(&own.patch);
            }
        }
        self.apply_updates(updates).await;
        Ok(patch)
    }

    /// Tells the plugins that an app has stopped, or will never start, unless they know that.
    pub(in crate::pod) async fn announce_stop(self: &Arc<Self>, app: &Arc<App>) {
        let _order = app.announcements.order.lock().await;
        if app.announcements.advance(Stage::Live, Stage::Stopped)
            && let Some(turn) = self.plugins.turn_for(Event::StopContainer).await
        {
            self.send_stop(&turn, &app_subject(app).await).await;
        }
    }

    /// Sends the event for a stop, and makes the updates that come back. An error is only logged.
    pub(super) async fn send_stop(self: &Arc<Self>, turn: &Turn<'_>, subject: &api::Subject) {
        let mut updates = Updates::default();
        for plugin in turn.plugins_for(Event::StopContainer) {
            let outcome = match plugin.ask(Event::StopContainer, subject).await {
                Ok(Some(api::StopContainerResponse { update })) => updates.add(&plugin, update),
                other => other.map(drop),
            };
            if let Err(error) = outcome {
                tracing::warn!("{}", text::printable(&format!("{error:#}")));
            }
        }
        self.apply_updates(updates).await;
    }

    /// Tells the plugins that an app, which is dead, is about to be removed.
    pub(in crate::pod) async fn announce_removal(self: &Arc<Self>, app: &Arc<App>) {
        self.announce_stop(app).await;
        if app.announcements.advance(Stage::Stopped, Stage::Removed)
            && let Some(turn) = self.plugins.turn_for(Event::RemoveContainer).await
        {
            turn.report(Event::RemoveContainer, &app_subject(app).await)
                .await;
        }
    }

    /// Tells the plugins of something that has happened to an app.
    pub(in crate::pod) async fn report(&self, event: Event, app: &Arc<App>) {
        if let Some(turn) = self.turn_for(event, app).await {
            turn.report(event, &app_subject(app).await).await;
        }
    }

    /// Waits for the turn, if any plugin wants `event` and takes the app to be alive.
    async fn turn_for(&self, event: Event, app: &App) -> Option<Turn<'_>> {
        let turn = self.plugins.turn_for(event).await?;
        Some(turn).filter(|_| app.announcements.stage() == Stage::Live)
    }
}
