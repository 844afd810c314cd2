//! Starts, stops and resizes an app, and reopens its log.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::libc::SIGKILL;
use oci_spec::runtime::{LinuxResources, Spec};
use prost::Message;
use protocol::error::{Code, Failure, code_of};
use protocol::{AppStatus, Signal, Update, bail_with_code, bundle, reply, request};
use tokio::time::timeout;

use super::app::{RECORD, Record, START_MESSAGE};
use super::client::{Call, REQUEST_TIMEOUT, SLOW_REQUEST_TIMEOUT, unexpected};
use super::{App, Pods, Session, TerminalSize, journal};
use crate::request::Resources;
use crate::support::{blocking, disk, text};

impl Pods {
    /// Starts an app. One that fails to start counts as exited, with the error as its message.
    pub async fn start_app(&self, app: &Arc<App>) -> Result<()> {
        self.start(app, None).await?;
        Ok(())
    }

    /// Starts an app with a session already attached. No output is missed, because the app waits
    /// for the session to read it.
    pub async fn start_attached(&self, app: &Arc<App>, size: TerminalSize) -> Result<Session> {
        if app.is_running() {
            bail_with_code!(FailedPrecondition, "start {app}: it is running");
        }
        let call = self.start(app, Some(size)).await?;
        call.map(Session::from)
            .with_context(|| format!("attach to {app}"))
    }

    /// Starts an app, and returns the open call to its supervisor. There is no call if the request
    /// failed but the status file shows that the app has started.
    async fn start(&self, app: &Arc<App>, attach: Option<TerminalSize>) -> Result<Option<Call>> {
        let _changing = app.changing.lock().await;
        if app.has_exited() {
            bail_with_code!(FailedPrecondition, "start {app}: it has exited");
        }

        let call = match request_start(app, attach).await {
            Ok((status, call)) => {
                self.advance_status(app, status);
                Some(call)
            }
            // No failure is recorded, because the supervisor may still start the app.
            Err(error) if code_of(&error) == Code::DeadlineExceeded => {
                return Err(error.context(format!("start {app}")));
            }
            Err(error) => {
                self.read_status_file(app);
                if app.status().started_at == 0 && !app.has_exited() {
                    let failure = Failure::from_error(&error);
                    let status = AppStatus::start_failed(app.id.clone(), failure);
                    self.record_exit(app, status).await;
                }
                None
            }
        };

        let status = app.status();
        if status.start_error.is_empty() {
            return Ok(call);
        }
        let failure = Failure {
            code: status.start_error_code,
            message: status.start_error,
        };
        Err(failure).with_context(|| format!("start {app}"))
    }

    /// Sends the app its stop signal, kills it after `grace`, and returns once it has exited. The
    /// stop signal is sent only once, however many callers there are.
    pub async fn stop_app(&self, app: &App, grace: Duration) -> Result<()> {
        // Wait for any change that is under way, such as a start.
        drop(app.changing.lock().await);
        if !app.is_running() {
            return Ok(());
        }

        if !grace.is_zero() {
            if timeout(grace, stop_gracefully(app)).await.is_ok() {
                return Ok(());
            }
            journal::grace_is_over(app, grace);
        }
        self.kill(app).await.with_context(|| format!("stop {app}"))
    }

    /// Kills the app and waits for its exit. If the supervisor fails to send the signal, this kills
    /// the app's cgroup directly and returns the supervisor's error.
    pub(super) async fn kill(&self, app: &App) -> Result<()> {
        if app.has_exited() {
            return Ok(());
        }

        // Signal even an app that does not seem to have started, because an earlier daemon may
        // have asked for its start.
        if let Err(error) = signal(app, SIGKILL).await
            && code_of(&error) != Code::FailedPrecondition
        {
            let cgroup = app.cgroup();
            blocking(move || cgroup.kill()).await?;
            return Err(error);
        }

        if app.is_running() && timeout(REQUEST_TIMEOUT, wait_for_exit(app)).await.is_err() {
            bail_with_code!(
                DeadlineExceeded,
                "it is still there {} seconds after SIGKILL",
                REQUEST_TIMEOUT.as_secs()
            );
        }
        Ok(())
    }

    /// Changes the limits that `patch` mentions, or none of them if there is an error. For an app
    /// that is not running, only its files change.
    pub async fn resize_app(&self, app: &App, patch: &Resources) -> Result<()> {
        let _changing = app.changing.lock().await;
        let old = app.resources();
        let new = old.patched(patch);

        self.change_limits(app, &old, &new)
            .await
            .with_context(|| format!("change the limits of {app}"))?;
        *app.resources.lock() = new;
        Ok(())
    }

    /// Saves the new limits and has the supervisor apply them. If it cannot, saves the old again.
    async fn change_limits(&self, app: &App, old: &Resources, new: &Resources) -> Result<()> {
        let update = Update {
            app: app.id.clone(),
            resources: serde_json::to_string(&self.specs.limits(new)?)?,
        };
        self.save_limits(app, new).await?;

        if app.is_running()
            && let Err(error) = app.pod.stage1.ask(request::Kind::Update(update)).await
        {
            if let Err(error) = self.save_limits(app, old).await {
                tracing::warn!("{error:#}");
            }
            return Err(error);
        }
        Ok(())
    }

    async fn save_limits(&self, app: &App, resources: &Resources) -> Result<()> {
        let bundle = app.bundle();
        let record = Record {
            resized: Some(resources.clone()),
            ..app.record.clone()
        };
        let limits = self.specs.limits(resources);
        blocking(move || save_resized(&bundle, &record, limits?)).await
    }

    /// Has the supervisor open a running app's log again, as is needed after a rotation.
    pub async fn reopen_log(&self, app: &App) -> Result<()> {
        let reopen = async {
            app.expect_running()?;
            let request = request::Kind::ReopenLog(app.id.clone());
            app.pod.stage1.ask(request).await
        };
        reopen
            .await
            .with_context(|| format!("reopen the log of {app}"))
    }
}

/// Sends the supervisor the start message in the app's bundle, and returns its answer.
async fn request_start(app: &App, attach: Option<TerminalSize>) -> Result<(AppStatus, Call)> {
    app.pod.expect_ready()?;

    // This read needs no blocking thread. The file was just written, so it is in the page cache.
    let path = app.bundle().join(START_MESSAGE);
    let message = fs::read(&path).with_context(|| format!("read {}", path.display()))?;
    let message = protocol::App::decode(message.as_slice())
        .with_context(|| format!("read {}", path.display()))?;

    let request = request::Kind::Start(protocol::App { attach, ..message });
    match app.pod.stage1.begin(request, SLOW_REQUEST_TIMEOUT).await? {
        (reply::Kind::Status(status), call) => Ok((status, call)),
        _ => unexpected(),
    }
}

/// Sends the app's stop signal, unless another caller already has, and waits for the app's exit.
async fn stop_gracefully(app: &App) {
    let was_already_asked = app.was_asked_to_stop.swap(true, Ordering::Relaxed);
    if !was_already_asked && let Err(error) = signal(app, app.record.stop_signal).await {
        tracing::warn!("stop {app}: {error:#}");
    }
    wait_for_exit(app).await;
}

async fn signal(app: &App, signal: i32) -> Result<()> {
    let request = request::Kind::Signal(Signal {
        app: app.id.clone(),
        signal,
    });
    app.pod.stage1.ask(request).await
}

async fn wait_for_exit(app: &App) {
    // The wait cannot fail, because `app` holds the sender.
    let _ = app.status.subscribe().wait_for(AppStatus::has_exited).await;
}

/// Saves new limits in the app's record, and also in its spec, because a start reads them there.
fn save_resized(bundle: &Path, record: &Record, mut resources: LinuxResources) -> Result<()> {
    let path = bundle.join(bundle::CONFIG);
    let mut spec: Spec = text::read_json(&path)?;
    if let Some(linux) = spec.linux_mut() {
        let devices = linux
            .resources()
            .as_ref()
            .and_then(|old| old.devices().clone());
        resources.set_devices(devices);
        linux.set_resources(Some(resources));
    }

    disk::save(&path, &spec)?;
    disk::save(&bundle.join(RECORD), record)
}
