//! The two processes of ours that apps can see: the init of a shared PID namespace, and the parent of a command whose
//! descendants are tracked. Each keeps no descriptor and no capability, and can make only the calls that waiting takes.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result};
use linux::sys::process::{self, Forked, Spawn};
use linux::sys::seccomp;
use linux::users::UserNamespace;
use nix::sys::prctl;
use nix::unistd::Pid;

use super::{credentials, errand, spawn_reporting, stdio};
use crate::assemble::Stage;

/// Returns once the init holds nothing of the host, and so may be seen.
pub fn start_init(stage: &Stage, users: Option<&UserNamespace>) -> Result<(Pid, OwnedFd)> {
    let started = errand::run(|reporter| {
        stage.enter_void()?;
        users
            .map(|users| users.enter().and_then(|()| users.become_root()))
            .transpose()?;
        let options = Spawn {
            as_sibling: true,
            new_pid_namespace: true,
            ..Spawn::default()
        };
        reporter.pid(spawn_reporting(options, reporter, |forked| {
            prctl::set_name(c"nacelle-init")?;
            forked.ignore_children();
            disarm(forked, &[reporter.as_fd()])?;
            forked.close_descriptors_except(&[])?;
            seccomp::allow_only(&[libc::SYS_ppoll, libc::SYS_restart_syscall])?;
            forked.sleep_for_ever()
        })?);
        Ok(())
    })?;
    let pid = started.pid.context("it gave no sign")?;
    Ok((pid, process::open_pidfd(pid)?))
}

/// Orphans of the command then stay below us, where they can be found and are reaped.
pub fn adopt_orphans() -> Result<()> {
    prctl::set_child_subreaper(true).context("become a subreaper")
}

pub fn wait_for(forked: &Forked, command: Pid) -> ! {
    let allowed = [
        libc::SYS_wait4,
        libc::SYS_exit_group,
        libc::SYS_restart_syscall,
    ];
    if disarm(forked, &[]).is_err() || seccomp::allow_only(&allowed).is_err() {
        // Our exit code is the command's, so this is how the failure gets out.
        let _ = process::signal(command, libc::SIGKILL);
    }
    forked.reap_until(command)
}

fn disarm(forked: &Forked, keep: &[std::os::fd::BorrowedFd<'_>]) -> Result<()> {
    stdio::disconnect()?;
    forked.close_descriptors_except(keep)?;
    credentials::drop_all()
}
