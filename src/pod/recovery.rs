//! Finds the pods that an earlier daemon left, and carries on with each from its recorded phase.
//!
//! A record that cannot be read costs only that pod or app. The `damage` module deals with those.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use protocol::{Empty, request};
use tokio::sync::OwnedMutexGuard;
use tokio::task::JoinHandle;

use super::pod::{self, Phase};
use super::{App, Pod, Pods, app};
use crate::support::{blocking, disk, id, text, tree};

/// How long the daemon's start waits for any one pod.
pub(super) const RECOVERY_TIMEOUT: Duration = Duration::from_secs(1);
/// The pause between attempts to connect to a supervisor.
const RECONNECT_INTERVAL: Duration = Duration::from_secs(5);

/// A pod's directory, as the daemon found it at its start.
struct FoundPod {
    id: String,
    record: Result<pod::Record>,
}

/// Returns the kernel's ID for this boot, which tells a restart of the daemon from a reboot.
pub fn boot_id() -> Result<String> {
    let text =
        std::fs::read_to_string("/proc/sys/kernel/random/boot_id").context("read the boot ID")?;
    Ok(text.trim().into())
}

impl Pods {
    /// Lists every pod that is on disk, and starts a task to recover each.
    pub(super) async fn recover(self: &Arc<Self>) -> Result<()> {
        let found = self.read_records()?;
        self.restore_host_ports(&found).await;

        let mut tasks = self.spawn_socket_cleanups()?;
        for pod in found {
            tasks.push(self.spawn_recovery(pod).await?);
        }
        // A pod that is slow to die or to leave its network goes on with that while we serve.
        let _ = tokio::time::timeout(RECOVERY_TIMEOUT, join_all(tasks)).await;

        let images = self.images.clone();
        tokio::spawn(blocking(move || {
            images
                .collect_garbage()
                .inspect_err(|error| tracing::warn!("{error:#}"))
        }));
        Ok(())
    }

    fn read_records(&self) -> Result<Vec<FoundPod>> {
        let mut found = Vec::new();
        for dir in disk::list(&self.paths.directories.pods)? {
            let id = disk::name(&dir).to_owned();
            if id::is_valid(&id) {
                let record = text::read_json(&dir.join(pod::RECORD));
                found.push(FoundPod { id, record });
            }
        }
        Ok(found)
    }

    /// Tells the port forwarder the host ports of all running pods. This must come first and cover
    /// all pods at once, because any later change closes the ports that are not on the list.
    async fn restore_host_ports(&self, found: &[FoundPod]) {
        let mut ports = Vec::new();
        for pod in found {
            if let Ok(record) = &pod.record
                && record.progress.phase == Phase::Created
                && record.progress.network.is_some()
                && record.boot_id == self.boot_id
            {
                ports.push((pod.id.clone(), record.config.ports.clone()));
            }
        }

        if let Err(error) = self.cni.open_host_ports(ports).await {
            tracing::warn!("{error:#}");
        }
    }

    /// Starts a task to clean up each socket whose pod has no directory. That can happen because a
    /// new pod gets its socket, and perhaps its unit, before its directory.
    fn spawn_socket_cleanups(self: &Arc<Self>) -> Result<Vec<JoinHandle<()>>> {
        let mut tasks = Vec::new();
        for socket in disk::list(&self.paths.directories.sockets)? {
            let name = disk::name(&socket);
            let id = name.split('.').next().unwrap_or_default().to_owned();
            if !self.paths.directories.pods.join(&id).exists() {
                tasks.push(tokio::spawn(self.clone().clean_up_socket(id, socket)));
            }
        }
        Ok(tasks)
    }

    /// Releases the unit of a pod that was never recorded, and then removes its socket.
    async fn clean_up_socket(self: Arc<Self>, id: String, socket: PathBuf) {
        let clean_up = async {
            if id::is_valid(&id) {
                self.launcher.release(&id).await?;
            }
            tree::remove(&socket)
        };
        if let Err(error) = clean_up.await {
            tracing::warn!("{error:#}");
        }
    }

    /// Lists a pod and its apps, and starts the task that resumes it. If its record could not be
    /// read, the task discards the pod instead.
    async fn spawn_recovery(self: &Arc<Self>, found: FoundPod) -> Result<JoinHandle<()>> {
        let FoundPod { id, record } = found;
        let pods = self.clone();
        let record = match record {
            Ok(record) => record,
            Err(error) => {
                let discard = async move { pods.discard_pod(id, error).await };
                return Ok(tokio::spawn(discard));
            }
        };

        let pod = Arc::new(Pod::new(&self.paths, id, record));
        self.load_apps(&pod)?;
        self.insert_pod(&pod);

        // Lock the name now, so that a retry of a start that was cut short waits for its undo.
        let name_lock = self.pod_names.lock(pod.config.name.clone()).await;
        Ok(tokio::spawn(pods.resume(pod, name_lock)))
    }

    /// Lists the pod's apps with the statuses in their files, and discards the unreadable ones.
    fn load_apps(&self, pod: &Arc<Pod>) -> Result<()> {
        for bundle in disk::list(&pod.apps_dir())? {
            let id = disk::name(&bundle).to_owned();
            match text::read_json(&bundle.join(app::RECORD)) {
                Ok(record) => self.load_app(pod, id, record),
                Err(error) => self.discard_app(pod, &id, &bundle, &error),
            }
        }
        Ok(())
    }

    fn load_app(&self, pod: &Arc<Pod>, id: String, record: app::Record) {
        let layers = record
            .layers
            .iter()
            .filter_map(|chain_id| self.images.layer(chain_id))
            .collect();
        let app = Arc::new(App::new(id, pod.clone(), record, layers));
        self.read_status_file(&app);
        self.insert_app(&app);
    }

    /// Carries on with a pod from the phase in which the earlier daemon left it.
    async fn resume(self: Arc<Self>, pod: Arc<Pod>, name_lock: OwnedMutexGuard<()>) {
        let resumed = match pod.phase() {
            Phase::Creating => self.remove_pod(&pod).await,
            Phase::Stopped => {
                self.finalize_statuses(&pod).await;
                Ok(())
            }
            Phase::Created => {
                drop(name_lock);
                self.reconnect(&pod).await
            }
        };
        if let Err(error) = resumed {
            tracing::warn!("recover {pod}: {error:#}");
        }
    }

    /// Watches the pod's supervisor again, or cleans up after it if it is dead.
    ///
    /// Only a refused connection means that it is dead. Any other error is retried, because a
    /// supervisor that is frozen or overloaded still has its pod.
    async fn reconnect(self: &Arc<Self>, pod: &Arc<Pod>) -> Result<()> {
        let mut call = loop {
            match pod.stage1.connect(request::Kind::Watch(Empty {})).await {
                Ok(Some(call)) => break call,
                Ok(None) => {
                    pod.supervisor_gone.send_replace(true);
                    return self.clean_up_processes(pod).await;
                }
                Err(error) => tracing::warn!("recover {pod}: {error:#}"),
            }
            tokio::time::sleep(RECONNECT_INTERVAL).await;
        };

        if let Ok(Some(hello)) = call.replies.next().await {
            self.handle_reply(pod, hello);
        }
        tokio::spawn(self.clone().watch(pod.clone(), call));
        Ok(())
    }
}
