//! Runs a command in a running app. The supervisor runs [`exec`], its helper runs [`run_helper`],
//! and the helper's clone runs [`run_in_app`]. That clone either becomes the command, in
//! [`run_command`], or stays as the command's parent, in [`run_reaper`].

use std::convert::Infallible;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result};
use linux::sys::process::{Forked, Spawn};
use linux::{paths, resctrl};
use nix::sched::{CloneFlags, setns};
use nix::unistd::Pid;
use oci_spec::runtime::{LinuxNamespaceType, Spec};
use protocol::{App, Exec, oci};

use super::program::Program;
use super::{Job, fork_helper, inheritance, namespaces, reaper, spawn_reporting};

/// Forks the helper that runs `command` in an app, and returns the helper's PID. `app_pid` and
/// `app_pidfd` both name the app's first process.
pub fn exec(job: &Job<'_>, command: &Exec, app_pid: Pid, app_pidfd: &OwnedFd) -> Result<Pid> {
    let load = |app: &App| load_spec(app, command);
    fork_helper(job, vec![app_pidfd.as_fd()], &load, |spec| {
        run_helper(job, spec, command, app_pid, app_pidfd)
    })
}

/// Returns the app's spec, with the command's own user if it has one.
fn load_spec(app: &App, command: &Exec) -> Result<Spec> {
    let mut spec = oci::load_for_exec(app)?;
    if let Some(asked) = &command.user
        && let Some(process) = spec.process_mut()
    {
        let user = process.user_mut();
        user.set_uid(asked.uid);
        user.set_gid(asked.gid);
        user.set_additional_gids(Some(asked.groups.clone()));
    }
    Ok(spec)
}

/// Runs in the helper. Enters the app's cgroups and namespaces, and clones a process there.
fn run_helper(
    job: &Job<'_>,
    spec: &Spec,
    command: &Exec,
    app_pid: Pid,
    app_pidfd: &OwnedFd,
) -> Result<()> {
    let target_cgroup = if job.app.delegates_cgroup {
        job.cgroup.delegated().open_v2_beside(app_pid)?
    } else {
        job.cgroup.open_v2_beside(app_pid)?
    };
    job.cgroup.enter_v1()?;
    resctrl::join(spec, &job.app.id)?;

    inheritance::set(oci::process(spec)?)?;
    inheritance::set_labels(oci::process(spec)?)?;

    setns(app_pidfd, namespaces::of_app(spec)).context("enter the app's namespaces")?;
    if let Some(users) = &job.pod.users {
        users.enter()?;
    }

    let options = Spawn {
        as_sibling: true,
        cgroup: target_cgroup.as_ref().map(AsFd::as_fd),
        ..Spawn::default()
    };
    let pid = spawn_reporting(options, &job.reporter, |forked| {
        run_in_app(forked, job, spec, command, app_pidfd)
    })?;
    job.reporter.pid(pid);
    Ok(())
}

/// Runs in the helper's clone, which is the supervisor's child. Finishes entering the app, and then
/// becomes the command or its reaper.
fn run_in_app(
    forked: &Forked,
    job: &Job<'_>,
    spec: &Spec,
    command: &Exec,
    app_pidfd: &OwnedFd,
) -> Result<Infallible> {
    forked.close_descriptors_except(&[app_pidfd.as_fd(), job.reporter.as_fd()])?;

    // The helper cannot enter the cgroup namespace. Its own cgroup would be out of sight from
    // there, and the kernel would refuse the clone.
    if oci::makes(spec, LinuxNamespaceType::Cgroup) {
        setns(app_pidfd, CloneFlags::CLONE_NEWCGROUP)
            .context("enter the app's cgroup namespace")?;
    }
    if let Some(users) = &job.pod.users {
        users.become_root()?;
    }

    if command.track_descendants {
        run_reaper(forked, job, spec, command)
    } else {
        run_command(forked, job, spec, command)
    }
}

/// Forks the command, and stays as the ancestor of all that it starts. Exits as the command does.
fn run_reaper(forked: &Forked, job: &Job<'_>, spec: &Spec, command: &Exec) -> Result<Infallible> {
    reaper::adopt_orphans()?;
    let pid = spawn_reporting(Spawn::default(), &job.reporter, |forked| {
        run_command(forked, job, spec, command)
    })?;
    reaper::wait_for(forked, pid)
}

/// Runs in the command's own process, and executes the command.
fn run_command(forked: &Forked, job: &Job<'_>, spec: &Spec, command: &Exec) -> Result<Infallible> {
    connect_stdio(job, spec)?;
    let program = Program::of_command(job.app, spec, command)?;
    program.run(forked, &job.reporter, &[job.reporter.as_fd()], || Ok(()))
}

fn connect_stdio(job: &Job<'_>, spec: &Spec) -> Result<()> {
    let root = paths::open_dir("/")?;
    let user = oci::process(spec)?.user();
    job.stdio.connect(&root, user, &job.reporter)?;
    Ok(())
}
