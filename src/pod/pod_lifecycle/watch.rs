//! Follows a pod's supervisor, which reports each start and exit of an app.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use protocol::{AppStatus, Empty, Hello, bundle, reply, request};

use super::PodLifecycle;
use crate::pod::client::Call;
use crate::pod::state::{Lifecycle, Supervisor, Transition};
use crate::pod::{App, Pod};
use crate::support::backoff::Backoff;
use crate::support::{blocking, text};

const WATCH: request::Kind = request::Kind::Watch(Empty {});

/// The longest pause between two connections to a supervisor.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// The first pause is short because a lost connection nearly always means a dead supervisor.
const RECONNECT_BACKOFF: Backoff = Backoff::new(Duration::from_millis(1), LONGEST_PAUSE);

impl PodLifecycle {
    /// Takes in the supervisor's reports for as long as it lives, and then cleans up after it.
    pub(super) async fn watch(self: Arc<Self>, pod: Arc<Pod>, mut call: Call) {
        let mut backoff = RECONNECT_BACKOFF;
        loop {
            let connected_at = Instant::now();
            if let Err(error) = take_reports(&pod, call).await {
                tracing::error!("watch {pod}: {error:#}; connecting again");
            }
            // A pod that is being stopped is cleaned up by whoever stops it.
            if pod.stop_has_begun() {
                return;
            }

            if connected_at.elapsed() > LONGEST_PAUSE {
                backoff = RECONNECT_BACKOFF;
            }
            backoff.wait().await;
            match connect(&pod, WATCH).await {
                Some(next_call) => call = next_call,
                None => return self.handle_supervisor_end(&pod).await,
            }
        }
    }

    /// Watches the supervisor of a pod that an earlier daemon started, or cleans up after it if it
    /// is dead. Returns once the pod's state is up to date.
    pub(in crate::pod) async fn resume_watching(self: &Arc<Self>, pod: &Arc<Pod>) {
        let Some(mut call) = connect(pod, WATCH).await else {
            pod.apply(Transition::SupervisorEnded);
            return self.clean_up_after_supervisor(pod).await;
        };
        if let Ok(Some(reply::Kind::Hello(hello))) = call.replies.next().await {
            handle_hello(pod, hello).await;
        }
        tokio::spawn(self.clone().watch(pod.clone(), call));
    }

    /// Brings an app's status up to date, if it was listed later than its pod.
    pub(in crate::pod) async fn catch_up_with(&self, app: &Arc<App>) {
        let state = app.pod.state();
        if state.is_supervisor_gone() || state.lifecycle == Lifecycle::Stopped {
            app.finalize_status(app.pod.boot_id != self.boot_id).await;
        } else {
            app.refresh_status().await;
        }
    }

    /// Logs why a supervisor has ended, and cleans up after it.
    async fn handle_supervisor_end(&self, pod: &Arc<Pod>) {
        let was_ready = pod.is_ready();
        pod.apply(Transition::SupervisorEnded);
        if was_ready {
            let dead_pod = pod.clone();
            let why = match blocking(move || Ok(dead_pod.exit_reason())).await {
                Ok(Some(reason)) => reason,
                _ => format!("see {}", self.deps.launcher.log_hint(&pod.cgroup_path)),
            };
            tracing::warn!(
                "the supervisor of {pod} has ended: {}",
                text::printable(&why)
            );
        }

        self.clean_up_after_supervisor(pod).await;
    }

    /// Kills what a dead supervisor has left. This keeps trying until the apps have their final
    /// statuses, or until a stop of the pod takes over.
    async fn clean_up_after_supervisor(&self, pod: &Arc<Pod>) {
        let mut backoff = Backoff::for_reads();
        while !pod.stop_has_begun() {
            if let Err(error) = self.clean_up_processes(pod).await {
                tracing::warn!("clean up after {pod}: {error:#}");
            }
            if pod.state().supervisor == Supervisor::CleanedUp {
                return;
            }
            backoff.wait().await;
        }
    }
}

/// Sends the supervisor a request that can be repeated. Returns `None` if it is dead.
///
/// Only a refused connection means that. Any other error is retried, because a supervisor that is
/// frozen, overloaded or has sent nonsense still has its pod.
pub(super) async fn connect(pod: &Pod, request: request::Kind) -> Option<Call> {
    let mut backoff = Backoff::for_connections();
    loop {
        match pod.socket.connect(request.clone()).await {
            Ok(call) => return call,
            Err(error) => tracing::warn!("{pod}: {error:#}; trying again"),
        }
        backoff.wait().await;
    }
}

/// Applies the supervisor's reports until it closes the connection.
async fn take_reports(pod: &Arc<Pod>, mut call: Call) -> Result<()> {
    while let Some(reply) = call.replies.next().await? {
        match reply {
            reply::Kind::Hello(hello) => handle_hello(pod, hello).await,
            reply::Kind::Status(status) => handle_status(pod, status),
            _ => {}
        }
    }
    Ok(())
}

/// Catches up with what has happened to the pod's apps while nobody was watching.
async fn handle_hello(pod: &Arc<Pod>, hello: Hello) {
    pod.apply(Transition::SupervisorAnswered { pid: hello.pid });

    for app in pod.apps() {
        // A hello leaves out each app whose exit is in its status file. That exit may have come
        // after we last read the file.
        let is_in_hello = hello.apps.iter().any(|status| status.id == app.id);
        if !is_in_hello {
            app.refresh_status().await;
        }
    }
    for status in hello.apps {
        handle_status(pod, status);
    }
}

/// Applies the status that the supervisor has reported for one app.
pub(super) fn handle_status(pod: &Pod, status: AppStatus) {
    let Some(app) = pod.apps().into_iter().find(|app| app.id == status.id) else {
        return;
    };
    if status.has_exited() {
        // The daemon syncs the status file, because the supervisor must not wait for the disk.
        // Reporting the exit need not wait for that either.
        let path = app.bundle().join(bundle::STATUS);
        tokio::task::spawn_blocking(move || File::open(path)?.sync_data());
    }
    app.advance_status(status);
}
