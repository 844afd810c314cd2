//! Stopping and removing pods and apps. Every step can be repeated, none needs the supervisor, and none needs disk space.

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

/// How long the supervisor gets to kill the apps and record their exits, before it is killed with them.
const SUPERVISOR_GRACE: Duration = Duration::from_secs(5);
const KILL_PATIENCE: Duration = Duration::from_secs(30);

impl Pods {
    pub async fn stop_pod(&self, pod: &Arc<Pod>) -> Result<()> {
        let _changing = pod.changing.write().await;
        self.stop(pod).await.with_context(|| format!("stop {pod}"))
    }

    pub async fn remove_pod(&self, pod: &Arc<Pod>) -> Result<()> {
        let _changing = pod.changing.write().await;
        let remove = async {
            self.stop(pod).await?;
            for app in pod.apps() {
                self.remove_app(&app).await?;
            }
            let dir = pod.dir.clone();
            // Without its record, the rest is litter that the next daemon sweeps up.
            blocking(move || {
                disk::remove_file(&dir.join(pod::RECORD)).and_then(|()| tree::remove(&dir))
            })
            .await
        };
        remove.await.with_context(|| format!("remove {pod}"))?;
        if self.index.write().pods.remove(&pod.id).is_some() {
            self.announce(Change::Removed, pod, None);
        }
        Ok(())
    }

    pub(super) async fn stop(&self, pod: &Arc<Pod>) -> Result<()> {
        if pod.phase() == Phase::Stopped {
            return Ok(());
        }
        pod.stopping.store(true, Ordering::Relaxed);
        let ask_supervisor = async {
            let Ok(Some(mut call)) = pod.stage1.connect(request::Kind::KillPod(Empty {})).await
            else {
                return;
            };
            while let Ok(Some(reply)) = call.replies.next().await {
                self.hear(pod, reply);
            }
        };
        if !*pod.supervisor_gone.borrow()
            && timeout(SUPERVISOR_GRACE, ask_supervisor).await.is_err()
        {
            tracing::warn!("the supervisor of {pod} does not answer; killing it");
        }
        self.bury(pod).await?;
        let (disconnected, released) =
            tokio::join!(self.disconnect_network(pod), self.launcher.release(&pod.id));
        disconnected?;
        // With its processes gone, systemd drops the unit whether or not we can reach it.
        released.unwrap_or_else(|error| tracing::warn!("stop {pod}: {error:#}"));
        kill_until(pod, Cgroup::remove).await?;
        pod.stage1.remove_socket()?;
        tree::remove(&pod.counters_dir)?;

        let was_announced = pod.phase() != Phase::Creating;
        *pod.progress.lock() = Progress {
            phase: Phase::Stopped,
            network: None,
        };
        if was_announced {
            // If this fails, the next daemon only repeats the steps above.
            pod.save()
                .await
                .unwrap_or_else(|error| tracing::warn!("stop {pod}: {error:#}"));
        }
        Ok(())
    }

    /// Kills what is left of a pod, empties its cgroup, and settles its apps' statuses.
    pub(super) async fn bury(&self, pod: &Arc<Pod>) -> Result<()> {
        let emptied = kill_until(
            pod,
            if self.launcher.uses_systemd() {
                Cgroup::empty
            } else {
                Cgroup::remove
            },
        )
        .await;
        pod.supervisor_gone.send_replace(true);
        self.settle_apps(pod).await;
        if pod.is_announced.swap(false, Ordering::Relaxed) {
            self.announce(Change::Stopped, pod, None);
        }
        emptied
    }

    async fn disconnect_network(&self, pod: &Arc<Pod>) -> Result<()> {
        let Some(attachment) = pod.network() else {
            return Ok(());
        };
        if !pod.config.ports.is_empty() {
            // A forwarder that is dead has closed them.
            self.cni
                .open_host_ports(vec![(pod.id.clone(), Vec::new())])
                .await
                .unwrap_or_else(|error| tracing::warn!("stop {pod}: {error:#}"));
        }
        self.cni.detach(&attachment).await?;
        blocking(move || namespace::remove(&attachment.namespace())).await
    }

    /// Kills the app if it is running. Its log is left to kubelet.
    pub async fn remove_app(&self, app: &Arc<App>) -> Result<()> {
        let _changing = app.changing.lock().await;
        let remove = async {
            self.kill(app).await?;
            let (bundle, layers, images) = (
                app.bundle(),
                std::mem::take(&mut *app.layers.lock()),
                self.images.clone(),
            );
            blocking(move || {
                disk::remove_file(&bundle.join(app::RECORD))?;
                tree::remove(&bundle)?;
                drop(layers);
                images.collect_garbage()
            })
            .await
        };
        remove.await.with_context(|| format!("remove {app}"))?;
        app.pod
            .members
            .lock()
            .retain(|member| !std::ptr::eq(member.as_ptr(), Arc::as_ptr(app)));
        if self.index.write().apps.remove(&app.id).is_some() {
            self.announce(Change::Removed, &app.pod, Some(app));
        }
        Ok(())
    }
}

async fn kill_until(pod: &Pod, is_done: fn(&Cgroup) -> Result<bool>) -> Result<()> {
    let (deadline, mut pause) = (Instant::now() + KILL_PATIENCE, Duration::from_millis(1));
    while Instant::now() < deadline {
        let cgroup = pod.cgroup.clone();
        if blocking(move || Ok(is_done(&cgroup)? || cgroup.kill().map(|()| false)?)).await? {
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
