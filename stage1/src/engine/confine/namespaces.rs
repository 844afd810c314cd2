//! The namespaces that a pod's apps share.
//!
//! The supervisor lives in the pod's network, UTS and IPC namespaces, none of which lets an app see it, so helpers
//! inherit them. It stays outside the mount and PID namespaces.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{Pid, sethostname};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use super::reaper;
use crate::assemble::Stage;
use crate::error::{Blame, Code};
use crate::paths;
use crate::protocol::{Pod, Sysctl};

/// What an exec takes over from the app's first process, besides its cgroup namespace.
pub(super) const OF_APP: CloneFlags = CloneFlags::CLONE_NEWNS
    .union(CloneFlags::CLONE_NEWPID)
    .union(CloneFlags::CLONE_NEWNET)
    .union(CloneFlags::CLONE_NEWUTS)
    .union(CloneFlags::CLONE_NEWIPC);

pub struct PodNamespaces {
    pub(super) stage: Stage,
    /// The host's network namespace, which hooks expect to be in.
    pub(super) host_network: File,
    /// PID 1 of a shared PID namespace, and a pidfd of it.
    init: Option<(Pid, OwnedFd)>,
}

impl PodNamespaces {
    pub fn create(pod: &Pod, pod_dir: &Path) -> Result<Self> {
        let host_network = File::open("/proc/self/ns/net").context("open the host's network namespace")?;
        if !pod.network_namespace.is_empty() {
            let join = File::open(&pod.network_namespace).and_then(|pin| Ok(setns(pin, CloneFlags::CLONE_NEWNET)?));
            join.with_context(|| format!("join the network namespace {}", pod.network_namespace))?;
            unshare(CloneFlags::CLONE_NEWUTS).context("create the UTS namespace")?;
            if !pod.hostname.is_empty() {
                sethostname(&pod.hostname)
                    .blame(Code::InvalidArgument, || format!("set the hostname {}", pod.hostname))?;
            }
        }
        if !pod.host_ipc {
            unshare(CloneFlags::CLONE_NEWIPC).context("create the IPC namespace")?;
        }
        set_sysctls(&pod.sysctls)?;

        let stage = Stage::create(pod_dir, Some(pod.mount_label.as_str()).filter(|label| !label.is_empty()))?;
        let init = pod.share_pid.then(|| reaper::start_init(&stage)).transpose().context("start the pod's init")?;
        Ok(Self { stage, host_network, init })
    }

    pub fn init_pid(&self) -> Option<Pid> {
        self.init.as_ref().map(|(pid, _)| *pid)
    }

    pub(super) fn init(&self) -> Option<BorrowedFd<'_>> {
        self.init.as_ref().map(|(_, pidfd)| pidfd.as_fd())
    }
}

impl Drop for PodNamespaces {
    fn drop(&mut self) {
        if let Some(init) = self.init() {
            // It may be dead already.
            let _ = rustix::process::pidfd_send_signal(init, rustix::process::Signal::KILL);
        }
    }
}

/// Through a procfs of our own, which no mount can cover, and which is writable even where the host's is not.
fn set_sysctls(sysctls: &[Sysctl]) -> Result<()> {
    if sysctls.is_empty() {
        return Ok(());
    }
    let proc = crate::mounts::Options::parse([]).create("proc").context("mount a private /proc")?;
    let sys = paths::open_subdir(&proc, "sys").context("open /proc/sys")?;
    for Sysctl { path, value } in sysctls {
        let strictly = ResolveFlags::BENEATH | ResolveFlags::NO_XDEV | ResolveFlags::NO_SYMLINKS;
        let file = openat2(&sys, path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty(), strictly);
        let set = file.map_err(Into::into).and_then(|file| File::from(file).write_all(value.as_bytes()));
        set.blame(Code::InvalidArgument, || format!("set the sysctl {} to {value:?}", path.replace('/', ".")))?;
    }
    Ok(())
}
