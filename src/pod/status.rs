//! Keeps an app's status up to date.
//!
//! A status comes from the supervisor while the daemon is connected to it, and otherwise from the
//! status file that the supervisor writes.

use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use protocol::{AppStatus, status_file};

use super::{App, Change};
use crate::support::backoff::Backoff;
use crate::support::blocking;

/// Says what follows if an app's status file has no exit in it.
#[derive(Clone, Copy)]
enum IfNoExit {
    /// Nothing, since the supervisor may still report one.
    Wait,
    /// The app is lost if it had started.
    LostIfStarted,
    /// The app is lost in any case. After a power cut, it may have run although its file says
    /// nothing.
    Lost,
}

impl App {
    /// Takes a reported status if it is newer than the known one, and publishes what changed.
    /// Reports arrive by several ways and in any order, so a status only ever moves forward.
    pub(super) fn advance_status(self: &Arc<Self>, reported: AppStatus) {
        let mut just_started = false;
        let mut just_exited = false;
        self.status.send_if_modified(|known| {
            if known.has_exited() {
                return false;
            }
            just_started = known.started_at == 0 && reported.started_at != 0;
            just_exited = reported.has_exited();

            let is_newer = just_started || just_exited;
            if is_newer {
                *known = reported;
            }
            is_newer
        });

        if just_started {
            self.publish_event(Change::Started);
        }
        if just_exited {
            self.publish_event(Change::Stopped);
        }
    }

    /// Brings the status up to date with the status file.
    pub(super) async fn read_status_file(self: &Arc<Self>) -> Result<()> {
        let bundle = self.bundle();
        let recorded = blocking(move || Ok(status_file::read(&bundle)?))
            .await
            .with_context(|| format!("read the status of {self}"))?;
        if let Some(status) = recorded {
            self.advance_status(status);
        }
        Ok(())
    }

    /// Records an exit that no supervisor will record, in the status file and then in memory.
    pub(super) async fn record_exit(self: &Arc<Self>, status: AppStatus) {
        let bundle = self.bundle();
        let line = status.clone();
        let written = blocking(move || Ok(status_file::append(&bundle, &line)?)).await;
        if let Err(error) = written {
            tracing::warn!("record the end of {self}: {error:#}");
        }

        self.advance_status(status);
    }

    /// Brings the status up to date with the status file, now or as soon as that can be read.
    pub(super) async fn refresh_status(self: &Arc<Self>) {
        self.update_now_or_later(IfNoExit::Wait).await;
    }

    /// Gives the app its final status, once its pod has no processes left.
    pub(super) async fn finalize_status(self: &Arc<Self>, is_from_earlier_boot: bool) {
        let if_no_exit = if is_from_earlier_boot {
            IfNoExit::Lost
        } else {
            IfNoExit::LostIfStarted
        };
        self.update_now_or_later(if_no_exit).await;
    }

    /// Updates the status. A file that cannot be read may hold the app's real exit code, so nothing
    /// is assumed then, and a task keeps trying.
    async fn update_now_or_later(self: &Arc<Self>, if_no_exit: IfNoExit) {
        if let Err(error) = self.update_from_file(if_no_exit).await {
            tracing::error!("{error:#}; trying again");
            tokio::spawn(retry_update(Arc::downgrade(self), if_no_exit));
        }
    }

    async fn update_from_file(self: &Arc<Self>, if_no_exit: IfNoExit) -> Result<()> {
        let _updating = self.updating_status.lock().await;
        if self.has_exited() {
            return Ok(());
        }
        self.read_status_file().await?;

        let is_lost = match if_no_exit {
            IfNoExit::Wait => false,
            IfNoExit::LostIfStarted => self.is_running(),
            IfNoExit::Lost => !self.has_exited(),
        };
        if is_lost {
            let pod = self.pod.clone();
            let reason = blocking(move || Ok(pod.exit_reason())).await?;
            self.record_exit(self.status().lost(reason)).await;
        }
        Ok(())
    }

    /// Waits until the app has exited.
    pub(super) async fn wait_for_exit(&self) {
        // The wait cannot fail, because the app holds the sender.
        let _ = self
            .status
            .subscribe()
            .wait_for(AppStatus::has_exited)
            .await;
    }
}

/// Tries to update an app's status until that succeeds, or the app has been removed.
async fn retry_update(app: Weak<App>, if_no_exit: IfNoExit) {
    let mut backoff = Backoff::for_reads();
    loop {
        backoff.wait().await;
        let Some(app) = app.upgrade() else {
            return;
        };
        match app.update_from_file(if_no_exit).await {
            Ok(()) => return,
            Err(error) => tracing::error!("{error:#}; trying again"),
        }
    }
}
