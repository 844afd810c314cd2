//! Control groups: v2, v1, and the two side by side. A [`Cgroup`] is one path in every mounted hierarchy.

pub mod devices;
mod hierarchy;
mod limits;
pub mod usage;

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
pub use hierarchy::mounted_hierarchies;
use nix::unistd::Pid;
use protocol::Hierarchy;
use protocol::error::OrAbsent;
use rustix::process::{Signal, pidfd_send_signal};

use crate::paths;
use crate::sys::process::open_pidfd;

/// The supervisor's own, beside those of the apps.
pub const SUPERVISOR: &str = "supervisor";
/// systemd deletes empty directories in the v1 hierarchies that it has not delegated, at any time.
const ATTEMPTS_AGAINST_SYSTEMD: u32 = 10;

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
    pub fn new(hierarchies: Arc<[Hierarchy]>, path: &str) -> Self {
        Self {
            hierarchies,
            path: path.trim_start_matches('/').into(),
        }
    }

    pub fn child(&self, name: &str) -> Self {
        Self {
            hierarchies: self.hierarchies.clone(),
            path: self.path.join(name),
        }
    }

    pub fn parent(&self) -> Self {
        Self {
            hierarchies: self.hierarchies.clone(),
            path: self.path.parent().unwrap_or(&self.path).into(),
        }
    }

    pub fn path(&self) -> String {
        format!("/{}", self.path.display())
    }

    /// A controller's file, from whichever hierarchy has it.
    pub fn read(&self, file: &str) -> io::Result<String> {
        let (Controller::V1(dir) | Controller::V2(dir)) =
            self.controller(file.split('.').next().unwrap_or_default())?;
        fs::read_to_string(dir.join(file))
    }

    pub fn hierarchies(&self) -> &[Hierarchy] {
        &self.hierarchies
    }

    pub fn dir_in(&self, hierarchy: &Hierarchy) -> PathBuf {
        Path::new(&hierarchy.mount_point).join(&self.path)
    }

    /// Whether v2 is all there is.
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
        let v1 = self.v1_dir(name).map(Controller::V1);
        v1.or_else(|| self.v2().map(|v2| Controller::V2(self.dir_in(v2))))
            .ok_or_else(|| {
                io::Error::new(
                    ErrorKind::NotFound,
                    format!("the {name} controller is not mounted"),
                )
            })
    }

    /// Creates the cgroup in the v1 hierarchies and moves this process there.
    pub fn enter_v1(&self) -> Result<()> {
        for hierarchy in self.hierarchies.iter().filter(|hierarchy| !hierarchy.v2) {
            let dir = self.dir_in(hierarchy);
            // `tasks` moves one thread, which spares the kernel a lock that every fork on the machine needs.
            let join = || write(&dir.join("tasks"), "0");
            let attempt = || join().or_else(|_| create(hierarchy, &dir).and_then(|()| join()));
            let vanished = |error: &io::Error| {
                matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV))
            };
            let outcome = (1..ATTEMPTS_AGAINST_SYSTEMD)
                .map(|_| attempt())
                .find(|it| !it.as_ref().is_err_and(vanished));
            outcome
                .unwrap_or_else(attempt)
                .with_context(|| format!("enter the cgroup {}", dir.display()))?;
        }
        Ok(())
    }

    /// Creates the cgroup in the v2 hierarchy, if there is one, and opens it for a process to be born in.
    pub fn create_v2(&self) -> Result<Option<OwnedFd>> {
        let Some(v2) = self.v2() else { return Ok(None) };
        let dir = self.dir_in(v2);
        let opened = create(v2, &dir).and_then(|()| paths::open_dir(&dir));
        opened
            .map(Some)
            .with_context(|| format!("create the cgroup {}", dir.display()))
    }

    /// Where a new process can join `member` on v2. An app that made cgroups of its own, with controllers, has left
    /// this one unable to hold processes.
    pub fn open_v2_beside(&self, member: Pid) -> Result<Option<OwnedFd>> {
        let Some(v2) = self.v2() else { return Ok(None) };
        let mut dir = self.dir_in(v2);
        if !fs::read_to_string(dir.join("cgroup.subtree_control"))
            .unwrap_or_default()
            .trim()
            .is_empty()
        {
            let holds_member =
                |dir: &PathBuf| read_pids(dir).is_ok_and(|pids| pids.contains(&member));
            dir = subtree(&dir)?.into_iter().find(holds_member).unwrap_or(dir);
        }
        paths::open_dir(&dir)
            .map(Some)
            .with_context(|| format!("open the cgroup {}", dir.display()))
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

    /// The live processes here and below.
    pub fn members(&self) -> Result<Vec<Pid>> {
        let tracking = self.v2().map(|v2| self.dir_in(v2));
        let tracking = tracking.or_else(|| {
            ["name=systemd", "pids", "memory"]
                .iter()
                .find_map(|it| self.v1_dir(it))
        });
        let top = tracking.context("no cgroup hierarchy is mounted")?;
        let mut members = Vec::new();
        for dir in subtree(&top)? {
            // Reading fails for a cgroup that has just been removed, or is threaded; neither has processes.
            members.extend(read_pids(&dir).unwrap_or_default());
        }
        Ok(members)
    }

    /// Sends SIGKILL to everything here and below. Without `cgroup.kill`, a fork can slip by: repeat until removed.
    pub fn kill(&self) -> Result<()> {
        if self
            .v2()
            .is_some_and(|v2| write(&self.dir_in(v2).join("cgroup.kill"), "1").is_ok())
        {
            return Ok(());
        }
        self.members()?
            .chunks(256)
            .try_for_each(|pids| self.kill_members(pids))
    }

    /// Kills those of `pids` that are still here once we hold them, so a reused PID is never hit.
    pub fn kill_members(&self, pids: &[Pid]) -> Result<()> {
        let held: Vec<_> = pids
            .iter()
            .filter_map(|&pid| Some((pid, open_pidfd(pid).ok()?)))
            .collect();
        let members = self.members()?;
        for (_, process) in held.iter().filter(|(pid, _)| members.contains(pid)) {
            // It can only have exited since.
            let _ = pidfd_send_signal(process, Signal::KILL);
        }
        Ok(())
    }

    /// Removes the cgroup and all below it, from every hierarchy. False while processes remain.
    pub fn remove(&self) -> Result<bool> {
        self.remove_but(None)
    }

    /// The same, but for its own directory in v2. The kernel may put off the news that a cgroup is empty, and drops it
    /// with the directory, so systemd would wait for the unit's processes until its timeout.
    pub fn empty(&self) -> Result<bool> {
        let watched = self.v2().map(|v2| self.dir_in(v2));
        Ok(self.remove_but(watched.as_deref())? && self.members()?.is_empty())
    }

    fn remove_but(&self, kept: Option<&Path>) -> Result<bool> {
        // The hierarchies that track processes go last, so `kill` still finds them.
        let mut hierarchies: Vec<_> = self.hierarchies.iter().collect();
        hierarchies.sort_by_key(|hierarchy| (hierarchy.v2, hierarchy.has("name=systemd")));
        for top in hierarchies
            .into_iter()
            .map(|hierarchy| self.dir_in(hierarchy))
        {
            if kept != Some(&top) && fs::remove_dir(&top).or_absent().is_ok() {
                continue;
            }
            for dir in subtree(&top)?.iter().rev().filter(|dir| kept != Some(dir)) {
                match fs::remove_dir(dir).or_absent() {
                    Err(error) if error.kind() == ErrorKind::ResourceBusy => return Ok(false),
                    result => {
                        result.with_context(|| format!("remove the cgroup {}", dir.display()))?
                    }
                };
            }
        }
        Ok(true)
    }
}

/// One write, to a file that exists: cgroupfs takes each write as a whole command.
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

/// A v1 cpuset starts out empty, and then takes no process.
fn inherit_cpuset(dir: &Path, file: &str) -> io::Result<String> {
    let own = fs::read_to_string(dir.join(file))?;
    match dir.parent() {
        Some(parent) if own.trim().is_empty() => {
            let inherited = inherit_cpuset(parent, file)?;
            write(&dir.join(file), &inherited).map(|()| inherited)
        }
        _ => Ok(own),
    }
}

/// Under systemd, delegation has done this for every ancestor, but for the last three. A controller that cannot be enabled
/// is an error only to an app that asks for one of its limits.
fn enable_controllers(dir: &Path) {
    let read = |file| fs::read_to_string(dir.join(file)).unwrap_or_default();
    let (available, enabled) = (read("cgroup.controllers"), read("cgroup.subtree_control"));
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

fn read_pids(dir: &Path) -> io::Result<Vec<Pid>> {
    let text = fs::read_to_string(dir.join("cgroup.procs"))?;
    Ok(text
        .lines()
        .filter_map(|line| line.parse().ok())
        .filter(|pid| *pid > 0)
        .map(Pid::from_raw)
        .collect())
}

/// `top` and the directories below it, parents first.
fn subtree(top: &Path) -> Result<Vec<PathBuf>> {
    let (mut found, mut pending) = (Vec::new(), vec![top.to_owned()]);
    while let Some(dir) = pending.pop() {
        let entries = fs::read_dir(&dir)
            .or_absent()
            .with_context(|| format!("list the cgroup {}", dir.display()))?;
        let Some(entries) = entries else { continue };
        let children = entries
            .flatten()
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        pending.extend(children.map(|entry| entry.path()));
        found.push(dir);
    }
    Ok(found)
}
