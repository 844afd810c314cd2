//! Finds the pods that an earlier daemon left, and carries on with each from its recorded phase.
//!
//! `reading` sorts each pod and app into one of three cases:
//!
//! - It was read, so this module lists it and resumes it.
//! - Its record is missing or malformed, so `damage` gets rid of it.
//! - Any other error may pass, so `retry` leaves it alone and tries again.

mod damage;
mod reading;
mod retry;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use tokio::sync::OwnedMutexGuard;
use tokio::task::JoinHandle;

use self::reading::{FoundApp, FoundPod};
use super::record::Phase;
use super::state::Lifecycle;
use super::{App, Pod, PodLifecycle};
use crate::image::Images;
use crate::support::{blocking, disk, id, tree};

/// How long the daemon's start waits for any one pod.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(1);

/// Finds the pods of an earlier daemon.
struct Recovery {
    pods: Arc<PodLifecycle>,
    images: Arc<Images>,
}

/// Recovers the pods that an earlier daemon left, and returns once all that can be read are listed.
pub async fn recover(pods: Arc<PodLifecycle>, images: Arc<Images>) -> Result<()> {
    Arc::new(Recovery { pods, images }).run().await
}

impl Recovery {
    /// Lists every pod that is on disk, and starts a task to recover each.
    async fn run(self: &Arc<Self>) -> Result<()> {
        // Pause the collection of layers until every app holds its own. A retry that ends early
        // would otherwise start one.
        let pause = self.images.pause_collection();

        let pods_dir = self.pods.paths.directories.pods.clone();
        let found = blocking(move || reading::read_all_pods(&pods_dir)).await?;

        let is_any_unread = found
            .iter()
            .any(|(_, pod)| matches!(pod, FoundPod::Unread(..)));
        self.pods.deps.cni.keep_unknown_host_ports(is_any_unread);
        self.restore_host_ports(found.iter().map(|(id, pod)| (id.as_str(), pod)))
            .await;

        let mut tasks = self.spawn_socket_cleanups(&found).await?;
        for (id, pod) in found {
            tasks.extend(self.restore_pod(id, pod).await);
        }
        // A pod that is slow to die or to leave its network goes on with that while we serve.
        let _ = tokio::time::timeout(RECOVERY_TIMEOUT, join_all(tasks)).await;

        drop(pause);
        self.collect_layers();
        Ok(())
    }

    /// Tells the port forwarder the host ports of the running pods. At the start this must come
    /// first and cover all pods at once, because a change closes the ports that are not known.
    async fn restore_host_ports(&self, found: impl IntoIterator<Item = (&str, &FoundPod)>) {
        let mut ports = Vec::new();
        for (id, pod) in found {
            if let FoundPod::Read(record, _) = pod
                && record.progress.phase == Phase::Created
                && record.progress.network.is_some()
                && record.boot_id == self.pods.boot_id
            {
                ports.push((id.to_owned(), record.config.host_ports()));
            }
        }

        if let Err(error) = self.pods.deps.cni.open_host_ports(ports).await {
            tracing::warn!("{error:#}");
        }
    }

    /// Starts a task to clean up each socket whose pod has no directory. That can happen because a
    /// new pod gets its socket, and perhaps its unit, before its directory.
    async fn spawn_socket_cleanups(
        self: &Arc<Self>,
        found: &[(String, FoundPod)],
    ) -> Result<Vec<JoinHandle<()>>> {
        let sockets_dir = self.pods.paths.directories.sockets.clone();
        let mut tasks = Vec::new();
        for socket in blocking(move || disk::list(&sockets_dir)).await? {
            let name = disk::name(&socket);
            let id = name.split('.').next().unwrap_or_default().to_owned();
            if !found.iter().any(|(found_id, _)| *found_id == id) {
                tasks.push(tokio::spawn(self.clone().clean_up_socket(id, socket)));
            }
        }
        Ok(tasks)
    }

    /// Releases the unit of a pod that was never recorded, and then removes its socket.
    async fn clean_up_socket(self: Arc<Self>, id: String, socket: PathBuf) {
        let clean_up = async {
            if id::is_valid(&id) {
                let launcher = &self.pods.deps.launcher;
                for cgroup in launcher.possible_cgroups(&id, "")? {
                    launcher.release(&cgroup).await?;
                }
            }
            blocking(move || tree::remove(&socket)).await
        };
        if let Err(error) = clean_up.await {
            tracing::warn!("{error:#}");
        }
    }

    /// Lists a pod and its apps, if it was read. Returns the task that resumes or discards it.
    async fn restore_pod(self: &Arc<Self>, id: String, found: FoundPod) -> Option<JoinHandle<()>> {
        let recovery = self.clone();
        let (record, apps) = match found {
            FoundPod::Read(record, apps) => (record, apps),
            FoundPod::Damaged(why) => {
                return Some(tokio::spawn(recovery.discard_unknown_pod(id, why)));
            }
            FoundPod::DamagedApps(record, why) => {
                let pod = self.pods.pod_from(id, *record);
                return Some(tokio::spawn(recovery.discard_pod(pod, why)));
            }
            FoundPod::Unread(why, app_ids) => {
                self.retry_pod_later(id, &why, &app_ids);
                return None;
            }
        };

        let pod = self.pods.pod_from(id, *record);
        if let Some(level) = &pod.selinux_level {
            self.pods.deps.bundles.selinux.reserve(level);
        }
        for (app_id, app) in apps {
            self.restore_app(&pod, app_id, app).await;
        }
        self.pods.deps.index.insert_pod(&pod);

        // Lock the name now, so that a retry of a start that was cut short waits for its undo.
        let name_lock = self.pods.names.lock(pod.config.name.clone()).await;
        Some(tokio::spawn(recovery.resume(pod, name_lock)))
    }

    /// Lists an app and returns it, if it was read.
    async fn restore_app(
        self: &Arc<Self>,
        pod: &Arc<Pod>,
        id: String,
        found: FoundApp,
    ) -> Option<Arc<App>> {
        let (record, status) = match found {
            FoundApp::Read(record, status) => (record, status),
            FoundApp::Damaged(why) => {
                self.discard_app(pod, id, why).await;
                return None;
            }
            FoundApp::Unread(why) => {
                self.retry_app_later(pod, id, &why);
                return None;
            }
        };

        let layers = record
            .layers
            .iter()
            .filter_map(|chain_id| self.images.layer(chain_id))
            .collect();
        let app = Arc::new(App::new(id, pod.clone(), *record, layers));
        if let Some(status) = status {
            app.advance_status(status);
        }
        self.pods.deps.index.insert_app(&app);
        Some(app)
    }

    /// Carries on with a pod from the phase in which the earlier daemon left it.
    async fn resume(self: Arc<Self>, pod: Arc<Pod>, name_lock: OwnedMutexGuard<()>) {
        match pod.state().lifecycle {
            Lifecycle::Creating | Lifecycle::RollingBack => {
                // If this fails, the pod stays listed as not ready, and kubelet removes it.
                if let Err(error) = self.pods.remove(&pod).await {
                    tracing::warn!("recover {pod}: {error:#}");
                }
            }
            Lifecycle::Stopped => self.pods.finalize_statuses(&pod).await,
            Lifecycle::Started | Lifecycle::Stopping => {
                drop(name_lock);
                self.pods.resume_watching(&pod).await;
            }
        }
    }

    /// Starts a task that deletes the layers that nothing holds, unless collection is paused.
    fn collect_layers(&self) {
        let images = self.images.clone();
        tokio::task::spawn_blocking(move || {
            if let Err(error) = images.collect_garbage() {
                tracing::warn!("{error:#}");
            }
        });
    }
}
