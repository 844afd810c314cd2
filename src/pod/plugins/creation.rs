//! Lets plugins adjust a new app's spec, and lets validators judge the result.

use std::sync::Arc;

use anyhow::{Context, Result};
use prost::Message;
use protocol::bail_with_code;
use tokio::runtime::Handle;

use super::describe;
use crate::bundle::Draft;
use crate::image::Digest;
use crate::nri::api::{self, Event};
use crate::nri::{self, Plugin, Turn, Updates, resources, warn_of_evictions};
use crate::pod::{App, AppLifecycle, Pod};
use crate::request::AppConfig;

/// What plugins are told of an app that does not exist yet, apart from its spec.
pub struct NewApp<'a> {
    pub id: &'a str,
    pub pod: &'a Arc<Pod>,
    pub config: &'a AppConfig,
    pub image_id: &'a Digest,
    pub image_tag: Option<&'a String>,
    pub image_digest: Option<&'a String>,
}

/// All that the plugins have asked for so far.
#[derive(Default)]
struct Asked {
    adjustment: api::ContainerAdjustment,
    updates: Updates,
    plugins: Vec<api::PluginInstance>,
}

impl AppLifecycle {
    /// Has the plugins adjust `draft`, and then creates the app with `create`. If either fails, the
    /// plugins are told that the app has gone. This blocks.
    pub(in crate::pod) fn create_with_plugins(
        self: &Arc<Self>,
        new: &NewApp<'_>,
        mut draft: Draft<'_>,
        create: impl FnOnce(Draft<'_>) -> Result<App>,
    ) -> Result<App> {
        let is_wanted = self.plugins.want(Event::CreateContainer)
            || self.plugins.want(Event::ValidateContainerAdjustment);
        if !is_wanted || new.config.by_cli || new.pod.config.by_cli {
            return create(draft);
        }
        // A mistake in the request must not be blamed on a plugin.
        draft.check()?;

        let original = new.describe(&draft);
        let runtime = Handle::current();
        let created = runtime
            .block_on(self.consult(new, &original, &mut draft))
            .and_then(|()| draft.expect_plugins_mounts())
            .and_then(|()| create(draft));
        if created.is_err() {
            runtime.block_on(self.withdraw(&original));
        }
        created
    }

    /// Asks each plugin in turn, then the validators, and then makes the updates of other apps.
    async fn consult(
        self: &Arc<Self>,
        new: &NewApp<'_>,
        original: &api::Subject,
        draft: &mut Draft<'_>,
    ) -> Result<()> {
        let turn = self.plugins.take_turn().await;
        let mut asked = Asked::default();
        for plugin in turn.plugins_for(Event::CreateContainer) {
            let subject = new.describe(draft);
            if let Some(answer) = plugin.ask(Event::CreateContainer, &subject).await? {
                asked.add(answer, &plugin, new.id, draft)?;
            }
        }
        validate(&turn, original, &asked).await?;
        self.apply_updates(asked.updates).await;
        Ok(())
    }

    /// Tells the plugins that an app which they may have reserved something for will not exist.
    async fn withdraw(self: &Arc<Self>, subject: &api::Subject) {
        let turn = self.plugins.take_turn().await;
        self.send_stop(&turn, subject).await;
        turn.report(Event::RemoveContainer, subject).await;
    }
}

impl NewApp<'_> {
    fn describe(&self, draft: &Draft<'_>) -> api::Subject {
        let name = self.image_tag.or(self.image_digest).cloned();
        let image = describe::image(
            name.unwrap_or_else(|| self.image_id.to_string()),
            self.image_digest.map(String::as_str),
            self.image_id,
        );
        let mut container = describe::request(self.id, self.pod, self.config, image);
        let limits = resources::describe(draft.resources());
        nri::spec::describe(draft.spec(), limits, &mut container);
        api::Subject {
            pod: Some(describe::pod(self.pod)),
            container: Some(container),
        }
    }
}

impl Asked {
    /// Takes in one plugin's answer, and applies its adjustment to the draft of the app `app_id`.
    fn add(
        &mut self,
        answer: api::CreateContainerResponse,
        plugin: &Plugin,
        app_id: &str,
        draft: &mut Draft<'_>,
    ) -> Result<()> {
        self.plugins.push(plugin.identity.clone());
        warn_of_evictions(plugin, &answer.evict);
        if answer
            .update
            .iter()
            .any(|update| update.container_id == app_id)
        {
            bail_with_code!(
                InvalidArgument,
                "{plugin}: update names the app that is being created, which only adjust can change"
            );
        }
        self.updates.add(plugin, answer.update)?;

        let Some(adjustment) = answer.adjust else {
            return Ok(());
        };
        self.updates
            .owners
            .claim_adjustment(app_id, &plugin.full_name(), &adjustment)
            .with_context(|| plugin.to_string())?;
        draft.adjust(&adjustment, plugin)?;

        // Merging appends to each list, which is right for all but the command line.
        if !adjustment.args.is_empty() {
            self.adjustment.args.clear();
        }
        self.adjustment
            .merge(adjustment.encode_to_vec().as_slice())?;
        if self.adjustment.args.first().is_some_and(String::is_empty) {
            self.adjustment.args.remove(0);
        }
        Ok(())
    }
}

/// Fails if any validator rejects what the plugins have asked for.
async fn validate(turn: &Turn<'_>, original: &api::Subject, asked: &Asked) -> Result<()> {
    const EVENT: Event = Event::ValidateContainerAdjustment;
    for validator in turn.plugins_for(EVENT) {
        let request = api::ValidateContainerAdjustmentRequest {
            pod: original.pod.clone(),
            container: original.container.clone(),
            adjust: Some(asked.adjustment.clone()),
            update: asked.updates.as_sent.clone(),
            owners: Some(asked.updates.owners.0.clone()),
            plugins: asked.plugins.clone(),
        };
        let verdict: Option<api::ValidateContainerAdjustmentResponse> =
            validator.ask(EVENT, &request).await?;
        if let Some(verdict) = verdict
            && verdict.reject
        {
            bail_with_code!(
                PermissionDenied,
                "{validator} rejects it: {:.4096}",
                verdict.reason
            );
        }
    }
    Ok(())
}
