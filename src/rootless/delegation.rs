//! Finds the cgroup that is delegated to the user.
//!
//! Pods need a cgroup even without limits, because it is how all of their processes are found.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use protocol::Hierarchy;
use rustix::fs::{Access, access};

use crate::support::disk;

/// The child cgroup that the daemon moves to when the delegated cgroup is the one it started in. A
/// cgroup that has processes cannot give its children limits.
const DAEMON_CGROUP: &str = "daemon";
const REMEDY: &str = "log in with systemd's user manager running and dbus-user-session installed, \
                      or start the daemon in a cgroup v2 that is delegated to this user";

/// A cgroup in which the user may create others.
pub struct Delegation {
    /// The cgroup v2 hierarchy.
    pub hierarchy: Hierarchy,
    /// The cgroup's path within the hierarchy.
    pub cgroup: String,
    /// The controllers that are available in the cgroup.
    pub controllers: Vec<String>,
    /// Whether the cgroup is that of `systemd --user`.
    pub by_systemd: bool,
    /// The user's session bus.
    pub bus: PathBuf,
}

impl Delegation {
    /// Finds the cgroup of the user's systemd manager, or else the daemon's own. In the second
    /// case, it moves the daemon into a child of that cgroup.
    pub(super) fn find(may_use_systemd: bool) -> Result<Self> {
        let hierarchy = linux::cgroup::mounted_hierarchies()?
            .into_iter()
            .find(|hierarchy| hierarchy.v2)
            .context("cgroup v2 is not mounted (boot with systemd.unified_cgroup_hierarchy=1)")?;
        let runtime_dir = std::env::var_os("XDG_RUNTIME_DIR").unwrap_or_default();
        let bus = PathBuf::from(runtime_dir).join("bus");

        let manager_cgroup = if may_use_systemd && bus.exists() {
            cgroup_of_user_manager()
        } else {
            None
        };
        let by_systemd = manager_cgroup.is_some();
        let cgroup = match manager_cgroup {
            Some(cgroup) => cgroup,
            None => own_cgroup()?,
        };

        let dir = PathBuf::from(format!("{}{cgroup}", hierarchy.mount_point));
        ensure!(
            access(dir.join("cgroup.procs"), Access::WRITE_OK).is_ok(),
            "no cgroup is delegated to this user ({REMEDY})"
        );
        if !by_systemd {
            move_into(&dir.join(DAEMON_CGROUP))
                .with_context(|| format!("move into the cgroup {cgroup}/{DAEMON_CGROUP}"))?;
        }

        let controllers = fs::read_to_string(dir.join("cgroup.controllers"))
            .with_context(|| format!("read the controllers of {cgroup}"))?;
        Ok(Self {
            hierarchy,
            cgroup,
            controllers: controllers.split_whitespace().map(String::from).collect(),
            by_systemd,
            bus,
        })
    }

    /// Logs a warning if a controller that limits need is not delegated.
    pub fn warn_of_missing_controllers(&self, ignore_limits: bool) {
        let missing: Vec<_> = ["cpu", "cpuset", "memory"]
            .into_iter()
            .filter(|name| !self.controllers.iter().any(|present| present == name))
            .collect();
        if missing.is_empty() {
            return;
        }

        let missing = missing.join(" ");
        let treatment = if ignore_limits { "ignored" } else { "refused" };
        tracing::warn!(
            "limits that need these controllers are {treatment}: {missing}; \
             on cgroup v2, add Delegate={missing} to user@.service"
        );
    }
}

/// Creates a cgroup and moves this process into it.
fn move_into(cgroup_dir: &Path) -> std::io::Result<()> {
    fs::create_dir_all(cgroup_dir)?;
    fs::write(cgroup_dir.join("cgroup.procs"), "0")
}

fn cgroup_of_user_manager() -> Option<String> {
    let output = Command::new("systemctl")
        .args(["--user", "show", "--value", "--property=ControlGroup"])
        .output()
        .ok()?;
    let stdout = String::from_utf8(output.stdout).ok()?;
    let path = stdout.trim();
    if path.starts_with('/') {
        Some(path.to_owned())
    } else {
        None
    }
}

/// Returns this process's cgroup, or its parent if the process is already in [`DAEMON_CGROUP`].
fn own_cgroup() -> Result<String> {
    let membership = fs::read_to_string("/proc/self/cgroup").context("read /proc/self/cgroup")?;
    let v2_path = membership.lines().find_map(|line| line.strip_prefix("0::"));
    let own = Path::new(v2_path.unwrap_or("/"));
    match own.parent() {
        Some(parent) if own.ends_with(DAEMON_CGROUP) => Ok(disk::to_text(parent)),
        _ => Ok(disk::to_text(own)),
    }
}
