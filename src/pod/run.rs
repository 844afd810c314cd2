//! Starts a pod.
//!
//! The request is checked first. Then the supervisor is launched, while the pod's record is written
//! and its network is set up. Last, the supervisor is told to initialise the pod. If any of these
//! steps fails, the pod is removed in the ordinary way.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, bail};
use protocol::error::{Code, ContextWithCode};
use protocol::{Empty, Sysctl, bail_with_code, error_with_code, reply, request};
use tokio::time::timeout;

use super::client::SLOW_REQUEST_TIMEOUT;
use super::files::Files;
use super::pod::{Phase, Progress, RECORD, Record};
use super::{Change, Pod, Pods, users};
use crate::bundle::{check_flavour, sysctl, unprivileged};
use crate::flavour::Flavour;
use crate::launch::Job;
use crate::network::{Attachment, PodFacts, namespace};
use crate::request::{PodConfig, PodName, Scope};
use crate::support::{blocking, disk, id};

impl Pods {
    /// Starts a pod. Repeating the request for a pod that is running returns that pod.
    pub async fn run(self: &Arc<Self>, mut config: PodConfig) -> Result<Arc<Pod>> {
        let action = format!("run pod {}", config.name);
        let flavour = self
            .choose_flavour(&mut config)
            .with_context(|| action.clone())?;

        let _name_lock = self.pod_names.lock(config.name.clone()).await;
        match self.pod_named(&config.name) {
            Some(pod) if pod.is_ready() && pod.config == config => Ok(pod),
            Some(pod) => Err(error_with_code!(
                AlreadyExists,
                "{action}: its name is reserved for {}",
                pod.id
            )),
            None => self.create(config, flavour).await.context(action),
        }
    }

    /// Finds the flavour that the request names, and fits the request to what it supports.
    fn choose_flavour(&self, config: &mut PodConfig) -> Result<Flavour> {
        let flavour = self.flavours.find(&config.handler)?;
        check_flavour::pod(config, &flavour.traits)?;
        Ok(flavour)
    }

    fn pod_named(&self, name: &PodName) -> Option<Arc<Pod>> {
        let index = self.index.read();
        index
            .pods
            .values()
            .find(|pod| pod.config.name == *name)
            .cloned()
    }

    /// Creates and starts a new pod. The caller holds the lock on its name.
    async fn create(self: &Arc<Self>, mut config: PodConfig, flavour: Flavour) -> Result<Arc<Pod>> {
        self.check_request(&config, &flavour)?;

        let id = id::random()?;
        let sysctls = sysctl::for_pod(&config)?;
        let files = Files::for_pod(&config, self.cni.resolv_conf())?;
        if config.by_cli {
            let logs = self.paths.directories.pods.join(&id).join("logs");
            config.log_directory = disk::to_text(&logs);
        }
        let record = self.new_record(&id, config, &flavour)?;
        let pod = Arc::new(Pod::new(&self.paths, id, record));

        if let Err(error) = self.bring_up(&pod, flavour, files, sysctls).await {
            self.roll_back(&pod).await;
            return Err(error);
        }

        self.insert_pod(&pod);
        self.publish_event(Change::Created, &pod, None);
        pod.owes_stop_event.store(true, Ordering::Relaxed);
        self.publish_event(Change::Started, &pod, None);
        Ok(pod)
    }

    /// Refuses a pod that this node cannot run.
    fn check_request(&self, config: &PodConfig, flavour: &Flavour) -> Result<()> {
        flavour
            .check()
            .context_with_code(Code::FailedPrecondition, || {
                format!("the flavour {} cannot run here", flavour.traits.name)
            })?;
        unprivileged::check_pod(config)?;

        if config.namespaces.users.is_some()
            && let Err(why) = &self.user_namespaces
        {
            bail_with_code!(
                FailedPrecondition,
                "this node cannot give it a user namespace: {why:#}"
            );
        }
        if !config.log_directory.is_empty() && !config.log_directory.starts_with('/') {
            bail_with_code!(
                InvalidArgument,
                "the log directory {:?} is not absolute",
                config.log_directory
            );
        }
        Ok(())
    }

    /// Chooses a new pod's network, SELinux level and cgroup. Nothing is created yet.
    fn new_record(&self, id: &str, config: PodConfig, flavour: &Flavour) -> Result<Record> {
        let network = if config.has_own_network() {
            Some(self.plan_network(id, &config)?)
        } else {
            None
        };
        let selinux_level = self
            .specs
            .selinux
            .level_for(&config.selinux, id, |level| self.is_level_taken(level));

        Ok(Record {
            flavour: flavour.traits.clone(),
            selinux_level,
            created_at: protocol::now(),
            boot_id: self.boot_id.clone(),
            cgroup: self.launcher.cgroup_for(id, &config.cgroup_parent)?,
            config,
            progress: Progress {
                phase: Phase::Creating,
                network,
            },
        })
    }

    /// Returns whether a listed pod has this SELinux level.
    fn is_level_taken(&self, level: &str) -> bool {
        let index = self.index.read();
        index
            .pods
            .values()
            .any(|pod| pod.selinux_level.as_deref() == Some(level))
    }

    /// Works out what the CNI plugins will be told about a pod, without running them.
    pub(super) fn plan_network(&self, id: &str, config: &PodConfig) -> Result<Attachment> {
        let dns = match &config.dns {
            Some(dns) => Some(serde_json::to_value(dns)?),
            None => None,
        };
        let facts = PodFacts {
            id,
            namespace: &config.name.namespace,
            name: &config.name.name,
            uid: &config.name.uid,
            cgroup_parent: &config.cgroup_parent,
            annotations: &config.annotations,
            ports: &config.ports,
            dns,
        };
        self.cni.plan(config.on_cli_network, &facts)
    }

    /// Takes a pod from nothing to the `Created` phase. After an error, the caller must roll back.
    async fn bring_up(
        self: &Arc<Self>,
        pod: &Arc<Pod>,
        flavour: Flavour,
        files: Files,
        sysctls: Vec<Sysctl>,
    ) -> Result<()> {
        // The launch need not wait for the record, because a supervisor that has no pod yet exits
        // as soon as the daemon has gone.
        let connect = async {
            write_directory(pod, files).await?;
            self.connect_network(pod).await
        };
        let launch = self.launch_supervisor(pod, flavour.executable.as_deref());

        // Both run to their end even if one fails, so that the rollback cannot overtake the other.
        let (connected, launched) = tokio::join!(connect, launch);
        if let Err(error) = launched {
            pod.supervisor_gone.send_modify(|gone| *gone = true);
            return Err(error);
        }
        connected?;

        let init = request::Kind::Init(self.init_message(pod, flavour, sysctls));
        pod.stage1.begin(init, SLOW_REQUEST_TIMEOUT).await?;

        pod.progress.lock().phase = Phase::Created;
        pod.save().await
    }

    /// Removes a pod that failed to start. If that fails too, the pod is listed as not ready, so
    /// that kubelet tries the removal again.
    async fn roll_back(&self, pod: &Arc<Pod>) {
        if let Err(error) = self.remove_pod(pod).await {
            tracing::warn!("{error:#}");
            self.insert_pod(pod);
            self.publish_event(Change::Created, pod, None);
        }
    }

    /// Creates the pod's network namespace, runs CNI ADD, and opens the pod's host ports.
    async fn connect_network(&self, pod: &Pod) -> Result<()> {
        let Some(planned) = pod.network() else {
            return Ok(());
        };

        let pin = planned.namespace();
        let id_maps = pod.config.namespaces.users.map(users::id_maps);
        blocking(move || namespace::create(&pin, id_maps)).await?;

        let attached = self
            .cni
            .attach(planned)
            .await
            .context("set up the network")?;
        pod.progress.lock().network = Some(attached);

        if pod.config.ports.is_empty() {
            return Ok(());
        }
        self.cni
            .open_host_ports(vec![(pod.id.clone(), pod.config.ports.clone())])
            .await
    }

    /// Launches the pod's supervisor, waits for its hello, and starts the task that watches it.
    async fn launch_supervisor(
        self: &Arc<Self>,
        pod: &Arc<Pod>,
        executable: Option<&Path>,
    ) -> Result<()> {
        // The daemon makes the socket and connects before the supervisor exists, so it never has
        // to poll.
        let listener = pod.stage1.listen()?;
        let watch = pod.stage1.connect(request::Kind::Watch(Empty {})).await?;
        let mut watch = watch.context("the supervisor's socket was removed")?;

        let job = Job {
            executable,
            pod_id: &pod.id,
            description: format!("Pod {}", pod.config.name),
            cgroup: &pod.cgroup_path,
            pod_dir: &pod.dir,
            listener,
        };
        self.launcher.launch(job).await?;

        let first_reply = match timeout(SLOW_REQUEST_TIMEOUT, watch.replies.next()).await {
            Ok(reply) => reply?,
            Err(_timed_out) => None,
        };
        let Some(hello) = first_reply else {
            bail!(
                "its supervisor did not start; see {}",
                self.launcher.log_hint(&pod.id)
            );
        };
        // A later version will do, because it only adds to the first, which is all that we use.
        if !matches!(&hello, reply::Kind::Hello(hello) if hello.version >= protocol::VERSION) {
            bail_with_code!(
                FailedPrecondition,
                "its stage1 does not speak version {} of the protocol",
                protocol::VERSION
            );
        }

        self.handle_reply(pod, hello);
        tokio::spawn(self.clone().watch(pod.clone(), watch));
        Ok(())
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
        let mount_label = self.specs.selinux.files_label(pod.selinux_level.as_deref());

        protocol::Pod {
            hierarchies: self.paths.hierarchies.to_vec(),
            cgroup: pod.cgroup_path.clone(),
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

/// Creates the pod's directory, with its files for `/etc` and its record.
async fn write_directory(pod: &Pod, files: Files) -> Result<()> {
    let dir = pod.dir.clone();
    let apps_dir = pod.apps_dir();
    let record = pod.record();
    let written = blocking(move || {
        std::fs::create_dir_all(&apps_dir).with_context(|| format!("create {}", dir.display()))?;
        files.write(&dir)?;
        disk::save(&dir.join(RECORD), &record)?;
        disk::sync_parent(&dir).with_context(|| format!("sync the parent of {}", dir.display()))
    })
    .await;

    if written.is_err() {
        // The rollback must skip CNI DEL. There is no ADD to undo, and no record from which
        // another daemon could finish a DEL.
        pod.progress.lock().network = None;
    }
    written
}
