//! Stops and removes pods.
//!
//! Every step can be repeated. No step needs the supervisor, and none needs free disk space.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use linux::cgroup::Cgroup;
use protocol::error::{Code, code_of};
use protocol::{Empty, bail_with_code, reply, request};
use tokio::time::{Instant, timeout};

use super::{PodLifecycle, watch};
use crate::pod::record::PodRecord;
use crate::pod::state::{Lifecycle, Transition};
use crate::pod::{Change, Pod, freezer};
use crate::support::backoff::Backoff;
use crate::support::{blocking, disk, tree};

/// How long the supervisor gets to kill the apps and record their exits, before it is killed too.
const SUPERVISOR_GRACE: Duration = Duration::from_secs(5);
/// How long a pod's processes may take to die of SIGKILL.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

impl PodLifecycle {
    /// Kills the pod's processes and takes it off its network. Its files stay, and it stays listed.
    pub async fn stop(&self, pod: &Arc<Pod>) -> Result<()> {
        let _lock = pod.change_lock.write().await;
        if let Some(resumed) = self.successor(pod) {
            return Box::pin(self.stop(&resumed)).await;
        }
        self.tear_down(pod)
            .await
            .with_context(|| format!("stop {pod}"))
    }

    /// Stops the pod, and removes it with its apps and files.
    pub async fn remove(&self, pod: &Arc<Pod>) -> Result<()> {
        let _lock = pod.change_lock.write().await;
        if let Some(resumed) = self.successor(pod) {
            return Box::pin(self.remove(&resumed)).await;
        }
        self.tear_down_and_delete(pod)
            .await
            .with_context(|| format!("remove {pod}"))?;

        let was_listed = self.deps.index.remove_pod(pod);
        if was_listed {
            pod.publish_event(Change::Removed);
        }
        self.announce_removal(pod).await;
        Ok(())
    }

    async fn tear_down_and_delete(&self, pod: &Arc<Pod>) -> Result<()> {
        self.tear_down(pod).await?;
        for app in pod.apps() {
            self.deps.apps.remove(&app).await?;
        }

        let pod = pod.clone();
        blocking(move || {
            pod.release_volumes()?;
            // The record goes first. The next daemon deletes any directory that has no record.
            disk::remove_file(&PodRecord::path(&pod.dir))?;
            tree::remove(&pod.dir)
        })
        .await
    }

    /// Removes all of a pod but its files. The caller holds the pod's lock.
    pub(super) async fn tear_down(&self, pod: &Arc<Pod>) -> Result<()> {
        if pod.state().lifecycle == Lifecycle::Stopped {
            return Ok(());
        }
        pod.apply(Transition::StopBegan);

        if !pod.state().is_supervisor_gone()
            && timeout(SUPERVISOR_GRACE, request_kill(pod)).await.is_err()
        {
            tracing::warn!("the supervisor of {pod} does not answer; killing it");
        }
        self.clean_up_processes(pod).await?;
        self.announce_stop(pod).await;

        let release_unit = self.deps.launcher.release(&pod.cgroup_path);
        let (disconnected, released) = tokio::join!(self.disconnect_network(pod), release_unit);
        disconnected?;
        // The unit's processes are gone, so systemd drops it even if we cannot reach systemd.
        if let Err(error) = released {
            tracing::warn!("stop {pod}: {error:#}");
        }

        kill_until(pod, Cgroup::remove).await?;
        let pod = pod.clone();
        blocking(move || finish_stop(&pod)).await
    }

    /// Kills what is left of a pod, empties its cgroup, and gives its apps their final statuses.
    pub(in crate::pod) async fn clean_up_processes(&self, pod: &Arc<Pod>) -> Result<()> {
        // systemd needs the cgroup's directory to learn that the unit's processes have gone.
        let clear_cgroup = if self.deps.launcher.uses_systemd() {
            Cgroup::remove_except_v2_dir
        } else {
            Cgroup::remove
        };
        // A process that outlasts SIGKILL will die of it. After any other error, the apps may be
        // alive and well.
        let emptied = kill_until(pod, clear_cgroup).await;
        if let Err(error) = &emptied
            && code_of(error) != Code::DeadlineExceeded
        {
            return emptied;
        }

        pod.apply(Transition::SupervisorEnded);
        self.finalize_statuses(pod).await;
        pod.apply(Transition::ProcessesCleanedUp);
        emptied
    }

    /// Gives each app its final status, once the pod has no processes left.
    pub(in crate::pod) async fn finalize_statuses(&self, pod: &Pod) {
        let is_from_earlier_boot = pod.boot_id != self.boot_id;
        for app in pod.apps() {
            app.finalize_status(is_from_earlier_boot).await;
        }
    }
}

/// Asks the supervisor to kill the pod, and takes in its reports until it closes the call.
async fn request_kill(pod: &Pod) {
    let Some(mut call) = watch::connect(pod, request::Kind::KillPod(Empty {})).await else {
        return;
    };
    while let Ok(Some(reply)) = call.replies.next().await {
        if let reply::Kind::Status(status) = reply {
            watch::handle_status(pod, status);
        }
    }
}

/// Removes the supervisor's socket and counters, and records that the pod has stopped. This blocks.
fn finish_stop(pod: &Arc<Pod>) -> Result<()> {
    pod.socket.remove_socket()?;
    tree::remove(&pod.counters_dir)?;
    pod.unbind_sub_paths()?;

    // The record of a pod that never started stays as it is, so that the next daemon removes it.
    let had_started = pod.state().lifecycle == Lifecycle::Stopping;
    pod.set_network(None);
    pod.apply(Transition::StopFinished);

    // If the save fails, the next daemon only repeats the stop.
    if had_started && let Err(error) = PodRecord::mark_stopped(&pod.dir) {
        tracing::warn!("stop {pod}: {error:#}");
    }
    Ok(())
}

/// Kills the pod's processes again and again, until `clear_cgroup` returns true for its cgroup, and
/// no app has a cgroup outside that.
async fn kill_until(pod: &Arc<Pod>, clear_cgroup: fn(&Cgroup) -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    let mut backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(200));
    loop {
        let dying_pod = pod.clone();
        let may_be_frozen = start.elapsed() > freezer::THAW_AFTER;
        let round = blocking(move || {
            // The pod's own cgroup comes first, because a helper in there may make an app's.
            let mut is_clear = clear_or_kill(&dying_pod.cgroup, clear_cgroup, may_be_frozen)?;
            for cgroup in dying_pod.outside_cgroups()? {
                is_clear &= clear_or_kill(&cgroup, Cgroup::remove, may_be_frozen)?;
            }
            Ok(is_clear)
        });

        let has_time = start.elapsed() < KILL_TIMEOUT;
        match round.await {
            Ok(true) => return Ok(()),
            Ok(false) if has_time => {}
            Err(error) if has_time && disk::may_pass(&error) => {}
            Err(error) => return Err(error),
            Ok(false) => bail_with_code!(
                DeadlineExceeded,
                "processes in {} survive SIGKILL, perhaps waiting for a dead volume",
                pod.cgroup_path
            ),
        }
        backoff.wait().await;
    }
}

/// Returns true if `clear` does for `cgroup`. Otherwise it kills the processes in there.
fn clear_or_kill(
    cgroup: &Cgroup,
    clear: fn(&Cgroup) -> Result<bool>,
    may_be_frozen: bool,
) -> Result<bool> {
    if clear(cgroup)? {
        return Ok(true);
    }
    cgroup.kill()?;
    if may_be_frozen {
        freezer::thaw(cgroup)?;
    }
    Ok(false)
}
