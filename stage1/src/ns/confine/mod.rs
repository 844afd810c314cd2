//! Confines a process in an app. A start and an exec share this one path.
//!
//! The supervisor forks a helper. The helper enters the app's cgroups and namespaces, which it
//! first creates if this is a start. It then clones the real process as the supervisor's child.
//! That process finishes the root if it is the app's first, and always ends in
//! [`program::Program::run`]. Both processes stay non-dumpable until the exec, and tell the
//! supervisor the outcome over a [`report`] socket.
//!
//! The `start` and `exec` modules have one function for each of those processes.

mod cgroup_view;
mod credentials;
mod devices;
mod exec;
mod exec_failure;
mod filesystems;
mod home;
mod hooks;
mod inheritance;
mod masks;
pub mod mknod;
mod namespaces;
mod program;
mod reaper;
pub mod report;
mod scheduling;
mod start;
mod stdio;
mod subprocess;
mod sysctl;

use std::convert::Infallible;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result};
pub use exec::exec;
pub use hooks::spawn_poststop_helper;
use linux::cgroup::Cgroup;
use linux::sys::process::{self, Forked, SETUP_FAILED, Spawn};
pub use namespaces::{PodNamespaces, join_network};
use nix::unistd::Pid;
use oci_spec::runtime::Spec;
use protocol::{App, oci};
pub use start::start;
pub use stdio::{ChildStdio, set_terminal_size};

use self::report::Reporter;

/// What the supervisor hands to a helper. The supervisor drops it after the fork, which closes its
/// own copies of `stdio` and `reporter`.
pub struct Job<'a> {
    pub app: &'a App,
    /// The app's cgroup. For a start, it does not exist yet.
    pub cgroup: &'a Cgroup,
    pub pod: &'a PodNamespaces,
    pub stdio: ChildStdio,
    pub reporter: Reporter,
}

/// Reads as much of an app's spec as a helper needs.
type SpecLoader<'a> = &'a dyn Fn(&App) -> Result<Spec>;

/// Forks a helper that runs `body` with the app's spec, and reports the error if it fails.
///
/// The helper has no descriptors but the job's and those in `keep`. `body` must report the PID of
/// the real process.
fn fork_helper<'a>(
    job: &'a Job<'_>,
    mut keep: Vec<BorrowedFd<'a>>,
    load_spec: SpecLoader<'_>,
    body: impl FnOnce(&Spec) -> Result<()>,
) -> Result<Pid> {
    if let Some(users) = &job.pod.users {
        keep.push(users.as_fd());
    }
    keep.push(job.reporter.as_fd());

    let helper = process::spawn(Spawn::default(), |forked| {
        let outcome = prepare_helper(forked, job, &keep, load_spec).and_then(|spec| body(&spec));
        if let Err(error) = outcome {
            job.reporter.failure(&error);
        }
        0
    });
    helper.context("fork a helper")
}

/// Sets up a new helper's standard streams and closes its other descriptors. Returns the app's
/// spec.
fn prepare_helper(
    forked: &Forked,
    job: &Job<'_>,
    keep: &[BorrowedFd<'_>],
    load_spec: SpecLoader<'_>,
) -> Result<Spec> {
    job.stdio.install()?;
    forked.close_descriptors_except(keep)?;
    let spec = load_spec(job.app)?;

    let (root_uid, root_gid) = match &job.pod.users {
        Some(users) => (users.map.uid, users.map.gid),
        None => (0, 0),
    };
    let host_uid = root_uid.saturating_add(oci::process(&spec)?.user().uid());
    job.stdio.give_to_user(host_uid, root_gid)?;
    Ok(spec)
}

/// Clones a process that runs `body`. If `body` returns, the process reports the error and exits.
///
/// `body` should only borrow the caller's descriptors. It closes most of them by number, so
/// dropping their owners on an error would close them twice.
fn spawn_reporting(
    options: Spawn<'_>,
    reporter: &Reporter,
    body: impl FnOnce(&Forked) -> Result<Infallible>,
) -> Result<Pid> {
    let child = process::spawn(options, |forked| {
        let Err(error) = body(forked);
        reporter.failure(&error);
        SETUP_FAILED
    });
    child.context("create a process")
}
