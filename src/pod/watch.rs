//! Learning what becomes of apps: from the supervisor while it lives, and from its status files when we were not there.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Context;
use protocol::{AppStatus, bundle, reply, status_file};

use super::client::Call;
use super::{App, Change, Pod, Pods};
use crate::support::{blocking, text};

impl Pods {
    /// Runs for as long as the supervisor does, and clears up after it.
    pub(super) async fn watch(self: Arc<Self>, pod: Arc<Pod>, mut call: Call) {
        loop {
            match call.replies.next().await {
                Ok(Some(reply)) => self.hear(&pod, reply),
                Ok(None) => break,
                Err(error) => break tracing::error!("watch {pod}: {error:#}"),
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
        // A pod that is being stopped is cleared by whoever stops it.
        if !pod.stopping.load(Ordering::Relaxed) {
            self.bury(&pod)
                .await
                .unwrap_or_else(|error| tracing::warn!("clear up after {pod}: {error:#}"));
        }
    }

    pub(super) fn hear(&self, pod: &Pod, reply: reply::Kind) {
        let statuses = match reply {
            reply::Kind::Status(status) => vec![status],
            reply::Kind::Hello(hello) => {
                pod.supervisor_pid.store(hello.pid, Ordering::Relaxed);
                // Apps may have exited between our reading their files and the supervisor's taking our call.
                pod.apps()
                    .iter()
                    .filter(|app| !app.has_exited())
                    .for_each(|app| self.read_status_file(app));
                hello.apps
            }
            _ => return,
        };
        for status in statuses {
            let Some(app) = pod.apps().into_iter().find(|app| app.id == status.id) else {
                continue;
            };
            if status.has_exited() {
                // The supervisor may not wait for the disk, and the report need not.
                let path = app.bundle().join(bundle::STATUS);
                tokio::task::spawn_blocking(move || File::open(path)?.sync_data());
            }
            self.advance(&app, status);
        }
    }

    /// Reports arrive by several ways and in any order, so a status only ever moves forward.
    pub(super) fn advance(&self, app: &Arc<App>, reported: AppStatus) {
        let stage = |status: &AppStatus| (status.has_exited(), status.started_at != 0);
        let mut changes = [None; 2];
        app.status.send_if_modified(|known| {
            let is_news = !known.has_exited() && stage(&reported) > stage(known);
            if is_news {
                changes = [
                    (known.started_at == 0 && reported.started_at != 0).then_some(Change::Started),
                    reported.has_exited().then_some(Change::Stopped),
                ];
                *known = reported;
            }
            is_news
        });
        changes
            .into_iter()
            .flatten()
            .for_each(|change| self.announce(change, &app.pod, Some(app)));
    }

    pub(super) fn read_status_file(&self, app: &Arc<App>) {
        match status_file::read(&app.bundle()) {
            Ok(status) => status
                .into_iter()
                .for_each(|status| self.advance(app, status)),
            Err(cause) => tracing::warn!("read the status of {app}: {cause}"),
        }
    }

    /// Gives each app of a pod without processes its last status.
    pub(super) async fn settle_apps(&self, pod: &Pod) {
        for app in pod.apps().iter().filter(|app| !app.has_exited()) {
            self.read_status_file(app);
            // After a power cut, an app may have run although its file says nothing.
            if app.is_running() || (!app.has_exited() && pod.boot_id != self.boot_id) {
                self.conclude(app, app.status().lost(pod.last_words()))
                    .await;
            }
        }
    }

    /// Records an end that no supervisor will.
    pub(super) async fn conclude(&self, app: &Arc<App>, status: AppStatus) {
        let (bundle, line) = (app.bundle(), status.clone());
        let written = blocking(move || Ok(status_file::append(&bundle, &line)?)).await;
        written
            .with_context(|| format!("record the end of {app}"))
            .unwrap_or_else(|error| tracing::warn!("{error:#}"));
        self.advance(app, status);
    }
}
