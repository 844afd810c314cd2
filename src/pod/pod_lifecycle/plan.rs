//! Checks a request for a pod, and works out the pod. Nothing is created here.

use std::sync::Arc;

use anyhow::{Context, Result};
use linux::cgroup::Cgroup;
use protocol::error::{Code, ContextWithCode};
use protocol::{Sysctl, bail_with_code, error_with_code};

use super::PodLifecycle;
use super::files::Files;
use crate::bundle::{check_flavour, sysctl, unprivileged};
use crate::flavour::{Feature, Flavour};
use crate::pod::Pod;
use crate::pod::record::{Phase, PodRecord, Progress, Stored};
use crate::request::PodConfig;
use crate::support::{disk, id};

/// Whether a request names a pod that is running already, or needs a new one.
pub(super) enum Plan {
    /// An earlier request has started this same pod.
    Existing(Arc<Pod>),
    New(Arc<Pod>, Box<Setup>),
}

/// What is needed only while a pod starts.
pub(super) struct Setup {
    pub flavour: Flavour,
    pub files: Files,
    pub sysctls: Vec<Sysctl>,
}

impl PodLifecycle {
    /// Checks a request, and works out the pod for it. Nothing is created yet. This reads the
    /// node's configuration files, so it blocks.
    pub(super) fn plan(&self, mut config: PodConfig) -> Result<Plan> {
        let flavour = self.deps.flavours.find(&config.handler)?;
        check_flavour::pod(&mut config, &flavour.info)?;

        if let Some(pod) = self.deps.index.pod_named(&config.name) {
            if config.by_cli && pod.config.by_cli {
                return Err(name_is_taken(&pod));
            }
            if pod.is_ready() && pod.config == config {
                return Ok(Plan::Existing(pod));
            }
            bail_with_code!(AlreadyExists, "its name is reserved for {}", pod.id);
        }
        self.check_not_running_unread(&config)?;

        let id = id::random()?;
        if config.by_cli {
            config.log_directory = disk::to_text(&self.paths.pod_dir(&id).join("logs"));
        }
        let (record, setup) = self.prepare(&id, &config, flavour)?;
        Ok(Plan::New(self.pod_from(id, record), Box::new(setup)))
    }

    /// Checks that a pod can run here, and works out its record and what its start needs.
    pub(super) fn prepare(
        &self,
        id: &str,
        config: &PodConfig,
        flavour: Flavour,
    ) -> Result<(PodRecord, Setup)> {
        self.check_request(config, &flavour)?;
        self.check_ports(config)?;
        let sysctls = sysctl::for_pod(config)?;
        let files = Files::for_pod(config, self.deps.cni.resolv_conf())?;
        let record = self.new_record(id, config, &flavour)?;

        let setup = Setup {
            flavour,
            files,
            sysctls,
        };
        Ok((record, setup))
    }

    /// Refuses a pod that is running already under a record that has not been read. kubelet takes
    /// such a pod for missing, and would start a second copy on the same volumes.
    ///
    /// The unread pod's name is not known. But kubelet gives each pod a cgroup named after its UID,
    /// and the unread pod would have its own cgroup in there.
    fn check_not_running_unread(&self, config: &PodConfig) -> Result<()> {
        let uid = &config.name.uid;
        let parent = &config.cgroup_parent;
        // A slice's name has underscores for the dashes of the UID.
        if uid.is_empty() || !parent.replace('_', "-").contains(uid) {
            return Ok(());
        }

        let unread = self.deps.index.unread();
        for id in unread.pod_ids() {
            for path in self.deps.launcher.possible_cgroups(&id, parent)? {
                let cgroup = Cgroup::new(self.paths.hierarchies.clone(), &path);
                if !cgroup.members()?.is_empty() {
                    unread.check_pod(&id).context("it is running already")?;
                }
            }
        }
        Ok(())
    }

    /// Refuses a pod that this node cannot run.
    fn check_request(&self, config: &PodConfig, flavour: &Flavour) -> Result<()> {
        flavour
            .check()
            .context_with_code(Code::FailedPrecondition, || {
                format!("the flavour {} cannot run here", flavour.info.name)
            })?;
        unprivileged::check_pod(config)?;

        if config.namespaces.users.is_some()
            && let Err(why) = &self.deps.user_namespaces
        {
            bail_with_code!(
                FailedPrecondition,
                "this node cannot give it a user namespace: {why:#}"
            );
        }
        if config.is_isolated && !config.ports.is_empty() {
            bail_with_code!(InvalidArgument, "an isolated pod cannot have a host port");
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

    /// Chooses a new pod's network, SELinux level and cgroup.
    fn new_record(&self, id: &str, config: &PodConfig, flavour: &Flavour) -> Result<PodRecord> {
        let network = if config.has_own_network() {
            Some(self.plan_network(id, config)?)
        } else {
            None
        };
        // The host's labels mean nothing to a guest's kernel, which would refuse to mount with one.
        let selinux_level = if flavour.info.has(Feature::HostKernel) {
            self.deps.bundles.selinux.level_for(&config.selinux, id)
        } else {
            None
        };

        Ok(PodRecord {
            created_at: protocol::now(),
            boot_id: self.boot_id.clone(),
            cgroup: self.deps.launcher.cgroup_for(id, &config.cgroup_parent)?,
            flat_cgroups: self.deps.cgroup_layout.is_flat_for(config, &flavour.info),
            selinux_level,
            flavour: Stored::store(&flavour.info),
            config: Stored::store(config),
            progress: Progress {
                phase: Phase::Creating,
                network,
            },
            supervisor: None,
            resized: None,
        })
    }
}

/// Returns the error for a name that one of the command line's pods has.
fn name_is_taken(pod: &Pod) -> anyhow::Error {
    let name = &pod.config.name.name;
    let (state, verb) = if pod.is_ready() {
        ("running", "restart")
    } else {
        ("stopped", "start")
    };
    error_with_code!(
        AlreadyExists,
        "a pod of that name is {state}; run it again with `nacelle {verb} {name}`, or remove it \
         with `nacelle rm {name}`"
    )
}
