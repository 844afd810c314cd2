//! Starting a pod.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, anyhow};
use protocol::error::{Code, ContextWithCode};
use protocol::{Empty, Sysctl, bail_with_code, reply, request};

use super::client::{Call, EVENTUALLY};
use super::files::Files;
use super::pod::{Phase, Progress, RECORD, Record};
use super::{Change, Pod, Pods, users};
use crate::bundle::{fit, sysctl, unprivileged};
use crate::flavour::Flavour;
use crate::launch::Job;
use crate::network::{Attachment, PodFacts, namespace};
use crate::request::{PodConfig, Scope};
use crate::support::{blocking, disk, id};

impl Pods {
    /// Asking again for a pod that is running returns that pod.
    pub async fn run(self: &Arc<Self>, mut config: PodConfig) -> Result<Arc<Pod>> {
        let action = format!("run pod {}", config.name);
        let flavour = self
            .flavours
            .find(&config.handler)
            .and_then(|it| fit::pod(&mut config, &it.traits).map(|()| it))
            .with_context(|| action.clone())?;
        let _naming = self.pod_names.lock(config.name.clone()).await;
        let namesake = self
            .index
            .read()
            .pods
            .values()
            .find(|pod| pod.config.name == config.name)
            .cloned();
        match namesake {
            Some(pod) if pod.is_ready() && pod.config == config => Ok(pod),
            Some(pod) => Err(protocol::error_with_code!(
                AlreadyExists,
                "{action}: its name is reserved for {}",
                pod.id
            )),
            None => self.create(config, flavour).await.context(action),
        }
    }

    async fn create(self: &Arc<Self>, mut config: PodConfig, flavour: Flavour) -> Result<Arc<Pod>> {
        flavour
            .check()
            .context_with_code(Code::FailedPrecondition, || {
                format!("the flavour {} cannot run here", flavour.traits.name)
            })?;
        unprivileged::check_pod(&config)?;
        if let Some(Err(why)) = config.namespaces.users.map(|_| &self.user_namespaces) {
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
        let (id, sysctls, files) = (
            id::random()?,
            sysctl::for_pod(&config)?,
            Files::for_pod(&config, self.cni.resolv_conf())?,
        );
        if config.by_cli {
            config.log_directory =
                disk::to_text(&self.site.directories.pods.join(&id).join("logs"));
        }
        let network = config
            .has_own_network()
            .then(|| self.plan_network(&id, &config))
            .transpose()?;
        let is_taken = |level: &str| {
            self.index
                .read()
                .pods
                .values()
                .any(|pod| pod.selinux_level.as_deref() == Some(level))
        };
        let record = Record {
            flavour: flavour.traits.clone(),
            selinux_level: self.specs.selinux.level_for(&config.selinux, &id, is_taken),
            created_at: protocol::now(),
            boot_id: self.boot_id.clone(),
            cgroup: self.launcher.cgroup_for(&id, &config.cgroup_parent)?,
            config,
            progress: Progress {
                phase: Phase::Creating,
                network,
            },
        };
        let pod = Arc::new(Pod::new(&self.site, id, record));

        let outcome = self.bring_up(&pod, flavour, files, sysctls).await;
        if outcome.is_err() {
            let Err(error) = self.remove_pod(&pod).await else {
                return outcome.map(|()| pod);
            };
            // It is listed, not ready, so that kubelet has another go.
            tracing::warn!("{error:#}");
        }
        self.index.write().pods.insert(pod.id.clone(), pod.clone());
        self.announce(Change::Created, &pod, None);
        if outcome.is_ok() {
            pod.is_announced.store(true, Ordering::Relaxed);
            self.announce(Change::Started, &pod, None);
        }
        outcome.map(|()| pod)
    }

    pub(super) fn plan_network(&self, id: &str, config: &PodConfig) -> Result<Attachment> {
        self.cni.plan(
            config.on_cli_network,
            &PodFacts {
                id,
                namespace: &config.name.namespace,
                name: &config.name.name,
                uid: &config.name.uid,
                cgroup_parent: &config.cgroup_parent,
                annotations: &config.annotations,
                ports: &config.ports,
                dns: config.dns.as_ref().map(serde_json::to_value).transpose()?,
            },
        )
    }

    async fn bring_up(
        self: &Arc<Self>,
        pod: &Arc<Pod>,
        flavour: Flavour,
        files: Files,
        sysctls: Vec<Sysctl>,
    ) -> Result<()> {
        // The unit need not wait for the record: a supervisor that has no pod yet exits as soon as we have gone.
        let connect = async {
            self.record(pod, files).await?;
            self.connect_network(pod).await
        };
        // Neither is cut short when the other fails: the undo must not overtake them.
        let (connected, launched) =
            tokio::join!(connect, self.launch(pod, flavour.executable.as_deref()));
        launched.inspect_err(|_| pod.supervisor_gone.send_modify(|gone| *gone = true))?;
        connected?;

        let config = &pod.config;
        let init = protocol::Pod {
            hierarchies: self.site.hierarchies.to_vec(),
            cgroup: pod.cgroup_path.clone(),
            network_namespace: pod
                .network()
                .map(|network| disk::to_text(&network.namespace()))
                .unwrap_or_default(),
            hostname: config.hostname.clone(),
            users: config.namespaces.users.map(|map| protocol::IdMap {
                uid: map.uids.host,
                gid: map.gids.host,
            }),
            options: flavour.options,
            memory_limit: config.resources.memory.try_into().unwrap_or(0),
            millicpus: config.resources.millicpus(),
            counters_dir: disk::to_text(&pod.counters_dir),
            host_ipc: !config.has_own_ipc(),
            share_pid: config.namespaces.pid == Scope::Pod,
            sysctls,
            mount_label: self
                .specs
                .selinux
                .files_label(pod.selinux_level.as_deref())
                .unwrap_or_default(),
        };
        pod.stage1
            .begin(request::Kind::Init(init), EVENTUALLY)
            .await?;
        pod.progress.lock().phase = Phase::Created;
        pod.save().await
    }

    async fn record(&self, pod: &Pod, files: Files) -> Result<()> {
        let (dir, apps_dir, record) = (pod.dir.clone(), pod.apps_dir(), pod.record());
        let written = blocking(move || {
            std::fs::create_dir_all(&apps_dir)
                .with_context(|| format!("create {}", dir.display()))?;
            files.write(&dir)?;
            disk::save(&dir.join(RECORD), &record)?;
            disk::sync_parent(&dir).with_context(|| format!("sync the parent of {}", dir.display()))
        });
        // There is no ADD to undo then, and no record from which another daemon would finish a DEL.
        written
            .await
            .inspect_err(|_| pod.progress.lock().network = None)
    }

    async fn connect_network(&self, pod: &Pod) -> Result<()> {
        let Some(planned) = pod.network() else {
            return Ok(());
        };
        let (pin, id_maps) = (
            planned.namespace(),
            pod.config.namespaces.users.map(users::id_maps),
        );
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

    async fn launch(self: &Arc<Self>, pod: &Arc<Pod>, executable: Option<&Path>) -> Result<()> {
        let listener = pod.stage1.listen()?;
        let watch = pod.stage1.connect(request::Kind::Watch(Empty {})).await?;
        let mut watch: Call = watch.context("the supervisor's socket was removed")?;
        let description = format!("Pod {}", pod.config.name);
        self.launcher
            .launch(Job {
                executable,
                pod_id: &pod.id,
                description,
                cgroup: &pod.cgroup_path,
                pod_dir: &pod.dir,
                listener,
            })
            .await?;

        let hello = tokio::time::timeout(EVENTUALLY, watch.replies.next())
            .await
            .unwrap_or(Ok(None))?;
        let hello = hello.ok_or_else(|| {
            anyhow!(
                "its supervisor did not start; see {}",
                self.launcher.log_hint(&pod.id)
            )
        })?;
        // Later versions only add to the first, which is all that we ask for.
        if !matches!(&hello, reply::Kind::Hello(hello) if hello.version >= protocol::VERSION) {
            bail_with_code!(
                FailedPrecondition,
                "its stage1 does not speak version {} of the protocol",
                protocol::VERSION
            );
        }
        self.hear(pod, hello);
        tokio::spawn(self.clone().watch(pod.clone(), watch));
        Ok(())
    }
}
