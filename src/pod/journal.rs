//! The daemon's log of what becomes of pods and apps. Once kubelet has removed an app, this is all that is left of it.

use std::time::Duration;

use protocol::Limit;

use super::{App, Change, Pod};
use crate::support::text::printable;

/// Logs a line that begins with the names and the short ID of a pod, or of one of its apps.
macro_rules! log {
    ($pod:expr, $app:expr, $($rest:tt)+) => {{
        let (pod, app): (&Pod, Option<&App>) = ($pod, $app);
        let id = app.map_or(&pod.id, |app| &app.id);
        tracing::info!(
            pod = %printable(&pod.config.name.to_string()),
            app = app.map(|app| printable(&app.record.config.name.name)),
            id = %&id[..12],
            $($rest)+
        )
    }};
}

pub(super) fn change(change: Change, pod: &Pod, app: Option<&App>) {
    let Some(status) = app.filter(|_| change == Change::Stopped).map(App::status) else {
        return log!(pod, app, "{change:?}");
    };
    let memory_limit_of = match status.exceeded() {
        Limit::App => Some("app"),
        Limit::Pod => Some("pod"),
        Limit::Node => Some("node"),
        Limit::Unspecified => None,
    };
    let message = Some(printable(status.failure())).filter(|message| !message.is_empty());
    log!(pod, app, exit_code = status.exit_code, reason = %status.reason(), memory_limit_of, error = message, "Stopped");
}

pub(super) fn grace_is_over(app: &App, grace: Duration) {
    log!(
        &app.pod,
        Some(app),
        grace_seconds = grace.as_secs(),
        "Killing, as the grace period is over"
    );
}

impl App {
    /// Logs who wants the app to end, if it is running.
    pub fn log_stop_request(&self, caller: &str, grace: Duration) {
        if self.is_running() {
            let signal = if grace.is_zero() {
                nix::libc::SIGKILL
            } else {
                self.record.stop_signal
            };
            log!(&self.pod, Some(self), by = %caller, grace_seconds = grace.as_secs(), signal, "Stop requested");
        }
    }
}

impl Pod {
    /// Logs who wants the pod to end, unless that has been asked for before.
    pub fn log_stop_request(&self, caller: &str, grace: Duration) {
        if !self.was_stopped() {
            log!(self, None, by = %caller, grace_seconds = grace.as_secs(), "Stop requested");
        }
    }
}
