//! Starts an app. The supervisor runs [`start`], its helper runs [`run_helper`], and the app's
//! first process runs [`run_first_process`].

use std::convert::Infallible;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use anyhow::{Context, Result};
use linux::cgroup::Cgroup;
use linux::sys::process::{Forked, Spawn};
use linux::users::UserNamespace;
use linux::{paths, resctrl};
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::Pid;
use oci_spec::runtime::{Linux, LinuxIdMapping, LinuxNamespaceType, Spec};
use protocol::{bail_with_code, oci};

use super::cgroup_view::CgroupView;
use super::hooks::{self, HookSyncSocket, HostNamespaces};
use super::program::{self, Program};
use super::{Job, devices, filesystems, fork_helper, inheritance, masks, spawn_reporting, sysctl};
use crate::assemble::{RootDevices, Tree, assemble, handover};

/// Forks the helper that starts an app, and returns the helper's PID. `pid_target` is a pidfd of
/// another app, whose PID namespace this one is to join.
pub fn start(job: &Job<'_>, pid_target: Option<BorrowedFd<'_>>) -> Result<Pid> {
    let pid_source = pid_target.or(job.pod.init_pidfd());

    let mut keep = vec![job.pod.mounts.as_fd()];
    if let Some(pidfd) = pid_source {
        keep.push(pidfd);
    }
    if job.app.has_hooks {
        keep.push(job.pod.host_network.as_fd());
    }
    fork_helper(job, keep, &oci::load, |spec| {
        run_helper(job, spec, pid_source)
    })
}

/// Runs in the helper. Creates the app's cgroups and its root, and clones its first process.
fn run_helper(job: &Job<'_>, spec: &Spec, pid_source: Option<BorrowedFd<'_>>) -> Result<()> {
    let users = job.pod.users.as_ref();

    let mut target_cgroup = job.cgroup.create_v2()?;
    job.cgroup.enter_new_v1()?;
    resctrl::join(spec, &job.app.id)?;
    if let Some(resources) = oci::resources(spec) {
        job.cgroup.limit_new(resources)?;
    }
    let mut visible_cgroup = job.cgroup.clone();
    if job.app.delegates_cgroup {
        visible_cgroup = delegate_cgroup(job, spec)?;
        target_cgroup = visible_cgroup.create_v2()?;
    }
    sysctl::set_all(&job.app.sysctls, users)?;
    job.cgroup
        .restrict_devices(oci::device_rules(spec), job.app.device_filter)?;

    inheritance::set(oci::process(spec)?)?;
    let host = if job.app.has_hooks {
        // The first process sets the labels itself, after the hooks that run unconfined.
        Some(HostNamespaces::open(&job.pod.host_network)?)
    } else {
        inheritance::set_labels(oci::process(spec)?)?;
        None
    };

    let mut cgroup_view = CgroupView::open(&visible_cgroup, spec)?;
    let mut tree = assemble(
        job.app,
        spec,
        &job.pod.mounts,
        users,
        RootDevices::Allowed,
        |step| job.reporter.step(step),
    )?;

    let (helper_socket, app_socket) = match &host {
        Some(host) => {
            host.mount_root(&mut tree, job.app)?;
            let (helper_socket, app_socket) = HookSyncSocket::pair()?;
            (Some(helper_socket), Some(app_socket))
        }
        None => (None, None),
    };

    if oci::joins(spec, LinuxNamespaceType::Pid) {
        join_pid_namespace(pid_source)?;
    }
    if let Some(users) = users {
        if !job.app.delegates_cgroup {
            cgroup_view.make_read_only()?;
        }
        enter_user_namespace(users, &mut tree, &mut cgroup_view)?;
    }

    let options = Spawn {
        as_sibling: true,
        new_pid_namespace: oci::makes(spec, LinuxNamespaceType::Pid),
        cgroup: target_cgroup.as_ref().map(AsFd::as_fd),
    };
    let pid = spawn_reporting(options, &job.reporter, |forked| {
        run_first_process(forked, job, spec, &tree, &cgroup_view, app_socket.as_ref())
    })?;
    job.reporter.pid(pid);
    // The helper closes its copy, so that it reads an end of file when the process closes its own.
    drop(app_socket);

    if let Some((host, socket)) = host.zip(helper_socket) {
        let hooks = hooks::Runner::new(job.app, spec, &job.reporter);
        // A hook's failure is reported here, while the socket is still open. Otherwise the process
        // would be first to report, with an error about the closed socket.
        if let Err(error) = hooks.run_runtime_hooks(&host, &socket, pid) {
            job.reporter.failure(&error);
        }
    }
    Ok(())
}

/// Returns a cgroup below the app's, in which the app's user may make further ones.
fn delegate_cgroup(job: &Job<'_>, spec: &Spec) -> Result<Cgroup> {
    let user = oci::process(spec)?.user();
    let first_on_host = |mappings| match oci::list(spec, mappings).first() {
        Some(mapping) => LinuxIdMapping::host_id(mapping),
        None => 0,
    };
    let uid = first_on_host(Linux::uid_mappings) + user.uid();
    let gid = first_on_host(Linux::gid_mappings) + user.gid();
    let delegated = job.cgroup.delegate_to(uid, gid)?;

    // The app gets a copy of its limits, because programs size themselves by them.
    if let Some(resources) = oci::resources(spec) {
        delegated.limit_new(resources)?;
    }
    Ok(delegated)
}

/// Makes the helper's future children join the PID namespace of the pidfd `source`.
fn join_pid_namespace(source: Option<BorrowedFd<'_>>) -> Result<()> {
    let Some(source) = source else {
        bail_with_code!(FailedPrecondition, "the pod shares no PID namespace");
    };
    setns(source, CloneFlags::CLONE_NEWPID).context("join the PID namespace")
}

/// Moves the helper into the pod's user namespace, with all of the mounts that it has prepared.
fn enter_user_namespace(
    users: &UserNamespace,
    tree: &mut Tree,
    cgroup_view: &mut CgroupView,
) -> Result<()> {
    let volumes = tree.volumes.iter_mut().flatten();
    let detached = volumes.chain(cgroup_view.mounts());
    handover::enter(users, &mut tree.root, detached)
        .context("take the mounts into the user namespace")
}

/// Runs in the app's first process. Finishes the root, pivots into it, and executes the app's
/// program. `hook_socket` is present if the app has hooks.
fn run_first_process(
    forked: &Forked,
    job: &Job<'_>,
    spec: &Spec,
    tree: &Tree,
    cgroup_view: &CgroupView,
    hook_socket: Option<&HookSyncSocket>,
) -> Result<Infallible> {
    let mut keep_until_exec = Vec::new();
    if let Some(socket) = hook_socket {
        keep_until_exec.push(socket.as_fd());
    }
    keep_until_exec.push(job.reporter.as_fd());

    let mut keep: Vec<_> = tree.descriptors().collect();
    keep.extend(cgroup_view.descriptors());
    keep.extend(&keep_until_exec);
    forked.close_descriptors_except(&keep)?;

    if let Some(users) = &job.pod.users {
        users.become_root()?;
    }
    let has_own_dev = populate_root(job, spec, tree, cgroup_view)?;

    let hooks = hooks::Runner::new(job.app, spec, &job.reporter);
    let mut host_pid = None;
    if let Some(socket) = hook_socket {
        host_pid = Some(hooks.before_pivot(socket)?);
        inheritance::set_labels(oci::process(spec)?)?;
    }

    masks::apply(spec, &tree.root)?;
    filesystems::enter_root(spec, &tree.root)?;
    connect_stdio(job, spec, has_own_dev)?;

    let program = Program::of_app(job.app, spec)?;
    program.run(forked, &job.reporter, &keep_until_exec, || match host_pid {
        Some(pid) => hooks.before_exec(pid),
        None => Ok(()),
    })
}

/// Creates the app's mounts, devices and working directory. Returns whether `/dev` is the app's
/// own, rather than a volume.
fn populate_root(
    job: &Job<'_>,
    spec: &Spec,
    tree: &Tree,
    cgroup_view: &CgroupView,
) -> Result<bool> {
    if oci::makes(spec, LinuxNamespaceType::Cgroup) {
        unshare(CloneFlags::CLONE_NEWCGROUP).context("create the cgroup namespace")?;
    }
    let own_dev = filesystems::mount_all(job.app, spec, tree, cgroup_view, &job.reporter)?;
    devices::create(&tree.root, oci::devices(spec), own_dev.as_ref())?;
    program::create_working_directory(&tree.root, oci::process(spec)?)?;
    Ok(own_dev.is_some())
}

/// Connects the standard streams, and binds a terminal to `/dev/console`. This must follow the
/// pivot, because `ttyname` needs the streams to have their names in the final root.
fn connect_stdio(job: &Job<'_>, spec: &Spec, has_own_dev: bool) -> Result<()> {
    let root = paths::open_dir("/")?;
    let user = oci::process(spec)?.user();
    let Some(terminal) = job.stdio.connect(&root, user, &job.reporter)? else {
        return Ok(());
    };

    // If /dev is a volume, nothing is created in it, and nothing is mounted there that could
    // propagate to the host.
    let console = Path::new("/dev/console");
    if has_own_dev || (!oci::has_shared_root(spec) && paths::resolve(&root, console).is_ok()) {
        devices::make_console(&root, &terminal)?;
    }
    Ok(())
}
