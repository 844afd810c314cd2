//! Gets rid of the pods and apps whose records recovery cannot read.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use nix::libc::SIGKILL;
use protocol::{Empty, Signal, reply, request};

use super::pod::{self, Phase, Progress};
use super::recovery::RECOVERY_TIMEOUT;
use super::{Pod, Pods, app};
use crate::network::namespace;
use crate::request::{PodConfig, Port};
use crate::support::{disk, tree};

impl Pods {
    /// Kills an app that has no readable record, and clears its bundle away. The app will not be
    /// listed, so nobody could stop it later.
    pub(super) fn discard_app(&self, pod: &Pod, id: &str, bundle: &Path, why: &anyhow::Error) {
        // An app in a guest has no cgroup on the host, so ask the supervisor too. If the supervisor
        // is dead, so is that app.
        let supervisor = self.paths.sockets.for_pod(&pod.id);
        let kill = request::Kind::Signal(Signal {
            app: id.to_owned(),
            signal: SIGKILL,
        });
        tokio::spawn(async move { supervisor.ask(kill).await });

        let killed = pod.cgroup.child(id).kill();
        let cleared = killed.and_then(|()| self.clear_away(bundle, &bundle.join(app::RECORD), why));
        if let Err(error) = cleared {
            tracing::warn!("{error:#}");
        }
    }

    /// Stops a pod that has no readable record, as far as its ID alone allows, and clears its
    /// directory away.
    pub(super) async fn discard_pod(&self, id: String, why: anyhow::Error) {
        if let Err(error) = self.try_discard_pod(&id, &why).await {
            tracing::warn!("discard the pod {id}: {error:#}");
        }
    }

    async fn try_discard_pod(&self, id: &str, why: &anyhow::Error) -> Result<()> {
        let dir = self.paths.directories.pods.join(id);
        let record_path = dir.join(pod::RECORD);
        let may_have_network = record_path.exists() || namespace::pin_path(id).exists();

        // Make up a record, so that the pod can be stopped in the ordinary way.
        let config = placeholder_config();
        let cgroup = self.guess_cgroup(id).await?;
        let network = match self.plan_network(id, &config) {
            Ok(attachment) if may_have_network => Some(attachment),
            _ => None,
        };
        let record = pod::Record {
            created_at: 0,
            boot_id: String::new(),
            selinux_level: None,
            flavour: Default::default(),
            cgroup,
            progress: Progress {
                phase: Phase::Creating,
                network,
            },
            config: config.clone(),
        };
        let pod = Arc::new(Pod::new(&self.paths, id.to_owned(), record));
        self.stop(&pod).await?;

        // The pod may have been on either of the two networks, so leave the CLI's as well.
        let cli_config = PodConfig {
            on_cli_network: true,
            ..config
        };
        if let Ok(attachment) = self.plan_network(id, &cli_config)
            && may_have_network
        {
            self.cni.detach(&attachment).await?;
        }
        namespace::remove(&namespace::pin_path(id))?;

        self.clear_away(&dir, &record_path, why)
    }

    /// Returns the cgroup of a pod that has no record. A live supervisor is inside that cgroup.
    /// Without one, this returns the cgroup that the pod would have if it named no parent.
    async fn guess_cgroup(&self, id: &str) -> Result<String> {
        let supervisor = self.paths.sockets.for_pod(id);
        let watch = request::Kind::Watch(Empty {});
        let answer = supervisor.begin(watch, RECOVERY_TIMEOUT).await;

        if let Ok((reply::Kind::Hello(hello), _)) = &answer
            && let Some(cgroup) = pod_cgroup_of_process(hello.pid, id)
        {
            return Ok(cgroup);
        }
        self.launcher.cgroup_for(id, "")
    }

    /// Sets a directory with a damaged record aside for the admin. A directory with no record was
    /// being created or removed, so it is deleted.
    fn clear_away(&self, dir: &Path, record: &Path, why: &anyhow::Error) -> Result<()> {
        if record.exists() {
            disk::set_aside(dir, &self.paths.directories.damaged, why);
            return Ok(());
        }
        tree::remove(dir)
    }
}

/// Returns a request to stand in for a lost one. It has a host port because the portmap plugin
/// removes all of a pod's rules, but only if it is told of some port.
fn placeholder_config() -> PodConfig {
    let port = Port {
        host_port: 1,
        container_port: 1,
        protocol: "tcp".into(),
        host_ip: String::new(),
    };
    PodConfig {
        ports: vec![port],
        ..PodConfig::default()
    }
}

/// Returns the nearest cgroup, at or above that of the process, whose name has the pod's ID in it.
fn pod_cgroup_of_process(pid: i32, pod_id: &str) -> Option<String> {
    let membership = std::fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    for line in membership.lines() {
        // Each line has the form `hierarchy:controllers:path`.
        let Some(path) = line.splitn(3, ':').nth(2) else {
            continue;
        };
        for dir in Path::new(path).ancestors() {
            if disk::name(dir).contains(pod_id) {
                return Some(disk::to_text(dir));
            }
        }
    }
    None
}
