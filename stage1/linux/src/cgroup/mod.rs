//! Creates, enters, kills and removes control groups, on v2, v1, or both side by side.

mod delegation;
pub mod devices;
mod hierarchy;
mod limits;
mod tree;
pub mod usage;

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
pub use hierarchy::{has_nsdelegate, mounted_hierarchies};
pub use limits::{controller_of, is_page_size};
use nix::unistd::Pid;
use protocol::Hierarchy;
use protocol::error::OrAbsent;
use rustix::fs::{Access, access};
use rustix::process::{Signal, pidfd_send_signal};

use crate::paths;
use crate::sys::process::open_pidfd;

/// The name of the supervisor's cgroup, if the daemon has not chosen one.
pub const SUPERVISOR: &str = "supervisor";
/// How often to try to enter a v1 cgroup. systemd may at any time delete empty directories in the
/// v1 hierarchies that it has not delegated.
const ATTEMPTS_AGAINST_SYSTEMD: u32 = 10;

/// One path in every mounted hierarchy. The cgroup need not exist yet.
#[derive(Clone)]
pub struct Cgroup {
    hierarchies: Arc<[Hierarchy]>,
    /// Relative to each hierarchy's mount point.
    path: PathBuf,
}

/// The directory that has a controller's files.
enum Controller {
    V1(PathBuf),
    V2(PathBuf),
}

impl Cgroup {
    /// Names the cgroup at `path` in each of `hierarchies`, without creating it.
    pub fn new(hierarchies: Arc<[Hierarchy]>, path: &str) -> Self {
        Self {
            hierarchies,
            path: path.trim_start_matches('/').into(),
        }
    }

    /// Returns the cgroup `name` directly below this one.
    pub fn child(&self, name: &str) -> Self {
        Self {
            hierarchies: self.hierarchies.clone(),
            path: self.path.join(name),
        }
    }

    /// Returns the cgroup at `path` in the same hierarchies.
    pub fn at(&self, path: &str) -> Self {
        Self::new(self.hierarchies.clone(), path)
    }

    /// Returns the cgroup above this one. The root is its own parent.
    pub fn parent(&self) -> Self {
        Self {
            hierarchies: self.hierarchies.clone(),
            path: self.path.parent().unwrap_or(&self.path).into(),
        }
    }

    /// Returns this cgroup in the one hierarchy where it has `controller`, or `None` if there is no
    /// such hierarchy.
    pub fn only_for(&self, controller: &str) -> Option<Self> {
        let has_controller = |hierarchy: &&Hierarchy| {
            if !hierarchy.v2 {
                return hierarchy.has(controller);
            }
            let listed = fs::read_to_string(self.dir_in(hierarchy).join("cgroup.controllers"));
            listed.is_ok_and(|listed| listed.split_whitespace().any(|name| name == controller))
        };
        let hierarchy = self.hierarchies.iter().find(has_controller)?;
        Some(Self {
            hierarchies: [hierarchy.clone()].into(),
            path: self.path.clone(),
        })
    }

    /// Returns the highest ancestor in which this process may create cgroups. That is the root, or
    /// without root the cgroup that is delegated to the user.
    pub fn highest_writable(&self) -> Self {
        let is_writable = |cgroup: &Self| {
            let mut dirs = self.hierarchies.iter().map(|each| cgroup.dir_in(each));
            dirs.all(|dir| access(dir, Access::WRITE_OK).is_ok())
        };
        let mut highest = self.clone();
        while highest.path.parent().is_some() && is_writable(&highest.parent()) {
            highest = highest.parent();
        }
        highest
    }

    /// Returns the path from a hierarchy's root, with a leading slash.
    pub fn path(&self) -> String {
        format!("/{}", self.path.display())
    }

    /// Reads a controller's file from whichever hierarchy has that controller.
    pub fn read(&self, file: &str) -> io::Result<String> {
        let (Controller::V1(dir) | Controller::V2(dir)) =
            self.controller(file.split('.').next().unwrap_or_default())?;
        fs::read_to_string(dir.join(file))
    }

    /// Returns the hierarchies that this cgroup spans.
    pub fn hierarchies(&self) -> &[Hierarchy] {
        &self.hierarchies
    }

    /// Returns this cgroup's directory below the mount point of `hierarchy`.
    pub fn dir_in(&self, hierarchy: &Hierarchy) -> PathBuf {
        Path::new(&hierarchy.mount_point).join(&self.path)
    }

    /// Returns whether any hierarchy has this cgroup.
    pub fn exists(&self) -> bool {
        let mut hierarchies = self.hierarchies.iter();
        hierarchies.any(|hierarchy| self.dir_in(hierarchy).exists())
    }

    /// Returns whether v2 is the only hierarchy.
    pub fn is_unified(&self) -> bool {
        self.hierarchies.iter().all(|hierarchy| hierarchy.v2)
    }

    fn v2(&self) -> Option<&Hierarchy> {
        self.hierarchies.iter().find(|hierarchy| hierarchy.v2)
    }

    fn v1_dir(&self, controller: &str) -> Option<PathBuf> {
        self.hierarchies
            .iter()
            .find(|hierarchy| hierarchy.has(controller))
            .map(|hierarchy| self.dir_in(hierarchy))
    }

    fn controller(&self, name: &str) -> io::Result<Controller> {
        if let Some(dir) = self.v1_dir(name) {
            return Ok(Controller::V1(dir));
        }
        match self.v2() {
            Some(v2) => Ok(Controller::V2(self.dir_in(v2))),
            None => Err(io::Error::new(
                ErrorKind::NotFound,
                format!("the {name} controller is not mounted"),
            )),
        }
    }

    /// Creates the cgroup in the v1 hierarchies and moves this process there.
    pub fn enter_v1(&self) -> Result<()> {
        for hierarchy in self.hierarchies.iter().filter(|hierarchy| !hierarchy.v2) {
            let dir = self.dir_in(hierarchy);
            enter_v1_with_retries(hierarchy, &dir)
                .with_context(|| format!("enter the cgroup {}", dir.display()))?;
        }
        Ok(())
    }

    /// Like [`Self::enter_v1`], but quicker for a cgroup that does not exist yet.
    pub fn enter_new_v1(&self) -> Result<()> {
        for hierarchy in self.hierarchies.iter().filter(|hierarchy| !hierarchy.v2) {
            // If this fails, entering tries again and reports the error.
            let _ = create(hierarchy, &self.dir_in(hierarchy));
        }
        self.enter_v1()
    }

    /// Creates the cgroup in the v2 hierarchy, if there is one, and opens it so that a process can
    /// be cloned into it.
    pub fn create_v2(&self) -> Result<Option<OwnedFd>> {
        let Some(v2) = self.v2() else { return Ok(None) };
        let dir = self.dir_in(v2);
        let opened = create(v2, &dir).and_then(|()| paths::open_dir(&dir));
        opened
            .map(Some)
            .with_context(|| format!("create the cgroup {}", dir.display()))
    }

    /// Opens the v2 cgroup in which a new process can join `member`. That is usually this one. But
    /// if an app has made cgroups of its own, with controllers, this one can no longer hold
    /// processes.
    pub fn open_v2_beside(&self, member: Pid) -> Result<Option<OwnedFd>> {
        let Some(v2) = self.v2() else { return Ok(None) };
        let top = self.dir_in(v2);
        let action = || format!("open the cgroup {}", top.display());

        let mut found = paths::open_dir(&top).with_context(action)?;
        let enabled = fs::read_to_string(top.join("cgroup.subtree_control")).unwrap_or_default();
        if !enabled.trim().is_empty() {
            let keep_if_it_has_member = |dir| {
                if tree::processes(&dir).contains(&member) {
                    found = dir;
                }
            };
            tree::walk(&top, keep_if_it_has_member).with_context(action)?;
        }
        Ok(Some(found))
    }

    /// Moves this process into the child `name`, and lets the children have limits.
    pub fn delegate_from(&self, name: &str) -> Result<()> {
        let own = self.child(name);
        own.enter_v1()?;
        let Some(v2) = self.v2() else { return Ok(()) };
        own.create_v2()?;
        let dir = own.dir_in(v2);
        write(&dir.join("cgroup.procs"), "0")
            .with_context(|| format!("enter the cgroup {}", dir.display()))?;

        let mut ancestors: Vec<_> = self.path.ancestors().collect();
        while let Some(ancestor) = ancestors.pop() {
            enable_controllers(&Path::new(&v2.mount_point).join(ancestor));
        }
        Ok(())
    }

    /// Returns the live processes in this cgroup and those below it.
    pub fn members(&self) -> Result<Vec<Pid>> {
        let tracking = match self.v2() {
            Some(v2) => Some(self.dir_in(v2)),
            None => ["name=systemd", "pids", "memory"]
                .iter()
                .find_map(|controller| self.v1_dir(controller)),
        };
        let top = tracking.context("no cgroup hierarchy is mounted")?;

        let mut members = Vec::new();
        tree::walk(&top, |dir| members.extend(tree::processes(&dir)))
            .with_context(|| format!("list the cgroup {}", top.display()))?;
        Ok(members)
    }

    /// Sends SIGKILL to every process in this cgroup and those below it. Without `cgroup.kill` a
    /// process that forks can be missed, so repeat this until the cgroup can be removed.
    pub fn kill(&self) -> Result<()> {
        if let Some(v2) = self.v2()
            && write(&self.dir_in(v2).join("cgroup.kill"), "1").is_ok()
        {
            return Ok(());
        }
        for pids in self.members()?.chunks(256) {
            self.kill_members(pids)?;
        }
        Ok(())
    }

    /// Kills those of `pids` that are still members once a pidfd is open for them, so that a reused
    /// PID is never hit.
    pub fn kill_members(&self, pids: &[Pid]) -> Result<()> {
        let held: Vec<_> = pids
            .iter()
            .filter_map(|&pid| Some((pid, open_pidfd(pid).ok()?)))
            .collect();
        let members = self.members()?;
        for (_, process) in held.iter().filter(|(pid, _)| members.contains(pid)) {
            // This fails only if the process has exited since.
            let _ = pidfd_send_signal(process, Signal::KILL);
        }
        Ok(())
    }

    /// Removes this cgroup and those below it from every hierarchy. Returns false while processes
    /// remain.
    pub fn remove(&self) -> Result<bool> {
        self.remove_except(None)
    }

    /// Like [`Self::remove`], but keeps this cgroup's own directory in v2.
    ///
    /// The kernel may delay the notification that a cgroup is empty, and drops it when the
    /// directory is removed. systemd would then wait for the unit's processes until its timeout.
    pub fn remove_except_v2_dir(&self) -> Result<bool> {
        let watched = self.v2().map(|v2| self.dir_in(v2));
        Ok(self.remove_except(watched.as_deref())? && self.members()?.is_empty())
    }

    fn remove_except(&self, kept: Option<&Path>) -> Result<bool> {
        // The hierarchies that track processes go last, so `kill` still finds them.
        let mut hierarchies: Vec<_> = self.hierarchies.iter().collect();
        hierarchies.sort_by_key(|hierarchy| (hierarchy.v2, hierarchy.has("name=systemd")));

        for hierarchy in hierarchies {
            let top = self.dir_in(hierarchy);
            let removed = if kept == Some(&top) {
                tree::remove_below(&top)
            } else {
                remove_with_children(&top)
            };
            match removed {
                Err(error) if error.kind() == ErrorKind::ResourceBusy => return Ok(false),
                result => result.with_context(|| format!("remove the cgroup {}", top.display()))?,
            }
        }
        Ok(true)
    }
}

fn remove_with_children(dir: &Path) -> io::Result<()> {
    // Most cgroups have no children.
    if fs::remove_dir(dir).or_absent().is_err() {
        tree::remove_below(dir)?;
        fs::remove_dir(dir).or_absent()?;
    }
    Ok(())
}

/// Enters the v1 cgroup `dir`, and tries again if systemd has deleted it meanwhile.
fn enter_v1_with_retries(hierarchy: &Hierarchy, dir: &Path) -> io::Result<()> {
    for _ in 1..ATTEMPTS_AGAINST_SYSTEMD {
        match enter_or_create_v1(hierarchy, dir) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV)) => {}
            outcome => return outcome,
        }
    }
    enter_or_create_v1(hierarchy, dir)
}

fn enter_or_create_v1(hierarchy: &Hierarchy, dir: &Path) -> io::Result<()> {
    // `tasks` moves one thread, which spares the kernel a lock that every fork on the machine
    // needs.
    let tasks = dir.join("tasks");
    if write(&tasks, "0").is_ok() {
        return Ok(());
    }
    create(hierarchy, dir)?;
    write(&tasks, "0")
}

/// Writes `value` to an existing file in one call, since cgroupfs takes each write as a command.
fn write(file: &Path, value: &str) -> io::Result<()> {
    fs::File::options()
        .write(true)
        .open(file)?
        .write_all(value.as_bytes())
}

fn create(hierarchy: &Hierarchy, dir: &Path) -> io::Result<()> {
    fs::create_dir_all(dir)?;
    if hierarchy.has("cpuset") {
        inherit_cpuset(dir, "cpuset.cpus")?;
        inherit_cpuset(dir, "cpuset.mems")?;
    }
    Ok(())
}

/// Fills an empty cpuset file from the nearest ancestor that has a value, and returns the value. A
/// v1 cpuset starts out empty, and accepts no process until it is filled.
fn inherit_cpuset(dir: &Path, file: &str) -> io::Result<String> {
    let own = fs::read_to_string(dir.join(file))?;
    match dir.parent() {
        Some(parent) if own.trim().is_empty() => {
            let inherited = inherit_cpuset(parent, file)?;
            write(&dir.join(file), &inherited)?;
            Ok(inherited)
        }
        _ => Ok(own),
    }
}

/// Enables the available controllers for the children of `dir`. Under systemd, delegation has
/// already done this for all but the last three.
///
/// Errors are ignored, since a controller that cannot be enabled matters only to an app that asks
/// for one of its limits.
fn enable_controllers(dir: &Path) {
    let read = |file| fs::read_to_string(dir.join(file)).unwrap_or_default();
    let available = read("cgroup.controllers");
    let enabled = read("cgroup.subtree_control");

    for controller in [
        "cpu", "cpuset", "memory", "io", "pids", "hugetlb", "rdma", "misc",
    ] {
        let listed = |list: &str| list.split_whitespace().any(|name| name == controller);
        if listed(&available) && !listed(&enabled) {
            let _ = write(
                &dir.join("cgroup.subtree_control"),
                &format!("+{controller}"),
            );
        }
    }
}
