//! Starting, stopping and resizing an app, and reopening its log.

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
use super::client::{Call, EVENTUALLY, PROMPTLY, unexpected};
use super::{App, Pods, Session, TerminalSize, journal};
use crate::request::Resources;
use crate::support::{blocking, disk, text};

impl Pods {
    /// An app that fails to start has exited, with the error as its message.
    pub async fn start_app(&self, app: &Arc<App>) -> Result<()> {
        self.start(app, None).await.map(drop)
    }

    /// No output is missed, and the app waits for the session to take it.
    pub async fn start_attached(&self, app: &Arc<App>, size: TerminalSize) -> Result<Session> {
        if app.is_running() {
            bail_with_code!(FailedPrecondition, "start {app}: it is running");
        }
        self.start(app, Some(size))
            .await?
            .map(Session::from)
            .with_context(|| format!("attach to {app}"))
    }

    async fn start(&self, app: &Arc<App>, attach: Option<TerminalSize>) -> Result<Option<Call>> {
        let _changing = app.changing.lock().await;
        if app.has_exited() {
            bail_with_code!(FailedPrecondition, "start {app}: it has exited");
        }
        let mut call = None;
        match request_start(app, attach).await {
            Ok((status, open)) => {
                self.advance(app, status);
                call = Some(open);
            }
            // The supervisor may yet start it.
            Err(error) if code_of(&error) == Code::DeadlineExceeded => {
                return Err(error.context(format!("start {app}")));
            }
            Err(error) => {
                self.read_status_file(app);
                if app.status().started_at == 0 && !app.has_exited() {
                    self.conclude(
                        app,
                        AppStatus::start_failed(app.id.clone(), Failure::from_error(&error)),
                    )
                    .await;
                }
            }
        }
        match app.status() {
            status if status.start_error.is_empty() => Ok(call),
            status => Err(Failure {
                code: status.start_error_code,
                message: status.start_error,
            })
            .with_context(|| format!("start {app}")),
        }
    }

    /// Returns once the app has exited. Its stop signal is sent once, however many callers there are.
    pub async fn stop_app(&self, app: &App, grace: Duration) -> Result<()> {
        drop(app.changing.lock().await);
        if !app.is_running() {
            return Ok(());
        }
        let gracefully = async {
            if !app.was_asked_to_stop.swap(true, Ordering::Relaxed) {
                signal(app, app.record.stop_signal)
                    .await
                    .unwrap_or_else(|error| tracing::warn!("stop {app}: {error:#}"));
            }
            exit_of(app).await;
        };
        if !grace.is_zero() {
            if timeout(grace, gracefully).await.is_ok() {
                return Ok(());
            }
            journal::grace_is_over(app, grace);
        }
        self.kill(app).await.with_context(|| format!("stop {app}"))
    }

    pub(super) async fn kill(&self, app: &App) -> Result<()> {
        if app.has_exited() {
            return Ok(());
        }
        // Even one that has not started as far as we know: an earlier daemon may have asked for that.
        let signalled = signal(app, SIGKILL).await;
        if signalled
            .as_ref()
            .is_err_and(|error| code_of(error) != Code::FailedPrecondition)
        {
            let cgroup = app.cgroup();
            blocking(move || cgroup.kill()).await?;
            return signalled;
        }
        if app.is_running() && timeout(PROMPTLY, exit_of(app)).await.is_err() {
            bail_with_code!(
                DeadlineExceeded,
                "it is still there {} seconds after SIGKILL",
                PROMPTLY.as_secs()
            );
        }
        Ok(())
    }

    /// Changes what `patch` mentions, or on an error nothing. For an app that is not running, only the record changes.
    pub async fn resize_app(&self, app: &App, patch: &Resources) -> Result<()> {
        let _changing = app.changing.lock().await;
        let (old, bundle) = (app.resources(), app.bundle());
        let new = old.patched(patch);
        let save = |resources: &Resources| {
            let (bundle, record) = (
                bundle.clone(),
                Record {
                    resized: Some(resources.clone()),
                    ..app.record.clone()
                },
            );
            let limits = self.specs.limits(resources);
            blocking(move || save_resized(&bundle, &record, limits?))
        };
        let resize = async {
            let update = Update {
                app: app.id.clone(),
                resources: serde_json::to_string(&self.specs.limits(&new)?)?,
            };
            save(&new).await?;
            if app.is_running()
                && let Err(error) = app.pod.stage1.ask(request::Kind::Update(update)).await
            {
                save(&old)
                    .await
                    .unwrap_or_else(|error| tracing::warn!("{error:#}"));
                return Err(error);
            }
            Ok(())
        };
        resize
            .await
            .with_context(|| format!("change the limits of {app}"))?;
        *app.resources.lock() = new;
        Ok(())
    }

    pub async fn reopen_log(&self, app: &App) -> Result<()> {
        let reopen = async {
            app.expect_running()?;
            app.pod
                .stage1
                .ask(request::Kind::ReopenLog(app.id.clone()))
                .await
        };
        reopen
            .await
            .with_context(|| format!("reopen the log of {app}"))
    }
}

async fn request_start(app: &App, attach: Option<TerminalSize>) -> Result<(AppStatus, Call)> {
    app.pod.expect_ready()?;
    // It was written moments ago, and is in the page cache.
    let path = app.bundle().join(START_MESSAGE);
    let message = fs::read(&path).with_context(|| format!("read {}", path.display()))?;
    let message = protocol::App::decode(message.as_slice())
        .with_context(|| format!("read {}", path.display()))?;
    match app
        .pod
        .stage1
        .begin(
            request::Kind::Start(protocol::App { attach, ..message }),
            EVENTUALLY,
        )
        .await?
    {
        (reply::Kind::Status(status), call) => Ok((status, call)),
        _ => unexpected(),
    }
}

async fn signal(app: &App, signal: i32) -> Result<()> {
    app.pod
        .stage1
        .ask(request::Kind::Signal(Signal {
            app: app.id.clone(),
            signal,
        }))
        .await
}

async fn exit_of(app: &App) {
    // The sender is in `app`, so it cannot go away.
    let _ = app.status.subscribe().wait_for(AppStatus::has_exited).await;
}

/// In the spec too, which is what a start goes by.
fn save_resized(bundle: &Path, record: &Record, mut resources: LinuxResources) -> Result<()> {
    let path = bundle.join(bundle::CONFIG);
    let mut spec: Spec = text::read_json(&path)?;
    if let Some(linux) = spec.linux_mut() {
        resources.set_devices(
            linux
                .resources()
                .as_ref()
                .and_then(|old| old.devices().clone()),
        );
        linux.set_resources(Some(resources));
    }
    disk::save(&path, &spec)?;
    disk::save(&bundle.join(RECORD), record)
}
