//! Gets rid of the pods and apps whose records are missing or malformed.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Error, Result};
use linux::cgroup::Cgroup;
use nix::libc::SIGKILL;
use oci_spec::runtime::Spec;
use protocol::error::OrAbsent;
use protocol::{Empty, Signal, bundle, reply, request};

use super::{RECOVERY_TIMEOUT, Recovery};
use crate::network::{Attachment, namespace};
use crate::pod::record::{AppRecord, Phase, PodRecord, Progress, Stored};
use crate::pod::{Pod, PodLifecycle, paths};
use crate::request::{PodConfig, Port};
use crate::support::backoff::Backoff;
use crate::support::{blocking, disk, id, tree};

impl Recovery {
    /// Kills an app that has no sound record, and clears its bundle away. The app will not be
    /// listed, so nobody could stop it later.
    pub(super) async fn discard_app(&self, pod: &Pod, id: String, why: Error) {
        // An app in a guest has no cgroup on the host, so ask the supervisor too. If the supervisor
        // is dead, so is that app.
        let supervisor = self.pods.paths.sockets.for_pod(&pod.id);
        let kill = request::Kind::Signal(Signal {
            app: id.clone(),
            signal: SIGKILL,
        });
        tokio::spawn(async move { supervisor.ask(kill).await });

        let cgroup = pod.app_cgroup(&id);
        if let Err(error) = blocking(move || cgroup.kill()).await {
            tracing::warn!("discard the app {id}: {error:#}");
            return;
        }
        let bundle = pod.apps_dir().join(&id);
        self.clear_away(AppRecord::path(&bundle), bundle, why).await;
    }

    /// Stops a pod that has a sound record but has lost its apps, and clears its directory away.
    pub(super) async fn discard_pod(self: Arc<Self>, pod: Arc<Pod>, why: Error) {
        let mut backoff = Backoff::for_reads();
        while let Err(error) = self.pods.stop(&pod).await {
            tracing::warn!("{error:#}; trying again");
            backoff.wait().await;
        }
        self.clear_away(PodRecord::path(&pod.dir), pod.dir.clone(), why)
            .await;
    }

    /// Stops a pod that has no sound record, as far as its ID alone allows, and clears its
    /// directory away.
    pub(super) async fn discard_unknown_pod(self: Arc<Self>, id: String, why: Error) {
        let mut backoff = Backoff::for_reads();
        while let Err(error) = self.stop_unknown_pod(&id).await {
            tracing::warn!("discard the pod {id}: {error:#}; trying again");
            backoff.wait().await;
        }
        let dir = self.pods.paths.pod_dir(&id);
        self.clear_away(PodRecord::path(&dir), dir, why).await;
    }

    async fn stop_unknown_pod(&self, id: &str) -> Result<()> {
        let pods = self.pods.clone();
        let pod_id = id.to_owned();
        let [node_network, cli_network] =
            blocking(move || possible_networks(&pods, &pod_id)).await?;

        // Make up a record, so that the pod can be stopped in the ordinary way.
        let cgroup = self.guess_cgroup(id).await?;
        let record = PodRecord {
            created_at: 0,
            boot_id: String::new(),
            selinux_level: None,
            flavour: Default::default(),
            cgroup,
            // The apps may have either layout, and this one's clean-up covers both.
            flat_cgroups: true,
            progress: Progress {
                phase: Phase::Creating,
                network: node_network,
            },
            config: Stored::store(&placeholder_config()),
            supervisor: None,
            resized: None,
        };
        let pod = self.pods.pod_from(id.to_owned(), record);
        self.pods.stop(&pod).await?;

        // The pod may have been on either of the two networks, so leave the CLI's as well.
        if let Some(attachment) = cli_network {
            self.pods.deps.cni.detach(&attachment).await?;
        }
        let pin = namespace::pin_path(id);
        blocking(move || namespace::remove(&pin)).await
    }

    /// Returns the cgroup of a pod that has no record. A live supervisor is inside that cgroup.
    /// Without one, the pod's cgroup is beside those of its apps if they are flat. Otherwise this
    /// returns the cgroup that the pod would have if it named no parent.
    async fn guess_cgroup(&self, id: &str) -> Result<String> {
        let supervisor = self.pods.paths.sockets.for_pod(id);
        let watch = request::Kind::Watch(Empty {});
        let answer = supervisor.begin(watch, RECOVERY_TIMEOUT).await;

        if let Ok((reply::Kind::Hello(hello), _)) = &answer
            && let Some(cgroup) = pod_cgroup_of_process(hello.pid, id)
        {
            return Ok(cgroup);
        }
        let [current, of_first_release] = self.pods.deps.launcher.possible_cgroups(id, "")?;
        let pod_dir = self.pods.paths.pod_dir(id);
        if let Some(parent) = blocking(move || Ok(parent_of_flat_cgroups(&pod_dir))).await? {
            return Ok(disk::to_text(&parent.join(disk::name(Path::new(&current)))));
        }
        if Cgroup::new(self.pods.paths.hierarchies.clone(), &of_first_release).exists() {
            return Ok(of_first_release);
        }
        Ok(current)
    }

    /// Sets a directory with a damaged record aside for the admin. A directory with no record was
    /// being created or removed, so it is deleted.
    async fn clear_away(&self, record: PathBuf, dir: PathBuf, why: Error) {
        let damaged_dir = self.pods.paths.directories.damaged.clone();
        let cleared = blocking(move || {
            if is_surely_absent(&record) {
                return tree::remove(&dir);
            }
            disk::set_aside(&dir, &damaged_dir, &why);
            Ok(())
        });
        if let Err(error) = cleared.await {
            tracing::warn!("{error:#}");
        }
    }
}

fn is_surely_absent(path: &Path) -> bool {
    matches!(path.symlink_metadata().or_absent(), Ok(None))
}

/// Returns what the attachment of a pod without a record would be on the node's network, and on the
/// CLI's. A network on which the pod cannot be is `None`. This blocks.
fn possible_networks(pods: &PodLifecycle, id: &str) -> Result<[Option<Attachment>; 2]> {
    let record = PodRecord::path(&pods.paths.pod_dir(id));
    if is_surely_absent(&record) && is_surely_absent(&namespace::pin_path(id)) {
        return Ok([None, None]);
    }

    let plan = |on_cli_network| {
        let config = PodConfig {
            on_cli_network,
            ..placeholder_config()
        };
        match pods.plan_network(id, &config) {
            Ok(attachment) => Ok(Some(attachment)),
            Err(error) if disk::may_pass(&error) => Err(error),
            Err(_not_configured) => Ok(None),
        }
    };
    Ok([plan(false)?, plan(true)?])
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

/// Returns the cgroup that has the apps of a pod with the flat layout, as their specs tell it.
fn parent_of_flat_cgroups(pod_dir: &Path) -> Option<PathBuf> {
    let bundles = disk::list(&paths::apps_dir(pod_dir)).ok()?;
    let mut specs = bundles
        .iter()
        .map(|dir| Spec::load(dir.join(bundle::CONFIG)));
    let spec = specs.find_map(Result::ok)?;
    let parent = spec.linux().as_ref()?.cgroups_path().as_ref()?.parent()?;
    let is_nested = disk::name(parent).contains(id::short(disk::name(pod_dir)));
    (!is_nested).then(|| parent.into())
}

/// Returns the nearest cgroup, at or above that of the process, that is named after the pod.
fn pod_cgroup_of_process(pid: i32, pod_id: &str) -> Option<String> {
    let membership = std::fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    let name = format!("nacelle-{}", id::short(pod_id));
    for line in membership.lines() {
        // Each line has the form `hierarchy:controllers:path`.
        let Some(path) = line.splitn(3, ':').nth(2) else {
            continue;
        };
        for dir in Path::new(path).ancestors() {
            if disk::name(dir).starts_with(&name) {
                return Some(disk::to_text(dir));
            }
        }
    }
    None
}
