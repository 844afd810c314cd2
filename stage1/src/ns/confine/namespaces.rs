//! Creates and holds the namespaces that a pod's apps share.
//!
//! The supervisor lives in the pod's network, UTS and IPC namespaces, so helpers inherit them. None
//! of those lets an app see the supervisor. It stays outside the user, mount and PID namespaces.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use linux::paths;
use linux::users::UserNamespace;
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{Pid, sethostname};
use oci_spec::runtime::{LinuxNamespaceType, Spec};
use protocol::error::{Code, ContextWithCode};
use protocol::{Pod, SharedPaths, Sysctl, oci};
use rustix::fs::{Mode, OFlags, openat};

use super::report::Reporter;
use super::{reaper, subprocess, sysctl};
use crate::assemble::PodMountNamespace;

/// Returns the namespaces of the app's first process that an exec's helper joins. The cgroup
/// namespace is joined later. The host's namespaces are left out, because the helper is in them
/// already, and without root could not join them.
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

/// The pod's namespaces that the supervisor is not in. Dropping this kills the pod's init.
pub struct PodNamespaces {
    pub(super) mounts: PodMountNamespace,
    pub(super) users: Option<UserNamespace>,
    /// The host's network namespace, which hooks expect to be in.
    pub(super) host_network: File,
    /// PID 1 of a shared PID namespace, and a pidfd of it.
    init: Option<(Pid, OwnedFd)>,
}

impl PodNamespaces {
    /// Sets up the pod's namespaces, and moves the caller into its network, UTS and IPC ones.
    pub fn create(pod: &Pod, pod_dir: &Path) -> Result<Self> {
        let host_network =
            File::open("/proc/self/ns/net").context("open the host's network namespace")?;

        let mut users = None;
        if !pod.network_namespace.is_empty() {
            let network = join_network(&pod.network_namespace)?;
            if let Some(map) = pod.users {
                users = Some(UserNamespace::owning(&network, map)?);
            }
        }
        ensure!(
            users.is_some() == pod.users.is_some(),
            "a user namespace needs a network namespace"
        );

        enter_uts_and_ipc(pod, users.as_ref())?;
        sysctl::set_all(&pod.sysctls, users.as_ref())?;

        let label = Some(pod.mount_label.as_str()).filter(|label| !label.is_empty());
        let mounts = PodMountNamespace::create(pod_dir, label, users.as_ref())?;
        let init = if pod.share_pid {
            Some(reaper::start_init(&mounts, users.as_ref()).context("start the pod's init")?)
        } else {
            None
        };
        Ok(Self {
            mounts,
            host_network,
            users,
            init,
        })
    }

    /// Sets sysctls in the pod's namespaces.
    pub fn set_sysctls(&self, sysctls: &[Sysctl]) -> Result<()> {
        sysctl::set_all(sysctls, self.users.as_ref())
    }

    /// Returns the paths through which other processes on the host can reach what the apps share.
    pub fn shared_paths(&self) -> SharedPaths {
        let supervisor = format!("/proc/{}", std::process::id());
        let path_of = |held: BorrowedFd<'_>| format!("{supervisor}/fd/{}", held.as_raw_fd());

        let mut paths = SharedPaths {
            uts_namespace: format!("{supervisor}/ns/uts"),
            ipc_namespace: format!("{supervisor}/ns/ipc"),
            shm: path_of(self.mounts.shm()),
            ..SharedPaths::default()
        };
        if let Some(init) = self.init_pid() {
            paths.pid_namespace = format!("/proc/{init}/ns/pid");
        }
        if let Some(users) = &self.users {
            paths.user_namespace = path_of(users.as_fd());
        }
        paths
    }

    /// Returns the PID of the pod's init. Only a pod that shares its PID namespace has one.
    pub fn init_pid(&self) -> Option<Pid> {
        self.init.as_ref().map(|(pid, _)| *pid)
    }

    pub(super) fn init_pidfd(&self) -> Option<BorrowedFd<'_>> {
        self.init.as_ref().map(|(_, pidfd)| pidfd.as_fd())
    }
}

impl Drop for PodNamespaces {
    fn drop(&mut self) {
        if let Some(init) = self.init_pidfd() {
            // The init may be dead already.
            let _ = rustix::process::pidfd_send_signal(init, rustix::process::Signal::KILL);
        }
    }
}

/// Moves the caller into the network namespace that is mounted at `pin`, and returns it.
pub fn join_network(pin: &str) -> Result<File> {
    let action = || format!("join the network namespace {pin}");
    let namespace = File::open(pin).with_context(action)?;
    setns(&namespace, CloneFlags::CLONE_NEWNET)
        .map_err(std::io::Error::from)
        .with_context(action)?;
    Ok(namespace)
}

/// Moves the caller into new UTS and IPC namespaces, where the pod has its own, and sets the
/// hostname.
fn enter_uts_and_ipc(pod: &Pod, users: Option<&UserNamespace>) -> Result<()> {
    let has_own_uts = !pod.network_namespace.is_empty();
    let mut flags = CloneFlags::empty();
    flags.set(CloneFlags::CLONE_NEWUTS, has_own_uts);
    flags.set(CloneFlags::CLONE_NEWIPC, !pod.host_ipc);

    let entered = match users {
        Some(users) => enter_uts_and_ipc_owned_by(users),
        None => unshare(flags).map_err(Into::into),
    };
    entered.context("create the UTS and IPC namespaces")?;

    if has_own_uts && !pod.hostname.is_empty() {
        sethostname(&pod.hostname).context_with_code(Code::InvalidArgument, || {
            format!("set the hostname {}", pod.hostname)
        })?;
    }
    Ok(())
}

/// Joins UTS and IPC namespaces that a subprocess creates inside `users`, which must own them.
fn enter_uts_and_ipc_owned_by(users: &UserNamespace) -> Result<()> {
    let output = subprocess::run(|reporter| create_uts_and_ipc(users, reporter))?;
    for namespace in &output.namespaces {
        setns(namespace, CloneFlags::empty())?;
    }
    Ok(())
}

/// Runs in a subprocess. Creates the two namespaces inside `users`, and reports them.
fn create_uts_and_ipc(users: &UserNamespace, reporter: &Reporter) -> Result<()> {
    let own_namespaces = paths::open_dir("/proc/self/ns")?;
    users.enter()?;
    unshare(CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWIPC)?;

    for kind in ["uts", "ipc"] {
        let namespace = openat(&own_namespaces, kind, OFlags::RDONLY, Mode::empty())?;
        reporter.namespace(namespace.as_fd())?;
    }
    Ok(())
}
