//! Runs the only two processes of nacelle that apps can see. One is the init of a shared PID
//! namespace. The other is the parent of a command whose descendants are tracked.
//!
//! Neither keeps a descriptor or a capability, and each can make only the system calls that it
//! needs for waiting.

use std::convert::Infallible;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use linux::sys::process::{self, Forked, Spawn};
use linux::sys::seccomp;
use linux::users::UserNamespace;
use nix::sys::prctl;
use nix::unistd::Pid;

use super::report::Reporter;
use super::{credentials, spawn_reporting, stdio, subprocess};
use crate::assemble::PodMountNamespace;

/// Starts the init of a new PID namespace, and returns its PID and a pidfd. By then the init holds
/// nothing of the host, so it is safe for apps to see it.
pub fn start_init(
    mounts: &PodMountNamespace,
    users: Option<&UserNamespace>,
) -> Result<(Pid, OwnedFd)> {
    let output = subprocess::run(|reporter| run_init_helper(mounts, users, reporter))?;
    let pid = output.pid.context("it gave no sign")?;
    Ok((pid, process::open_pidfd(pid)?))
}

/// Runs in a subprocess. Enters the init's namespaces, and clones it as the supervisor's child.
fn run_init_helper(
    mounts: &PodMountNamespace,
    users: Option<&UserNamespace>,
    reporter: &Reporter,
) -> Result<()> {
    mounts.enter_empty_root()?;
    if let Some(users) = users {
        users.enter()?;
        users.become_root()?;
    }

    let options = Spawn {
        as_sibling: true,
        new_pid_namespace: true,
        ..Spawn::default()
    };
    let pid = spawn_reporting(options, reporter, |forked| run_init(forked, reporter))?;
    reporter.pid(pid);
    Ok(())
}

/// Runs in the init. It only sleeps, since the kernel reaps its children for it.
fn run_init(forked: &Forked, reporter: &Reporter) -> Result<Infallible> {
    prctl::set_name(c"nacelle-init")?;
    forked.ignore_children();
    drop_privileges(forked, &[reporter.as_fd()])?;

    // Closing the reporter tells the supervisor that the init is ready.
    forked.close_descriptors_except(&[])?;
    seccomp::allow_only(&[libc::SYS_ppoll, libc::SYS_restart_syscall])?;
    forked.sleep_for_ever()
}

/// Makes the caller the parent of the command's orphans, so that they can be found and reaped.
pub fn adopt_orphans() -> Result<()> {
    prctl::set_child_subreaper(true).context("become a subreaper")
}

/// Drops all privileges, reaps children until `command` exits, and exits with its code.
pub fn wait_for(forked: &Forked, command: Pid) -> ! {
    let allowed = [
        libc::SYS_wait4,
        libc::SYS_exit_group,
        libc::SYS_restart_syscall,
    ];
    if drop_privileges(forked, &[]).is_err() || seccomp::allow_only(&allowed).is_err() {
        // The reaper exits with the command's code, so killing the command reports the failure.
        let _ = process::signal(command, libc::SIGKILL);
    }
    forked.reap_until(command)
}

/// Gives up the standard streams, all capabilities, and all descriptors but `keep`.
fn drop_privileges(forked: &Forked, keep: &[BorrowedFd<'_>]) -> Result<()> {
    stdio::disconnect()?;
    forked.close_descriptors_except(keep)?;
    credentials::drop_all()
}
