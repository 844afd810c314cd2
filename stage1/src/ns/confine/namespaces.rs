//! The namespaces that a pod's apps share.
//!
//! The supervisor lives in the pod's network, UTS and IPC namespaces, none of which lets an app see it, so helpers
//! inherit them. It stays outside the user, mount and PID namespaces.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use linux::paths;
use linux::users::UserNamespace;
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{Pid, sethostname};
use oci_spec::runtime::{LinuxNamespaceType, Spec};
use protocol::error::{Code, ContextWithCode};
use protocol::{Pod, oci};
use rustix::fs::{Mode, OFlags, openat};

use super::{errand, reaper, sysctl};
use crate::assemble::Stage;

/// What an exec takes over from the app's first process, besides its cgroup namespace. Those that are the host's are
/// left out: we are in them already, and without root could not join them.
pub(super) fn of_app(spec: &Spec) -> CloneFlags {
    let kinds = [
        (LinuxNamespaceType::Mount, CloneFlags::CLONE_NEWNS),
        (LinuxNamespaceType::Pid, CloneFlags::CLONE_NEWPID),
        (LinuxNamespaceType::Network, CloneFlags::CLONE_NEWNET),
        (LinuxNamespaceType::Uts, CloneFlags::CLONE_NEWUTS),
        (LinuxNamespaceType::Ipc, CloneFlags::CLONE_NEWIPC),
    ];
    kinds
        .into_iter()
        .filter(|(kind, _)| oci::makes(spec, *kind) || oci::joins(spec, *kind))
        .map(|(_, flag)| flag)
        .collect()
}

pub struct PodNamespaces {
    pub(super) stage: Stage,
    pub(super) users: Option<UserNamespace>,
    /// The host's network namespace, which hooks expect to be in.
    pub(super) host_network: File,
    /// PID 1 of a shared PID namespace, and a pidfd of it.
    init: Option<(Pid, OwnedFd)>,
}

impl PodNamespaces {
    pub fn create(pod: &Pod, pod_dir: &Path) -> Result<Self> {
        let host_network =
            File::open("/proc/self/ns/net").context("open the host's network namespace")?;
        let mut users = None;
        if !pod.network_namespace.is_empty() {
            let network = join_network(&pod.network_namespace)?;
            users = pod
                .users
                .map(|map| UserNamespace::owning(&network, map))
                .transpose()?;
        }
        let mut own = CloneFlags::empty();
        own.set(CloneFlags::CLONE_NEWUTS, !pod.network_namespace.is_empty());
        own.set(CloneFlags::CLONE_NEWIPC, !pod.host_ipc);
        ensure!(
            users.is_some() == pod.users.is_some(),
            "a user namespace needs a network namespace"
        );
        users
            .as_ref()
            .map_or_else(|| Ok(unshare(own)?), create_for)
            .context("create the UTS and IPC namespaces")?;
        if own.contains(CloneFlags::CLONE_NEWUTS) && !pod.hostname.is_empty() {
            sethostname(&pod.hostname).context_with_code(Code::InvalidArgument, || {
                format!("set the hostname {}", pod.hostname)
            })?;
        }
        sysctl::set_all(&pod.sysctls, users.as_ref())?;
        let stage = Stage::create(
            pod_dir,
            Some(pod.mount_label.as_str()).filter(|label| !label.is_empty()),
            users.as_ref(),
        )?;
        let init = pod
            .share_pid
            .then(|| reaper::start_init(&stage, users.as_ref()))
            .transpose()
            .context("start the pod's init")?;
        Ok(Self {
            stage,
            host_network,
            users,
            init,
        })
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

pub fn join_network(pin: &str) -> Result<File> {
    let joined =
        File::open(pin).and_then(|pin| Ok(setns(&pin, CloneFlags::CLONE_NEWNET).map(|()| pin)?));
    joined.with_context(|| format!("join the network namespace {pin}"))
}

/// They must belong to the user namespace, so a child makes them in there, and we join them.
fn create_for(users: &UserNamespace) -> Result<()> {
    let made = errand::run(|reporter| {
        let own = paths::open_dir("/proc/self/ns")?;
        users.enter()?;
        unshare(CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWIPC)?;
        ["uts", "ipc"].into_iter().try_for_each(|kind| {
            Ok(reporter.namespace(openat(&own, kind, OFlags::RDONLY, Mode::empty())?.as_fd())?)
        })
    })?;
    Ok(made
        .namespaces
        .iter()
        .try_for_each(|namespace| setns(namespace, CloneFlags::empty()))?)
}
