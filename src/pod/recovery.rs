//! Finding the pods that an earlier daemon left. A record that cannot be read costs that pod or app, and no other.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use nix::libc::SIGKILL;
use protocol::{Empty, Signal, request};

use super::pod::{self, Phase, Progress};
use super::{App, Pod, Pods, app};
use crate::network::namespace;
use crate::request::{PodConfig, Port};
use crate::support::{blocking, disk, id, text, tree};

/// How long the daemon's start waits for any one pod.
const PATIENCE: Duration = Duration::from_secs(1);

pub fn boot_id() -> Result<String> {
    Ok(std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .context("read the boot ID")?
        .trim()
        .into())
}

impl Pods {
    pub(super) async fn recover(self: &Arc<Self>) -> Result<()> {
        let (mut found, mut ports) = (Vec::new(), Vec::new());
        for dir in disk::list(&self.site.directories.pods)? {
            let id = disk::name(&dir).to_owned();
            if !id::is_valid(&id) {
                continue;
            }
            let record = text::read_json::<pod::Record>(&dir.join(pod::RECORD));
            ports.extend(
                record
                    .iter()
                    .filter(|it| {
                        it.progress.phase == Phase::Created
                            && it.progress.network.is_some()
                            && it.boot_id == self.boot_id
                    })
                    .map(|it| (id.clone(), it.config.ports.clone())),
            );
            found.push((id, record));
        }
        // First, and all at once: any later change takes this list for the whole truth.
        self.cni
            .open_host_ports(ports)
            .await
            .unwrap_or_else(|error| tracing::warn!("{error:#}"));

        let mut tasks = Vec::new();
        for socket in disk::list(&self.site.directories.sockets)? {
            let id = disk::name(&socket)
                .split('.')
                .next()
                .unwrap_or_default()
                .to_owned();
            if !self.site.directories.pods.join(&id).exists() {
                tasks.push(tokio::spawn(self.clone().forget_unrecorded(id, socket)));
            }
        }
        for (id, record) in found {
            let pods = self.clone();
            tasks.push(match record {
                Ok(record) => {
                    let pod = Arc::new(Pod::new(&self.site, id, record));
                    self.load_apps(&pod)?;
                    self.index.write().pods.insert(pod.id.clone(), pod.clone());
                    // Taken now, so that a retry of the call that was cut short waits for the undo.
                    let naming = self.pod_names.lock(pod.config.name.clone()).await;
                    tokio::spawn(async move { pods.resume(pod, naming).await })
                }
                Err(error) => tokio::spawn(async move { pods.discard(id, error).await }),
            });
        }
        // What is slow to die or to leave its network goes on doing so while we serve.
        let _ = tokio::time::timeout(PATIENCE, join_all(tasks)).await;
        let images = self.images.clone();
        tokio::spawn(blocking(move || {
            images
                .collect_garbage()
                .inspect_err(|error| tracing::warn!("{error:#}"))
        }));
        Ok(())
    }

    /// A pod has its socket, and perhaps its unit, before its directory.
    async fn forget_unrecorded(self: Arc<Self>, id: String, socket: PathBuf) {
        let released = if id::is_valid(&id) {
            self.launcher.release(&id).await
        } else {
            Ok(())
        };
        released
            .and_then(|()| tree::remove(&socket))
            .unwrap_or_else(|error| tracing::warn!("{error:#}"));
    }

    fn load_apps(self: &Arc<Self>, pod: &Arc<Pod>) -> Result<()> {
        for bundle in disk::list(&pod.apps_dir())? {
            let (id, path) = (disk::name(&bundle).to_owned(), bundle.join(app::RECORD));
            match text::read_json::<app::Record>(&path) {
                Ok(record) => {
                    let layers = record
                        .layers
                        .iter()
                        .filter_map(|chain_id| self.images.layer(chain_id))
                        .collect();
                    let app = Arc::new(App::new(id, pod.clone(), record, layers));
                    self.read_status_file(&app);
                    self.insert_app(&app);
                }
                Err(error) => {
                    // Nobody could ever stop an app that nobody knows of.
                    let (supervisor, signal) = (
                        self.site.sockets.of(&pod.id),
                        Signal {
                            app: id.clone(),
                            signal: SIGKILL,
                        },
                    );
                    // One in a guest has no cgroup here. If the supervisor is dead, so is it.
                    tokio::spawn(
                        async move { supervisor.ask(request::Kind::Signal(signal)).await },
                    );
                    let swept = pod
                        .cgroup
                        .child(&id)
                        .kill()
                        .and_then(|()| self.sweep(&bundle, &path, &error));
                    swept.unwrap_or_else(|error| tracing::warn!("{error:#}"));
                }
            }
        }
        Ok(())
    }

    async fn resume(self: Arc<Self>, pod: Arc<Pod>, naming: tokio::sync::OwnedMutexGuard<()>) {
        let resumed = match pod.phase() {
            Phase::Creating => self.remove_pod(&pod).await,
            Phase::Stopped => {
                self.settle_apps(&pod).await;
                Ok(())
            }
            Phase::Created => {
                drop(naming);
                self.reconnect(&pod).await
            }
        };
        resumed.unwrap_or_else(|error| tracing::warn!("recover {pod}: {error:#}"));
    }

    /// Only a refused connection means death. A supervisor that is frozen or swamped still has its pod.
    async fn reconnect(self: &Arc<Self>, pod: &Arc<Pod>) -> Result<()> {
        let mut call = loop {
            match pod.stage1.connect(request::Kind::Watch(Empty {})).await {
                Ok(Some(call)) => break call,
                Ok(None) => {
                    pod.supervisor_gone.send_replace(true);
                    return self.bury(pod).await;
                }
                Err(error) => tracing::warn!("recover {pod}: {error:#}"),
            }
            tokio::time::sleep(Duration::from_secs(5)).await;
        };
        if let Ok(Some(hello)) = call.replies.next().await {
            self.hear(pod, hello);
        }
        tokio::spawn(self.clone().watch(pod.clone(), call));
        Ok(())
    }

    /// Stops a pod that has no readable record, as far as its ID alone allows.
    async fn discard(&self, id: String, why: anyhow::Error) {
        // portmap removes all of a pod's rules, but only if it is told of some port.
        let port = Port {
            host_port: 1,
            container_port: 1,
            protocol: "tcp".into(),
            host_ip: String::new(),
        };
        let config = PodConfig {
            ports: vec![port],
            ..PodConfig::default()
        };
        let dir = self.site.directories.pods.join(&id);
        let record_path = dir.join(pod::RECORD);
        let may_have_network = record_path.exists() || namespace::pin_path(&id).exists();
        let discard = async {
            let record = pod::Record {
                created_at: 0,
                boot_id: String::new(),
                selinux_level: None,
                flavour: Default::default(),
                cgroup: self.cgroup_of_stray(&id).await?,
                progress: Progress {
                    phase: Phase::Creating,
                    network: self
                        .plan_network(&id, &config)
                        .ok()
                        .filter(|_| may_have_network),
                },
                config: config.clone(),
            };
            self.stop(&Arc::new(Pod::new(&self.site, id.clone(), record)))
                .await?;
            // There is no telling which of the two networks it was on.
            let on_cli_network = self.plan_network(
                &id,
                &PodConfig {
                    on_cli_network: true,
                    ..config.clone()
                },
            );
            if let Some(attachment) = on_cli_network.ok().filter(|_| may_have_network) {
                self.cni.detach(&attachment).await?;
            }
            namespace::remove(&namespace::pin_path(&id))?;
            self.sweep(&dir, &record_path, &why)
        };
        discard
            .await
            .unwrap_or_else(|error| tracing::warn!("discard the pod {id}: {error:#}"));
    }

    /// Its supervisor is in it, if it lives.
    async fn cgroup_of_stray(&self, id: &str) -> Result<String> {
        let hello = self
            .site
            .sockets
            .of(id)
            .begin(request::Kind::Watch(Empty {}), PATIENCE)
            .await;
        let membership = match hello {
            Ok((protocol::reply::Kind::Hello(hello), _)) => {
                std::fs::read_to_string(format!("/proc/{}/cgroup", hello.pid)).ok()
            }
            _ => None,
        };
        let paths = membership
            .iter()
            .flat_map(|text| text.lines())
            .filter_map(|line| line.splitn(3, ':').nth(2));
        let found = paths
            .filter_map(|path| {
                Path::new(path)
                    .ancestors()
                    .find(|dir| disk::name(dir).contains(id))
            })
            .next();
        found.map_or_else(
            || self.launcher.cgroup_for(id, ""),
            |dir| Ok(disk::to_text(dir)),
        )
    }

    /// A directory without a record was being created or removed. One with a damaged record is kept for the admin.
    fn sweep(&self, dir: &Path, record: &Path, why: &anyhow::Error) -> Result<()> {
        if record.exists() {
            disk::set_aside(dir, &self.site.directories.damaged, why);
            return Ok(());
        }
        tree::remove(dir)
    }
}
