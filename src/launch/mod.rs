//! Starts a pod's stage1, in such a way that it needs nothing from the daemon afterwards.

mod binary;
mod direct;
mod systemd;

use std::os::unix::net::UnixListener;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use protocol::error::OrAbsent;
use protocol::{Hierarchy, bail_with_code};
use serde::{Deserialize, Serialize};
use tokio_util::sync::{CancellationToken, DropGuard};

use self::systemd::Systemd;
use crate::rootless::Rootless;
use crate::support::{disk, id};

/// The setting that chooses how supervisors are started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LauncherKind {
    /// systemd if it is running, else direct
    #[default]
    Auto,
    /// Each pod is a transient service
    Systemd,
    /// The daemon starts each supervisor itself
    Direct,
}

/// Starts each pod's stage1, as a systemd unit or directly.
pub struct Launcher {
    /// The read-only copy of `nacelle-stage1`.
    program: PathBuf,
    rootless: Option<Arc<Rootless>>,
    /// This is `None` if the daemon starts each stage1 itself.
    systemd: Option<Arc<Systemd>>,
}

/// What is needed to start one pod's stage1.
pub struct Job<'a> {
    /// The flavour's own program. `None` stands for the built-in stage1.
    pub executable: Option<&'a Path>,
    pub pod_id: &'a str,
    /// The description of the systemd unit.
    pub description: String,
    /// What [`Launcher::cgroup_for`] returned.
    pub cgroup: &'a str,
    pub pod_dir: &'a Path,
    /// The socket that becomes the stage1's standard input. A connection made to it beforehand is
    /// served once the stage1 runs, and breaks if it never does, so nobody polls for either.
    pub listener: UnixListener,
}

impl Launcher {
    /// Chooses how to start pods, and mounts a copy of the stage1 below `bin_dir`.
    pub fn new(
        kind: LauncherKind,
        bin_dir: &Path,
        rootless: Option<Arc<Rootless>>,
    ) -> Result<Self> {
        let has_systemd = match &rootless {
            Some(rootless) => rootless.delegation.by_systemd,
            None => systemd::is_running(),
        };
        if kind == LauncherKind::Systemd && !has_systemd {
            bail_with_code!(
                FailedPrecondition,
                "systemd is not running; use --launcher direct"
            );
        }

        let systemd = if kind != LauncherKind::Direct && has_systemd {
            Some(Arc::new(Systemd::new(rootless.clone())))
        } else {
            None
        };
        Ok(Self {
            program: binary::install(bin_dir)?,
            rootless,
            systemd,
        })
    }

    /// Unmounts the copy of the stage1. No pod can be launched afterwards.
    pub fn remove_program(&self) -> Result<()> {
        binary::uninstall(&self.program)
    }

    /// Returns the hierarchies in which pods get cgroups.
    pub fn hierarchies(&self) -> Result<Vec<Hierarchy>> {
        match &self.rootless {
            Some(rootless) => Ok(vec![rootless.delegation.hierarchy.clone()]),
            None => linux::cgroup::mounted_hierarchies(),
        }
    }

    /// Returns true if each pod is a systemd unit.
    pub fn uses_systemd(&self) -> bool {
        self.systemd.is_some()
    }

    /// Returns the path of a new pod's cgroup, below the one that kubelet has made for it.
    ///
    /// Its name has only the short ID. cAdvisor takes a cgroup with a whole ID for a container's,
    /// and would count the pod's apps twice.
    pub fn cgroup_for(&self, pod_id: &str, parent: &str) -> Result<String> {
        self.named_cgroup(&format!("nacelle-{}", id::short(pod_id)), parent)
    }

    /// Returns the paths that the cgroup of a pod with no readable record may have. The first is
    /// this release's. The second is release 0.1.0's, which has the whole ID.
    pub fn possible_cgroups(&self, pod_id: &str, parent: &str) -> Result<[String; 2]> {
        Ok([
            self.cgroup_for(pod_id, parent)?,
            self.named_cgroup(&format!("nacelle-{pod_id}"), parent)?,
        ])
    }

    fn named_cgroup(&self, name: &str, parent: &str) -> Result<String> {
        let goes_up = Path::new(parent)
            .components()
            .any(|part| part == Component::ParentDir);
        if goes_up || parent.contains(char::is_control) {
            bail_with_code!(
                InvalidArgument,
                "the cgroup parent {parent:?} is not a plain path"
            );
        }

        let below = if self.uses_systemd() {
            systemd::cgroup_for(name, parent)?
        } else {
            direct::cgroup_for(name, parent)
        };
        Ok(format!("{}{below}", self.base_cgroup()))
    }

    /// Returns the cgroup that kubelet's paths start from.
    fn base_cgroup(&self) -> &str {
        match &self.rootless {
            Some(rootless) => rootless.delegation.cgroup.trim_end_matches('/'),
            None => "",
        }
    }

    /// Starts a stage1. It does not wait for the stage1 to be ready.
    pub async fn launch(&self, job: Job<'_>) -> Result<()> {
        let mut argv = match &self.rootless {
            Some(rootless) => rootless.command_prefix(),
            None => Vec::new(),
        };
        argv.push(disk::to_text(job.executable.unwrap_or(&self.program)));
        argv.push(disk::to_text(job.pod_dir));

        match &self.systemd {
            Some(systemd) => {
                let cgroup = &job.cgroup[self.base_cgroup().len()..];
                systemd.start(&argv, Job { cgroup, ..job }).await
            }
            None => direct::start(&argv, job),
        }
    }

    /// Has a child of the daemon moved into the slice for pulls, which gives way to pods. The caller
    /// keeps the guard until the child has ended. This does nothing unless the system's own systemd
    /// launches the pods, and only logs a failure.
    pub fn move_to_pulls_slice(&self, pid: u32) -> DropGuard {
        let ended = CancellationToken::new();
        let guard = ended.clone().drop_guard();
        if self.rootless.is_none()
            && let Some(systemd) = self.systemd.clone()
        {
            // The task outlives a pull that fails, so that the scope is always removed.
            tokio::spawn(async move {
                if let Err(error) = systemd.keep_in_pulls_slice(pid, ended).await {
                    tracing::warn!("{error:#}");
                }
            });
        }
        guard
    }

    /// Removes the parent of the pods that name none, and the slice for pulls. Both stay if another
    /// daemon's pods are in that parent.
    pub async fn remove_default_parents(&self) -> Result<()> {
        let cgroup = self.named_cgroup("any", "")?;
        let (parent, _) = cgroup.rsplit_once('/').unwrap_or_default();
        if parent == self.base_cgroup() {
            return Ok(());
        }

        let mut dirs = Vec::new();
        for hierarchy in self.hierarchies()? {
            let dir = Path::new(&hierarchy.mount_point).join(parent.trim_start_matches('/'));
            if disk::list(&dir)?.iter().any(|entry| entry.is_dir()) {
                return Ok(());
            }
            dirs.push(dir);
        }
        if let Some(systemd) = &self.systemd {
            systemd.stop_own_slices().await?;
        }
        for dir in dirs {
            std::fs::remove_dir(&dir)
                .or_absent()
                .with_context(|| format!("remove {}", dir.display()))?;
        }
        Ok(())
    }

    /// Has systemd forget the unit of the pod that has this cgroup, once its processes are gone.
    pub async fn release(&self, cgroup: &str) -> Result<()> {
        match &self.systemd {
            Some(systemd) => systemd.stop(systemd::unit_of(cgroup)).await,
            None => Ok(()),
        }
    }

    /// Returns true if process `pid` runs a different copy of the built-in stage1 than new pods do.
    pub fn is_older(&self, pid: i32) -> bool {
        let device = |path: &Path| rustix::fs::stat(path).ok().map(|stat| stat.st_dev);
        let running = PathBuf::from(format!("/proc/{pid}/exe"));
        let is_built_in = running
            .read_link()
            .is_ok_and(|target| target.file_name() == self.program.file_name());
        is_built_in && device(&running) != device(&self.program)
    }

    /// Tells a user where to read the messages of the stage1 that has this cgroup.
    pub fn log_hint(&self, cgroup: &str) -> String {
        if !self.uses_systemd() {
            return "the daemon's log".into();
        }
        let option = if self.rootless.is_some() {
            "--user-unit"
        } else {
            "-u"
        };
        format!("journalctl {option} {}", systemd::unit_of(cgroup))
    }
}
