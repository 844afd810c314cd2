//! One plugin: its registration, the calls to it, and what follows when it fails.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use prost::Message;
use protocol::bail_with_code;
use tokio::net::UnixStream;
use tokio::time::timeout;
use tracing::Instrument;

use super::api::{self, Event};
use super::connection::{CallError, Connection, Request, Requests};
use super::split::split;
use crate::support::{step, text};

/// The version of NRI that `proto/nri.proto` follows.
const NRI_VERSION: &str = "v0.12.5";
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_NAME: usize = 255;

/// A plugin that has registered, and has said which events it wants.
pub struct Plugin {
    /// Its name, and the two digits that give its place among the plugins.
    pub identity: api::PluginInstance,
    /// Bit N-1 is set if it wants the event N.
    events: i32,
    policy: api::FailurePolicy,
    timeout: Duration,
    connection: Arc<Connection>,
}

impl Plugin {
    /// Waits for a new plugin to register, and configures it. Returns it with its further calls.
    pub(super) async fn accept(socket: UnixStream, timeout: Duration) -> Result<(Self, Requests)> {
        let (connection, mut requests) = Connection::open(socket);
        let mut plugin = Self {
            identity: api::PluginInstance::default(),
            events: 0,
            policy: api::FailurePolicy::default(),
            timeout,
            connection,
        };
        plugin.identity = plugin
            .await_registration(&mut requests)
            .await
            .context("register an NRI plugin")?;
        plugin
            .configure()
            .await
            .with_context(|| format!("configure {plugin}"))?;
        Ok((plugin, requests))
    }

    async fn await_registration(&self, requests: &mut Requests) -> Result<api::PluginInstance> {
        let first = timeout(REGISTRATION_TIMEOUT, requests.recv()).await;
        let Some(request) = first.ok().context("it says nothing")? else {
            bail!(self.connection.wait_until_closed().await);
        };
        ensure!(
            request.method == "RegisterPlugin",
            "it has called something else first"
        );

        let asked = api::RegisterPluginRequest::decode(request.payload.as_slice())?;
        check_identity(&asked)?;
        self.respond(&request, Ok(api::Empty {})).await;
        Ok(api::PluginInstance {
            name: asked.plugin_name,
            index: asked.plugin_idx,
        })
    }

    async fn configure(&mut self) -> Result<()> {
        let request = api::ConfigureRequest {
            runtime_name: "nacelle".into(),
            runtime_version: concat!("v", env!("CARGO_PKG_VERSION")).into(),
            registration_timeout: REGISTRATION_TIMEOUT.as_millis().try_into()?,
            request_timeout: self.timeout.as_millis().try_into()?,
            nri_version: NRI_VERSION.into(),
        };
        let answer: api::ConfigureResponse =
            self.expect("Configure", &request, self.timeout).await?;

        let all_events = bit_of(Event::Last) - 1;
        ensure!(
            answer.events & !all_events == 0,
            "events has {:#x}, which is more than NRI {NRI_VERSION} knows",
            answer.events
        );
        self.events = if answer.events == 0 {
            all_events
        } else {
            answer.events
        };
        self.policy = answer.failure_policy.unwrap_or_default();
        Ok(())
    }

    /// Tells the plugin of all that exists, and returns the updates that it asks for.
    pub async fn synchronize(
        &self,
        pods: Vec<api::PodSandbox>,
        containers: Vec<api::Container>,
    ) -> Result<Vec<api::ContainerUpdate>> {
        // This call is about the whole node, so it is more work than any event.
        let time_allowed = self.timeout * 2;
        let mut updates = Vec::new();
        for part in split(pods, containers) {
            let answer: api::SynchronizeResponse =
                self.expect("Synchronize", &part, time_allowed).await?;
            ensure!(
                answer.more || !part.more,
                "it cannot take the node's pods in several messages"
            );
            updates.extend(answer.update);
        }
        Ok(updates)
    }

    /// Makes a call that must succeed, whatever the plugin's failure policy.
    async fn expect<Answer: Message + Default>(
        &self,
        method: &str,
        request: &impl Message,
        time_allowed: Duration,
    ) -> Result<Answer> {
        let call = self
            .connection
            .call(method, request.encode_to_vec(), time_allowed);
        call.await.map_err(|error| describe(error, time_allowed))
    }

    /// Returns whether the plugin is connected, and has asked for `event`.
    pub(super) fn wants(&self, event: Event) -> bool {
        self.events & bit_of(event) != 0 && !self.connection.is_closed()
    }

    /// Sends an event that the plugin answers. Returns `None` if the plugin has failed, and the
    /// caller's work is to go on without it.
    pub async fn ask<Answer: Message + Default>(
        &self,
        event: Event,
        request: &impl Message,
    ) -> Result<Option<Answer>> {
        let outcome = self.call(&method_of(event), request).await;
        self.apply_policy(event, outcome)
    }

    /// Sends an event that the plugin can only accept or refuse.
    pub(super) async fn tell(&self, event: Event, subject: &api::Subject) -> Result<()> {
        let mut outcome = self.call::<api::Empty>(&method_of(event), subject).await;

        // Older plugins have one method for all such events.
        if let Err(CallError::Refused { code, .. }) = &outcome
            && *code == tonic::Code::Unimplemented as i32
        {
            let change = api::StateChangeEvent {
                event: event.into(),
                pod: subject.pod.clone(),
                container: subject.container.clone(),
            };
            outcome = self.call("StateChange", &change).await;
        }
        self.apply_policy(event, outcome).map(drop)
    }

    async fn call<Answer: Message + Default>(
        &self,
        method: &str,
        request: &impl Message,
    ) -> Result<Answer, CallError> {
        let call = self
            .connection
            .call(method, request.encode_to_vec(), self.timeout);
        let span = step(format_args!("{self}: {method}"));
        call.instrument(span).await
    }

    /// Decides whether a failed call disconnects the plugin, and whether it fails the caller's work.
    fn apply_policy<T>(&self, event: Event, outcome: Result<T, CallError>) -> Result<Option<T>> {
        let error = match outcome {
            Ok(answer) => return Ok(Some(answer)),
            Err(error) => error,
        };
        let is_silent = matches!(error, CallError::TimedOut | CallError::Closed(_));
        let error = describe(error, self.timeout);
        if is_silent && !self.policy.keep_connected {
            self.connection.close(format!("{error:#}"));
        }

        // A validator that stays connected must not be got round by keeping it busy.
        let must_answer = self.policy.fail_request
            || (event == Event::ValidateContainerAdjustment && self.wants(event));
        let error = error.context(format!("{self}: {}", method_of(event)));
        if !is_silent || must_answer {
            return Err(error);
        }
        let line = format!("{error:#}; going on without it");
        tracing::warn!("{}", text::printable(&line));
        Ok(None)
    }

    /// Answers one of the plugin's own calls.
    pub async fn respond(&self, request: &Request, outcome: Result<impl Message>) {
        let encoded = outcome.map(|answer| answer.encode_to_vec());
        self.connection.respond(request, encoded).await;
    }

    /// Hangs up on the plugin.
    pub fn disconnect(&self, why: String) {
        self.connection.close(why);
    }

    /// Waits until the plugin is disconnected, and returns the reason.
    pub async fn wait_until_disconnected(&self) -> String {
        self.connection.wait_until_closed().await
    }

    /// Returns the plugin's index and name, such as `10-topology`.
    pub fn full_name(&self) -> String {
        format!("{}-{}", self.identity.index, self.identity.name)
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        self.disconnect("the daemon has hung up".into());
    }
}

impl fmt::Display for Plugin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NRI plugin {}", self.full_name())
    }
}

fn describe(error: CallError, time_allowed: Duration) -> anyhow::Error {
    match error {
        CallError::Refused { message, .. } => anyhow!("{message:.4096}"),
        CallError::Unsendable(error) => error,
        CallError::TimedOut => anyhow!("no answer in {} seconds", time_allowed.as_secs()),
        CallError::Closed(why) => anyhow!(why),
    }
}

fn check_identity(asked: &api::RegisterPluginRequest) -> Result<()> {
    let (index, name) = (&asked.plugin_idx, &asked.plugin_name);
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.+".contains(&byte);
    if !(1..=MAX_NAME).contains(&name.len()) || !name.bytes().all(is_allowed) {
        bail_with_code!(
            InvalidArgument,
            "plugin_name is \"{name:.40}\", and may have only letters, digits and -_.+"
        );
    }
    if index.len() != 2 || !index.bytes().all(|byte| byte.is_ascii_digit()) {
        bail_with_code!(
            InvalidArgument,
            "plugin_idx of {name} is \"{index:.40}\", and must be two digits"
        );
    }
    Ok(())
}

fn bit_of(event: Event) -> i32 {
    1 << (event as i32 - 1)
}

/// Returns the method for an event. The generated names of the events are those of the methods.
fn method_of(event: Event) -> String {
    format!("{event:?}")
}
