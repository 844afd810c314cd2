//! Starts and stops an app, and reopens its log.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::libc::SIGKILL;
use prost::Message;
use protocol::error::{Code, Failure, code_of};
use protocol::{AppStatus, Signal, bail_with_code, capability, reply, request};
use tokio::time::timeout;
use tracing::Instrument;

use super::START_MESSAGE;
use crate::pod::client::{Call, REQUEST_TIMEOUT, SLOW_REQUEST_TIMEOUT, unexpected};
use crate::pod::state::Supervisor;
use crate::pod::{App, Session, TerminalSize, freezer, journal};
use crate::support::backoff::Backoff;
use crate::support::{blocking, disk, step};

impl App {
    /// Starts the app. One that fails to start counts as exited, with the error as its message.
    pub(in crate::pod) async fn start(self: &Arc<Self>) -> Result<()> {
        self.start_once(None)
            .await
            .with_context(|| format!("start {self}"))?;
        Ok(())
    }

    /// Ends an app that a plugin has kept from starting, with `refusal` as its message.
    pub(in crate::pod) async fn refuse_start(
        self: &Arc<Self>,
        refusal: anyhow::Error,
    ) -> Result<()> {
        let _lock = self.change_lock.lock().await;
        if !self.is_running() && !self.has_exited() {
            let status = AppStatus::start_failed(self.id.clone(), Failure::from_error(&refusal));
            self.record_exit(status).await;
        }
        Err(refusal).with_context(|| format!("start {self}"))
    }

    /// Starts the app with a session already attached. No output is missed, because the app waits
    /// for the session to read it.
    pub async fn start_attached(self: &Arc<Self>, size: TerminalSize) -> Result<Session> {
        if self.is_running() {
            bail_with_code!(FailedPrecondition, "start {self}: it is running");
        }
        let action = || format!("start {self}");
        self.make_room_for_start().await.with_context(action)?;
        let call = self.start_once(Some(size)).await.with_context(action)?;
        call.map(Session::from)
            .with_context(|| format!("attach to {self}"))
    }

    /// Starts the app, and returns the open call to its supervisor. There is no call if the request
    /// failed but the status file shows that the app has started.
    async fn start_once(self: &Arc<Self>, attach: Option<TerminalSize>) -> Result<Option<Call>> {
        let _lock = self.change_lock.lock().await;
        if self.has_exited() {
            bail_with_code!(FailedPrecondition, "it has exited");
        }

        let call = match self.request_start(attach).await {
            Ok((status, call)) => {
                self.advance_status(status);
                Some(call)
            }
            Err(error) => {
                self.record_failed_start(error).await?;
                None
            }
        };

        let status = self.status();
        if status.start_error.is_empty() {
            return Ok(call);
        }
        let failure = Failure {
            code: status.start_error_code,
            message: status.start_error,
        };
        Err(failure.into())
    }

    /// Sends the supervisor the app's start message, and returns its answer.
    async fn request_start(&self, attach: Option<TerminalSize>) -> Result<(AppStatus, Call)> {
        self.pod.expect_ready()?;

        let message = self.take_start_message().await?;
        // Encoding the message again drops the fields that only a later release knows.
        capability::check_known(&message.needs)?;
        self.pod.expect_capabilities(&message.needs)?;

        let request = request::Kind::Start(protocol::App { attach, ..message });
        let call = self.pod.socket.begin(request, SLOW_REQUEST_TIMEOUT);
        match call.instrument(step("start the process")).await? {
            (reply::Kind::Status(status), call) => Ok((status, call)),
            _ => unexpected(),
        }
    }

    /// Returns the start message from memory if it is still there, and otherwise from the bundle.
    async fn take_start_message(&self) -> Result<protocol::App> {
        if let Some(message) = self.start_message.lock().take() {
            return Ok(*message);
        }
        let path = self.bundle().join(START_MESSAGE);
        blocking(move || read_start_message(&path)).await
    }

    /// Records `error` as the app's end, unless the app has started after all. Fails, and records
    /// nothing, if the app may have started unseen or if another attempt may succeed.
    async fn record_failed_start(self: &Arc<Self>, error: anyhow::Error) -> Result<()> {
        if matches!(code_of(&error), Code::DeadlineExceeded | Code::Unavailable) {
            return Err(error);
        }

        if let Err(read_error) = self.read_status_file().await {
            tracing::warn!("{read_error:#}");
            return Err(error);
        }
        if !self.is_running() && !self.has_exited() {
            let status = AppStatus::start_failed(self.id.clone(), Failure::from_error(&error));
            self.record_exit(status).await;
        }
        Ok(())
    }

    /// Sends the app its stop signal, kills it after `grace`, and returns once it has exited. The
    /// stop signal is sent only once, however many callers there are.
    pub async fn stop(&self, grace: Duration) -> Result<()> {
        if self.has_exited() {
            return Ok(());
        }
        // Wait for any change that is under way, such as a start.
        drop(self.change_lock.lock().await);
        if !self.is_running() {
            return Ok(());
        }

        if !grace.is_zero() {
            if timeout(grace, self.stop_gracefully()).await.is_ok() {
                return Ok(());
            }
            journal::grace_is_over(self, grace);
        }
        self.kill().await.with_context(|| format!("stop {self}"))
    }

    /// Sends the stop signal, unless another caller already has, and waits for the app's exit.
    async fn stop_gracefully(&self) {
        let was_already_asked = self.was_asked_to_stop.swap(true, Ordering::Relaxed);
        if !was_already_asked {
            self.send_stop_signal().await;
        }
        self.wait_for_exit().await;
    }

    /// Sends the stop signal, and keeps trying while the supervisor cannot be reached.
    async fn send_stop_signal(&self) {
        let mut backoff = Backoff::for_connections();
        while let Err(error) = self.signal(self.stop_signal).await {
            tracing::warn!("stop {self}: {error:#}");
            if code_of(&error) != Code::Unavailable {
                return;
            }
            backoff.wait().await;
        }
    }

    /// Kills the app and waits for its exit. If the supervisor fails to send the signal, this kills
    /// the app's cgroup directly and returns the supervisor's error.
    pub(super) async fn kill(&self) -> Result<()> {
        // An app of a pod that has no processes is dead, even if its status cannot be read.
        if self.has_exited() || self.pod.state().supervisor == Supervisor::CleanedUp {
            return Ok(());
        }

        // Signal even an app that does not seem to have started, because an earlier daemon may
        // have asked for its start.
        if let Err(error) = self.signal(SIGKILL).await
            && code_of(&error) != Code::FailedPrecondition
        {
            let cgroup = self.cgroup();
            blocking(move || cgroup.kill()).await?;
            return Err(error);
        }

        if !self.is_running()
            || timeout(freezer::THAW_AFTER, self.wait_for_exit())
                .await
                .is_ok()
        {
            return Ok(());
        }
        let cgroup = self.cgroup();
        blocking(move || freezer::thaw(&cgroup)).await?;

        if timeout(REQUEST_TIMEOUT, self.wait_for_exit())
            .await
            .is_err()
        {
            bail_with_code!(
                DeadlineExceeded,
                "it is still there {} seconds after SIGKILL",
                REQUEST_TIMEOUT.as_secs()
            );
        }
        Ok(())
    }

    /// Sends a signal to the app's first process.
    pub async fn signal(&self, signal: i32) -> Result<()> {
        let request = request::Kind::Signal(Signal {
            app: self.id.clone(),
            signal,
        });
        self.pod.socket.ask(request).await
    }

    /// Has the supervisor open a running app's log again, as is needed after a rotation.
    pub async fn reopen_log(&self) -> Result<()> {
        let reopen = async {
            self.expect_running()?;
            let request = request::Kind::ReopenLog(self.id.clone());
            self.pod.socket.ask(request).await
        };
        reopen
            .await
            .with_context(|| format!("reopen the log of {self}"))
    }
}

fn read_start_message(path: &Path) -> Result<protocol::App> {
    let action = || format!("read {}", path.display());
    match fs::read(path).with_context(action) {
        Ok(bytes) => protocol::App::decode(bytes.as_slice()).with_context(action),
        Err(error) if disk::may_pass(&error) => bail_with_code!(Unavailable, "{error:#}"),
        Err(error) => Err(error),
    }
}
