//! The cgroup that is the user's to manage. Pods need one even without limits: it is how all of their processes are found.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use protocol::Hierarchy;
use rustix::fs::{Access, access};

use crate::support::disk;

/// Where the daemon goes when the cgroup is its own, as one with processes cannot give its children limits.
const OWN: &str = "daemon";
const REMEDY: &str = "log in with systemd's user manager running and dbus-user-session installed, or start the daemon in a \
                      cgroup v2 that is delegated to this user";

pub struct Delegation {
    pub hierarchy: Hierarchy,
    /// Within the hierarchy.
    pub cgroup: String,
    pub controllers: Vec<String>,
    /// Whether it is that of `systemd --user`.
    pub by_systemd: bool,
    /// The user's session bus.
    pub bus: PathBuf,
}

impl Delegation {
    pub(super) fn find(may_use_systemd: bool) -> Result<Self> {
        let hierarchy = linux::cgroup::mounted_hierarchies()?
            .into_iter()
            .find(|hierarchy| hierarchy.v2);
        let hierarchy = hierarchy
            .context("cgroup v2 is not mounted (boot with systemd.unified_cgroup_hierarchy=1)")?;
        let bus =
            PathBuf::from(std::env::var_os("XDG_RUNTIME_DIR").unwrap_or_default()).join("bus");
        let managers = (may_use_systemd && bus.exists())
            .then(cgroup_of_user_manager)
            .flatten();
        let by_systemd = managers.is_some();
        let cgroup = managers.map_or_else(own_cgroup, Ok)?;

        let dir = PathBuf::from(format!("{}{cgroup}", hierarchy.mount_point));
        ensure!(
            access(dir.join("cgroup.procs"), Access::WRITE_OK).is_ok(),
            "no cgroup is delegated to this user ({REMEDY})"
        );
        if !by_systemd {
            let moved = fs::create_dir_all(dir.join(OWN))
                .and_then(|()| fs::write(dir.join(OWN).join("cgroup.procs"), "0"));
            moved.with_context(|| format!("move into the cgroup {cgroup}/{OWN}"))?;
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

    pub fn warn_of_missing_controllers(&self, ignore_limits: bool) {
        let missing: Vec<_> = ["cpu", "cpuset", "memory"]
            .into_iter()
            .filter(|name| !self.controllers.iter().any(|it| it == name))
            .collect();
        if !missing.is_empty() {
            let (missing, fate) = (
                missing.join(" "),
                if ignore_limits { "ignored" } else { "refused" },
            );
            tracing::warn!(
                "limits that need these controllers are {fate}: {missing}; on cgroup v2, add Delegate={missing} to user@.service"
            );
        }
    }
}

fn cgroup_of_user_manager() -> Option<String> {
    let output = Command::new("systemctl")
        .args(["--user", "show", "--value", "--property=ControlGroup"])
        .output()
        .ok()?;
    Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
        .filter(|path| path.starts_with('/'))
}

fn own_cgroup() -> Result<String> {
    let membership = fs::read_to_string("/proc/self/cgroup").context("read /proc/self/cgroup")?;
    let own = Path::new(
        membership
            .lines()
            .find_map(|line| line.strip_prefix("0::"))
            .unwrap_or("/"),
    );
    Ok(disk::to_text(
        own.parent().filter(|_| own.ends_with(OWN)).unwrap_or(own),
    ))
}
