//! Keeps the apps' statuses up to date.
//!
//! They come from the supervisor while the daemon is connected to it, and otherwise from the status
//! files that it writes.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Context;
use protocol::{AppStatus, bundle, reply, status_file};

use super::client::Call;
use super::{App, Change, Pod, Pods};
use crate::support::{blocking, text};

impl Pods {
    /// Takes in the supervisor's reports for as long as it lives, and then cleans up after it.
    pub(super) async fn watch(self: Arc<Self>, pod: Arc<Pod>, mut call: Call) {
        loop {
            match call.replies.next().await {
                Ok(Some(reply)) => self.handle_reply(&pod, reply),
                Ok(None) => break,
                Err(error) => {
                    tracing::error!("watch {pod}: {error:#}");
                    break;
                }
            }
        }

        if pod.is_ready() {
            let why = pod
                .last_words()
                .unwrap_or_else(|| format!("see {}", self.launcher.log_hint(&pod.id)));
            tracing::warn!(
                "the supervisor of {pod} has ended: {}",
                text::printable(&why)
            );
        }
        pod.supervisor_gone.send_replace(true);

        // A pod that is being stopped is cleaned up by whoever stops it.
        if pod.stopping.load(Ordering::Relaxed) {
            return;
        }
        if let Err(error) = self.clean_up_processes(&pod).await {
            tracing::warn!("clear up after {pod}: {error:#}");
        }
    }

    /// Applies a hello or a status from the pod's supervisor. Other replies are ignored.
    pub(super) fn handle_reply(&self, pod: &Pod, reply: reply::Kind) {
        match reply {
            reply::Kind::Status(status) => self.handle_status(pod, status),
            reply::Kind::Hello(hello) => {
                pod.supervisor_pid.store(hello.pid, Ordering::Relaxed);

                // An app may have exited after we read its file, but before the supervisor
                // accepted our call.
                for app in &pod.apps() {
                    if !app.has_exited() {
                        self.read_status_file(app);
                    }
                }
                for status in hello.apps {
                    self.handle_status(pod, status);
                }
            }
            _ => {}
        }
    }

    fn handle_status(&self, pod: &Pod, status: AppStatus) {
        let Some(app) = pod.apps().into_iter().find(|app| app.id == status.id) else {
            return;
        };
        if status.has_exited() {
            // The daemon syncs the status file, because the supervisor must not wait for the disk.
            // Reporting the exit need not wait for that either.
            let path = app.bundle().join(bundle::STATUS);
            tokio::task::spawn_blocking(move || File::open(path)?.sync_data());
        }
        self.advance_status(&app, status);
    }

    /// Takes a reported status if it is newer than the known one, and publishes what changed.
    /// Reports arrive by several ways and in any order, so a status only ever moves forward.
    pub(super) fn advance_status(&self, app: &Arc<App>, reported: AppStatus) {
        let mut just_started = false;
        let mut just_exited = false;
        app.status.send_if_modified(|known| {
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
            self.publish_event(Change::Started, &app.pod, Some(app));
        }
        if just_exited {
            self.publish_event(Change::Stopped, &app.pod, Some(app));
        }
    }

    /// Brings the app's status up to date with its status file. An error is only logged.
    pub(super) fn read_status_file(&self, app: &Arc<App>) {
        match status_file::read(&app.bundle()) {
            Ok(Some(status)) => self.advance_status(app, status),
            Ok(None) => {}
            Err(cause) => tracing::warn!("read the status of {app}: {cause}"),
        }
    }

    /// Gives each app its final status, once the pod has no processes left.
    pub(super) async fn finalize_statuses(&self, pod: &Pod) {
        for app in &pod.apps() {
            if app.has_exited() {
                continue;
            }
            self.read_status_file(app);

            // After a power cut, an app may have run although its file says nothing.
            let is_from_earlier_boot = pod.boot_id != self.boot_id;
            if app.is_running() || (!app.has_exited() && is_from_earlier_boot) {
                let status = app.status().lost(pod.last_words());
                self.record_exit(app, status).await;
            }
        }
    }

    /// Records an exit that no supervisor will record, in the status file and then in memory.
    pub(super) async fn record_exit(&self, app: &Arc<App>, status: AppStatus) {
        let bundle = app.bundle();
        let line = status.clone();
        let written = blocking(move || Ok(status_file::append(&bundle, &line)?))
            .await
            .with_context(|| format!("record the end of {app}"));
        if let Err(error) = written {
            tracing::warn!("{error:#}");
        }

        self.advance_status(app, status);
    }
}
