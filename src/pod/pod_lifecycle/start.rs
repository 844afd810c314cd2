//! Starts a pod.
//!
//! The request is checked first. Then the supervisor is launched, while the pod's record is written
//! and its network is set up. The supervisor is told to initialise the pod once it has the network
//! that it needs: nacelle's own ns engine needs only the namespace, and so works beside the CNI
//! plugins. If any of these steps fails, the pod is removed in the ordinary way.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use protocol::{Empty, Hello, SharedPaths, Sysctl, Sysctls, bail_with_code, reply, request};
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::Instrument;

use super::PodLifecycle;
use super::files::Files;
use super::plan::{Plan, Setup};
use crate::flavour::{Feature, Flavour};
use crate::launch::Job;
use crate::pod::client::SLOW_REQUEST_TIMEOUT;
use crate::pod::pod::SupervisorInfo;
use crate::pod::record::Phase;
use crate::pod::state::{Lifecycle, Transition};
use crate::pod::{Change, Pod, journal};
use crate::request::{PodConfig, Scope};
use crate::support::{blocking, disk, step};

/// How far the set-up of a pod's network has got. The pod's record is on disk before it begins.
#[derive(PartialEq, PartialOrd)]
enum Network {
    Missing,
    HasNamespace,
    Connected,
}

impl PodLifecycle {
    /// Starts a pod. Repeating the request for a pod that is running returns that pod.
    pub async fn run(self: &Arc<Self>, config: PodConfig) -> Result<Arc<Pod>> {
        journal::tag_call_with_pod(&config.name);
        let action = format!("run pod {}", config.name);
        self.find_or_start(config).await.context(action)
    }

    async fn find_or_start(self: &Arc<Self>, config: PodConfig) -> Result<Arc<Pod>> {
        let _name_lock = self.names.lock(config.name.clone()).await;
        let _ports_lock = self.lock_ports(&config).await;
        let lifecycle = self.clone();
        let (pod, setup) = match blocking(move || lifecycle.plan(config)).await? {
            Plan::Existing(pod) => return Ok(pod),
            Plan::New(pod, setup) => (pod, *setup),
        };

        let starting = self.deps.index.mark_starting(&pod);
        if let Err(error) = self.bring_up(&pod, setup).await {
            self.roll_back(&pod).await;
            return Err(error);
        }
        drop(starting);
        pod.apply(Transition::StartFinished);
        Ok(pod)
    }

    /// Creates the pod, records that it has started, and lists it. After an error, the caller must
    /// roll back.
    pub(super) async fn bring_up(self: &Arc<Self>, pod: &Arc<Pod>, setup: Setup) -> Result<()> {
        let Setup {
            flavour,
            files,
            sysctls,
        } = setup;
        // A pod that is started again is on record as created. The next daemon would take it for
        // whole if its supervisor had been set up, so that must come last.
        let may_overlap = pod.state().lifecycle == Lifecycle::Creating
            && flavour.executable.is_none()
            && flavour.info.has(Feature::HostKernel)
            && pod.network().is_some();
        // The sysctls follow CNI ADD, since they may name its interfaces or override its settings.
        let (sysctls, late_sysctls) = if may_overlap {
            (Vec::new(), sysctls)
        } else {
            (sysctls, Vec::new())
        };

        let (progress, mut reached) = watch::channel(Network::Missing);
        let network = async move {
            write_directory(pod, files)
                .instrument(step("write the record"))
                .await?;
            let set_up = self.set_up_network(pod, &progress);
            set_up.instrument(step("set up the network")).await
        };
        // The launch need not wait for the record, because a supervisor that has not been sent
        // `Init` exits as soon as the daemon has gone.
        let supervisor = async {
            let launch = self.launch_supervisor(pod, flavour.executable.as_deref());
            let launched = launch.instrument(step("launch the supervisor")).await;
            let hello = launched.inspect_err(|_| {
                pod.apply(Transition::SupervisorEnded);
            })?;

            let needed = if may_overlap {
                Network::HasNamespace
            } else {
                Network::Connected
            };
            if reached
                .wait_for(|network| *network >= needed)
                .await
                .is_err()
            {
                // The other half has failed, and has the error.
                return Ok(());
            }
            let set_up = self.initialise(pod, hello, flavour, sysctls);
            set_up.instrument(step("set up the pod")).await
        };

        // Both run to their end even if one fails, so that the rollback cannot overtake the other.
        let (network, supervisor) = tokio::join!(network, supervisor);
        supervisor?;
        network?;
        if !late_sysctls.is_empty() {
            let request = request::Kind::SetSysctls(Sysctls {
                sysctls: late_sysctls,
            });
            pod.socket.ask(request).await?;
        }

        let _no_new_plugins = self.deps.plugins.hold_new_plugins_back().await;
        self.announce_start(pod).await?;
        let mut record = pod.record();
        record.progress.phase = Phase::Created;
        let dir = pod.dir.clone();
        blocking(move || record.write(&dir)).await?;
        self.deps.index.insert_pod(pod);
        Ok(())
    }

    /// Sets up the pod's network, and announces each step.
    async fn set_up_network(&self, pod: &Pod, progress: &watch::Sender<Network>) -> Result<()> {
        self.create_network_namespace(pod).await?;
        progress.send_replace(Network::HasNamespace);
        self.connect_network(pod).await?;
        progress.send_replace(Network::Connected);
        Ok(())
    }

    /// Has the supervisor set the pod up, and notes what it says of itself.
    async fn initialise(
        &self,
        pod: &Pod,
        hello: Hello,
        flavour: Flavour,
        sysctls: Vec<Sysctl>,
    ) -> Result<()> {
        let boot_timeout = flavour.boot_timeout();
        let message = self.init_message(pod, flavour, sysctls);
        let shared_paths = send_init(pod, message, boot_timeout).await?;
        pod.supervisor_info.get_or_init(|| SupervisorInfo {
            capabilities: hello.capabilities,
            shared_paths,
        });
        Ok(())
    }

    /// Removes a pod that failed to start. If that fails too, the pod is listed as not ready, so
    /// that kubelet tries the removal again.
    async fn roll_back(&self, pod: &Arc<Pod>) {
        if let Err(error) = self.remove(pod).await {
            tracing::warn!("{error:#}");
            self.deps.index.insert_pod(pod);
            pod.publish_event(Change::Created);
        }
    }

    /// Launches the pod's supervisor, starts the task that watches it, and returns its hello.
    async fn launch_supervisor(
        self: &Arc<Self>,
        pod: &Arc<Pod>,
        executable: Option<&Path>,
    ) -> Result<Hello> {
        // The daemon makes the socket and connects before the supervisor exists, so it never has
        // to poll.
        let listener = pod.socket.listen()?;
        let watch = pod.socket.connect(request::Kind::Watch(Empty {})).await?;
        let mut watch = watch.context("the supervisor's socket was removed")?;

        let job = Job {
            executable,
            pod_id: &pod.id,
            description: format!("Pod {}", pod.config.name),
            cgroup: &pod.cgroup_path,
            pod_dir: &pod.dir,
            listener,
        };
        self.deps.launcher.launch(job).await?;

        let first_reply = match timeout(SLOW_REQUEST_TIMEOUT, watch.replies.next()).await {
            Ok(reply) => reply?,
            Err(_timed_out) => None,
        };
        let hello = match first_reply {
            // A later version will do, because it only adds to the first.
            Some(reply::Kind::Hello(hello)) if hello.version >= protocol::VERSION => hello,
            Some(_) => bail_with_code!(
                FailedPrecondition,
                "its stage1 does not speak version {} of the protocol",
                protocol::VERSION
            ),
            None => bail!(
                "its supervisor did not start; see {}",
                self.deps.launcher.log_hint(&pod.cgroup_path)
            ),
        };

        pod.apply(Transition::SupervisorAnswered { pid: hello.pid });
        tokio::spawn(self.clone().watch(pod.clone(), watch));
        Ok(hello)
    }

    /// Builds the message that tells a new supervisor how to set up its pod.
    fn init_message(&self, pod: &Pod, flavour: Flavour, sysctls: Vec<Sysctl>) -> protocol::Pod {
        let config = &pod.config;
        let network_namespace = match pod.network() {
            Some(network) => disk::to_text(&network.namespace()),
            None => String::new(),
        };
        let users = config.namespaces.users.map(|map| protocol::IdMap {
            uid: map.uids.host,
            gid: map.gids.host,
        });
        let selinux = &self.deps.bundles.selinux;
        let mount_label = selinux.files_label(pod.selinux_level.as_deref());

        protocol::Pod {
            hierarchies: self.paths.hierarchies.to_vec(),
            cgroup: pod.cgroup_path.clone(),
            supervisor_cgroup: pod.id.clone(),
            network_namespace,
            hostname: config.hostname.clone(),
            users,
            options: flavour.options,
            memory_limit: config.resources.memory.try_into().unwrap_or(0),
            millicpus: config.resources.millicpus(),
            counters_dir: disk::to_text(&pod.counters_dir),
            host_ipc: !config.has_own_ipc(),
            share_pid: config.namespaces.pid == Scope::Pod,
            sysctls,
            mount_label: mount_label.unwrap_or_default(),
        }
    }
}

/// Sends `Init`, and returns the paths that the supervisor reports.
async fn send_init(
    pod: &Pod,
    message: protocol::Pod,
    boot_timeout: Duration,
) -> Result<SharedPaths> {
    let time_allowed = SLOW_REQUEST_TIMEOUT.saturating_add(boot_timeout);
    let init = request::Kind::Init(message);
    let (first_reply, mut call) = pod.socket.begin(init, time_allowed).await?;
    let reply::Kind::SharedPaths(paths) = first_reply else {
        return Ok(SharedPaths::default());
    };

    timeout(time_allowed, call.replies.expect())
        .await
        .context("wait for the supervisor to set the pod up")??;
    Ok(paths)
}

/// Creates the pod's directory, with its files for `/etc` and its record.
async fn write_directory(pod: &Pod, files: Files) -> Result<()> {
    let dir = pod.dir.clone();
    let apps_dir = pod.apps_dir();
    let record = pod.record();
    let written = blocking(move || {
        std::fs::create_dir_all(&apps_dir).with_context(|| format!("create {}", dir.display()))?;
        files.write(&dir)?;
        record.write(&dir)?;
        disk::sync_parent(&dir).with_context(|| format!("sync the parent of {}", dir.display()))
    })
    .await;

    if written.is_err() {
        // The rollback must skip CNI DEL. There is no ADD to undo, and no record from which
        // another daemon could finish a DEL.
        pod.set_network(None);
    }
    written
}
