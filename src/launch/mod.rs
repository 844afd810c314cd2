//! Starting a pod's stage1, so that it owes the daemon nothing afterwards.

mod binary;
mod direct;
mod systemd;

use std::os::unix::net::UnixListener;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use protocol::{Hierarchy, bail_with_code};
use serde::{Deserialize, Serialize};

use self::systemd::Systemd;
use crate::rootless::Rootless;
use crate::support::disk;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Choice {
    /// systemd if it is running, else direct
    #[default]
    Auto,
    /// Each pod is a transient service
    Systemd,
    /// The daemon starts each supervisor itself
    Direct,
}

pub struct Launcher {
    /// The read-only copy of `nacelle-stage1`.
    program: PathBuf,
    rootless: Option<Arc<Rootless>>,
    systemd: Option<Systemd>,
}

pub struct Job<'a> {
    /// Without one, our own stage1.
    pub executable: Option<&'a Path>,
    pub pod_id: &'a str,
    pub description: String,
    /// What [`Launcher::cgroup_for`] returned.
    pub cgroup: &'a str,
    pub pod_dir: &'a Path,
    /// It becomes the stage1's standard input. A connection made to it beforehand is served once the stage1 runs, and
    /// breaks if it never does, so nobody polls for either.
    pub listener: UnixListener,
}

impl Launcher {
    /// `bin_dir` is where the copy of the stage1 is mounted.
    pub fn new(choice: Choice, bin_dir: &Path, rootless: Option<Arc<Rootless>>) -> Result<Self> {
        let is_running = rootless
            .as_ref()
            .map_or_else(systemd::is_running, |it| it.delegation.by_systemd);
        if choice == Choice::Systemd && !is_running {
            bail_with_code!(
                FailedPrecondition,
                "systemd is not running; use --launcher direct"
            );
        }
        let systemd =
            (choice != Choice::Direct && is_running).then(|| Systemd::new(rootless.clone()));
        Ok(Self {
            program: binary::install(bin_dir)?,
            rootless,
            systemd,
        })
    }

    /// Those in which pods get cgroups.
    pub fn hierarchies(&self) -> Result<Vec<Hierarchy>> {
        self.rootless
            .as_ref()
            .map_or_else(linux::cgroup::mounted_hierarchies, |it| {
                Ok(vec![it.delegation.hierarchy.clone()])
            })
    }

    pub fn uses_systemd(&self) -> bool {
        self.systemd.is_some()
    }

    /// The pod's cgroup, below the one that kubelet has made for it.
    pub fn cgroup_for(&self, pod_id: &str, parent: &str) -> Result<String> {
        if Path::new(parent)
            .components()
            .any(|part| part == Component::ParentDir)
            || parent.contains(char::is_control)
        {
            bail_with_code!(
                InvalidArgument,
                "the cgroup parent {parent:?} is not a plain path"
            );
        }
        let below = if self.uses_systemd() {
            systemd::cgroup_for(pod_id, parent)?
        } else {
            direct::cgroup_for(pod_id, parent)
        };
        Ok(format!("{}{below}", self.top()))
    }

    /// The cgroup that kubelet's paths start from.
    fn top(&self) -> &str {
        self.rootless
            .as_ref()
            .map_or("", |it| it.delegation.cgroup.trim_end_matches('/'))
    }

    pub async fn launch(&self, job: Job<'_>) -> Result<()> {
        let mut argv = self
            .rootless
            .as_ref()
            .map(|it| it.command_prefix())
            .unwrap_or_default();
        argv.extend([job.executable.unwrap_or(&self.program), job.pod_dir].map(disk::to_text));
        match &self.systemd {
            Some(systemd) => {
                systemd
                    .start(
                        &argv,
                        Job {
                            cgroup: &job.cgroup[self.top().len()..],
                            ..job
                        },
                    )
                    .await
            }
            None => direct::start(&argv, job),
        }
    }

    /// Forgets a pod whose processes are gone.
    pub async fn release(&self, pod_id: &str) -> Result<()> {
        match &self.systemd {
            Some(systemd) => systemd.stop(pod_id).await,
            None => Ok(()),
        }
    }

    /// Whether this process runs another copy of our stage1 than new pods do.
    pub fn is_older(&self, pid: i32) -> bool {
        let device = |path: &Path| rustix::fs::stat(path).ok().map(|stat| stat.st_dev);
        let running = PathBuf::from(format!("/proc/{pid}/exe"));
        running
            .read_link()
            .is_ok_and(|it| it.file_name() == self.program.file_name())
            && device(&running) != device(&self.program)
    }

    /// Where to read what a stage1 has said.
    pub fn log_hint(&self, pod_id: &str) -> String {
        if self.uses_systemd() {
            format!(
                "journalctl {} {}",
                if self.rootless.is_some() {
                    "--user-unit"
                } else {
                    "-u"
                },
                systemd::unit_name(pod_id)
            )
        } else {
            "the daemon's log".into()
        }
    }
}
