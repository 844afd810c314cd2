//! Logs what happens to pods and apps. Once kubelet has removed an app, these lines are the only
//! trace of it.

use std::time::Duration;

use protocol::Limit;
use tracing::Span;
use tracing::field::display;

use super::{App, Change, Pod, StopRequest};
use crate::request::{AppName, PodName};
use crate::support::text::printable;

/// Logs a line that begins with the names and the short ID of a pod, or of one of its apps.
macro_rules! log {
    ($pod:expr, $app:expr, $($rest:tt)+) => {{
        let pod: &Pod = $pod;
        let app: Option<&App> = $app;
        let id = app.map_or(&pod.id, |app| &app.id);
        tracing::info!(
            // The line has these names itself, so it does without the call's span.
            parent: None,
            pod = %printable(&pod.config.name.to_string()),
            app = app.map(|app| printable(&app.config.name.name)),
            id = %&id[..12],
            $($rest)+
        )
    }};
}

/// Puts a pod's name on each line that the current call logs.
pub(super) fn tag_call_with_pod(name: &PodName) {
    Span::current().record("pod", display(printable(&name.to_string())));
}

/// Puts an app's name on each line that the current call logs.
pub(super) fn tag_call_with_app(name: &AppName) {
    Span::current().record("app", display(printable(&name.name)));
}

/// Logs a change to a pod, or to one of its apps.
pub(super) fn change(change: Change, pod: &Pod, app: Option<&App>) {
    match app {
        Some(app) if change == Change::Stopped => app_exit(pod, app),
        _ => log!(pod, app, "{change:?}"),
    }
}

/// Logs that an app has stopped, with its exit code and the reason.
fn app_exit(pod: &Pod, app: &App) {
    let status = app.status();
    let memory_limit_of = match status.exceeded() {
        Limit::App => Some("app"),
        Limit::Pod => Some("pod"),
        Limit::Node => Some("node"),
        Limit::Unspecified => None,
    };
    let failure = printable(status.failure());
    let message = if failure.is_empty() {
        None
    } else {
        Some(failure)
    };

    log!(
        pod,
        Some(app),
        exit_code = status.exit_code,
        reason = %status.reason(),
        memory_limit_of,
        error = message,
        "Stopped"
    );
}

/// Logs that an app is about to be killed, because it did not stop in time.
pub(super) fn grace_is_over(app: &App, grace: Duration) {
    log!(
        &app.pod,
        Some(app),
        grace_seconds = grace.as_secs(),
        "Killing, as the grace period is over"
    );
}

impl App {
    /// Logs and remembers who wants the app to end, if it is running.
    pub fn note_stop_request(&self, caller: &str, grace: Duration) {
        if let Some(signal) = self.remember_stop_request(caller, grace) {
            log!(
                &self.pod,
                Some(self),
                by = %caller,
                grace_seconds = grace.as_secs(),
                signal,
                "Stop requested"
            );
        }
    }

    /// Logs and remembers who sends the app a signal.
    pub fn note_signal(&self, caller: &str, signal: i32) {
        self.remember(caller, signal, Duration::ZERO);
        log!(&self.pod, Some(self), by = %caller, signal, "Signal requested");
    }

    /// Returns the first signal that the app will get, or `None` if it is not running.
    fn remember_stop_request(&self, caller: &str, grace: Duration) -> Option<i32> {
        if !self.is_running() {
            return None;
        }
        let signal = if grace.is_zero() {
            nix::libc::SIGKILL
        } else {
            self.stop_signal
        };
        self.remember(caller, signal, grace);
        Some(signal)
    }

    /// A request with a grace period explains any SIGKILL after it, so it is kept.
    fn remember(&self, caller: &str, signal: i32, grace: Duration) {
        let mut known = self.stop_request.lock();
        if known.as_ref().is_none_or(|known| known.grace.is_zero()) {
            let (by, at) = (caller.into(), protocol::now());
            *known = Some(StopRequest {
                by,
                at,
                signal,
                grace,
            });
        }
    }
}

impl Pod {
    /// Logs who wants the pod to end, unless its stop has begun. Each running app remembers it.
    pub fn note_stop_request(&self, caller: &str, grace: Duration) {
        if !self.stop_has_begun() {
            log!(self, None, by = %caller, grace_seconds = grace.as_secs(), "Stop requested");
            for app in self.apps() {
                app.remember_stop_request(caller, grace);
            }
        }
    }
}
