//! Stops and removes pods and apps.
//!
//! Every step can be repeated. No step needs the supervisor, and none needs free disk space.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use linux::cgroup::Cgroup;
use protocol::{Empty, bail_with_code, request};
use tokio::time::{Instant, sleep, timeout};

use super::pod::{self, Phase, Progress};
use super::{App, Change, Pod, Pods, app};
use crate::network::namespace;
use crate::support::{blocking, disk, tree};

/// How long the supervisor gets to kill the apps and record their exits, before it is killed too.
const SUPERVISOR_GRACE: Duration = Duration::from_secs(5);
/// How long a pod's processes may take to die of SIGKILL.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

impl Pods {
    /// Kills the pod's processes and takes it off its network. Its files stay, and it stays listed.
    pub async fn stop_pod(&self, pod: &Arc<Pod>) -> Result<()> {
        let _changing = pod.changing.write().await;
        self.stop(pod).await.with_context(|| format!("stop {pod}"))
    }

    /// Stops the pod, and removes it with its apps and files.
    pub async fn remove_pod(&self, pod: &Arc<Pod>) -> Result<()> {
        let _changing = pod.changing.write().await;
        self.stop_and_delete(pod)
            .await
            .with_context(|| format!("remove {pod}"))?;

        let was_listed = self.index.write().pods.remove(&pod.id).is_some();
        if was_listed {
            self.publish_event(Change::Removed, pod, None);
        }
        Ok(())
    }

    async fn stop_and_delete(&self, pod: &Arc<Pod>) -> Result<()> {
        self.stop(pod).await?;
        for app in pod.apps() {
            self.remove_app(&app).await?;
        }

        let dir = pod.dir.clone();
        blocking(move || {
            // The record goes first. The next daemon deletes any directory that has no record.
            disk::remove_file(&dir.join(pod::RECORD))?;
            tree::remove(&dir)
        })
        .await
    }

    /// Does the work of [`Self::stop_pod`], without taking the pod's lock.
    pub(super) async fn stop(&self, pod: &Arc<Pod>) -> Result<()> {
        if pod.phase() == Phase::Stopped {
            return Ok(());
        }
        pod.stopping.store(true, Ordering::Relaxed);

        if !pod.is_supervisor_gone()
            && timeout(SUPERVISOR_GRACE, self.request_kill(pod))
                .await
                .is_err()
        {
            tracing::warn!("the supervisor of {pod} does not answer; killing it");
        }
        self.clean_up_processes(pod).await?;

        let (disconnected, released) =
            tokio::join!(self.disconnect_network(pod), self.launcher.release(&pod.id));
        disconnected?;
        // The unit's processes are gone, so systemd drops it even if we cannot reach systemd.
        if let Err(error) = released {
            tracing::warn!("stop {pod}: {error:#}");
        }

        kill_until(pod, Cgroup::remove).await?;
        pod.stage1.remove_socket()?;
        tree::remove(&pod.counters_dir)?;

        let was_created = pod.phase() != Phase::Creating;
        *pod.progress.lock() = Progress {
            phase: Phase::Stopped,
            network: None,
        };
        // If the save fails, the next daemon only repeats the steps above.
        if was_created && let Err(error) = pod.save().await {
            tracing::warn!("stop {pod}: {error:#}");
        }
        Ok(())
    }

    /// Asks the supervisor to kill the pod, and takes in its reports until it closes the call.
    async fn request_kill(&self, pod: &Pod) {
        let Ok(Some(mut call)) = pod.stage1.connect(request::Kind::KillPod(Empty {})).await else {
            return;
        };
        while let Ok(Some(reply)) = call.replies.next().await {
            self.handle_reply(pod, reply);
        }
    }

    /// Kills what is left of a pod, empties its cgroup, and gives its apps their final statuses.
    pub(super) async fn clean_up_processes(&self, pod: &Arc<Pod>) -> Result<()> {
        // systemd needs the cgroup's directory to learn that the unit's processes have gone.
        let clear_cgroup = if self.launcher.uses_systemd() {
            Cgroup::empty
        } else {
            Cgroup::remove
        };
        let emptied = kill_until(pod, clear_cgroup).await;

        pod.supervisor_gone.send_replace(true);
        self.finalize_statuses(pod).await;
        if pod.owes_stop_event.swap(false, Ordering::Relaxed) {
            self.publish_event(Change::Stopped, pod, None);
        }
        emptied
    }

    /// Closes the pod's host ports, runs CNI DEL, and removes the pod's network namespace.
    async fn disconnect_network(&self, pod: &Arc<Pod>) -> Result<()> {
        let Some(attachment) = pod.network() else {
            return Ok(());
        };

        if !pod.config.ports.is_empty() {
            let no_ports = vec![(pod.id.clone(), Vec::new())];
            // An error is only logged, because a forwarder that has died has closed the ports.
            if let Err(error) = self.cni.open_host_ports(no_ports).await {
                tracing::warn!("stop {pod}: {error:#}");
            }
        }

        self.cni.detach(&attachment).await?;
        blocking(move || namespace::remove(&attachment.namespace())).await
    }

    /// Removes an app, and kills it first if it is running. Its log is left for kubelet to remove.
    pub async fn remove_app(&self, app: &Arc<App>) -> Result<()> {
        let _changing = app.changing.lock().await;
        self.kill_and_delete(app)
            .await
            .with_context(|| format!("remove {app}"))?;

        app.pod
            .members
            .lock()
            .retain(|member| !std::ptr::eq(member.as_ptr(), Arc::as_ptr(app)));
        let was_listed = self.index.write().apps.remove(&app.id).is_some();
        if was_listed {
            self.publish_event(Change::Removed, &app.pod, Some(app));
        }
        Ok(())
    }

    /// Kills an app, and deletes its bundle and any layers that nothing else uses.
    async fn kill_and_delete(&self, app: &App) -> Result<()> {
        self.kill(app).await?;

        let bundle = app.bundle();
        let layers = std::mem::take(&mut *app.layers.lock());
        let images = self.images.clone();
        blocking(move || {
            disk::remove_file(&bundle.join(app::RECORD))?;
            tree::remove(&bundle)?;
            drop(layers);
            images.collect_garbage()
        })
        .await
    }
}

/// Kills the processes in the pod's cgroup again and again, until `clear_cgroup` returns true.
async fn kill_until(pod: &Pod, clear_cgroup: fn(&Cgroup) -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + KILL_TIMEOUT;
    let mut pause = Duration::from_millis(1);
    while Instant::now() < deadline {
        let cgroup = pod.cgroup.clone();
        let is_clear = blocking(move || {
            let is_clear = clear_cgroup(&cgroup)?;
            if !is_clear {
                cgroup.kill()?;
            }
            Ok(is_clear)
        })
        .await?;
        if is_clear {
            return Ok(());
        }

        sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(200));
    }

    bail_with_code!(
        DeadlineExceeded,
        "processes in {} survive SIGKILL, perhaps waiting for a dead volume",
        pod.cgroup_path
    )
}
