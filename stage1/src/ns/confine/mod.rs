//! The one way into an app.
//!
//! The supervisor forks a helper. The helper enters the app's cgroups and namespaces, making them first for a start,
//! and clones the real process as the supervisor's child. That process finishes the root if it is the app's first,
//! and then, start or exec, goes through [`Program::run`]. Both stay non-dumpable until the exec, and tell the
//! supervisor how it went over a [`report`] socket.

mod cgroup_view;
mod credentials;
mod devices;
mod errand;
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
mod stdio;
mod sysctl;
mod unrunnable;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use linux::cgroup::Cgroup;
use linux::sys::process::{self, Forked, SETUP_FAILED, Spawn};
use linux::users::UserNamespace;
use linux::{paths, resctrl};
pub use namespaces::{PodNamespaces, join_network};
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::Pid;
use oci_spec::runtime::{LinuxNamespaceType, Spec};
use protocol::{App, Exec, error_with_code, oci};
pub use stdio::{ChildStdio, set_terminal_size};

use self::cgroup_view::CgroupView;
use self::program::Program;
use self::report::Reporter;
use crate::assemble::{RootDevices, Tree, assemble, handover};

/// What the supervisor hands to a helper.
pub struct Job<'a> {
    pub app: &'a App,
    pub cgroup: &'a Cgroup,
    pub pod: &'a PodNamespaces,
    pub stdio: ChildStdio,
    pub reporter: Reporter,
}

/// Forks the helper that starts an app. `pid_target` is a pidfd of the app whose PID namespace it is to join.
pub fn start(job: &Job<'_>, pid_target: Option<BorrowedFd<'_>>) -> Result<Pid> {
    let (pod, users) = (job.pod, job.pod.users.as_ref());
    let pid_source = pid_target.or(pod.init());
    let handles = [
        Some(pod.stage.as_fd()),
        pid_source,
        job.app.has_hooks.then(|| pod.host_network.as_fd()),
    ];
    fork_helper(job, handles.into_iter().flatten().collect(), |spec| {
        let birthplace = job.cgroup.create_v2()?;
        job.cgroup.enter_v1()?;
        resctrl::join(spec, &job.app.id)?;
        oci::resources(spec)
            .map(|resources| job.cgroup.limit(resources))
            .transpose()?;
        // The kernel takes as long to verify the filter as we do to assemble the root.
        let restricting = errand::begin(|_| job.cgroup.restrict_devices(oci::device_rules(spec)))?;
        inheritance::set(oci::process(spec)?)?;
        let host = job
            .app
            .has_hooks
            .then(|| hooks::Host::open(&pod.host_network))
            .transpose()?;
        if host.is_none() {
            inheritance::set_labels(oci::process(spec)?)?;
        }
        let mut cgroup_view = CgroupView::open(job.cgroup, spec)?;
        let mut tree = assemble(
            job.app,
            spec,
            &pod.stage,
            users,
            RootDevices::Allowed,
            |step| job.reporter.step(step),
        )?;
        errand::finish(restricting)?;
        let (socket, turn) = host
            .as_ref()
            .map(|host| host.show(&mut tree, job.app).and_then(|()| hooks::turns()))
            .transpose()?
            .unzip();
        let hooks = hooks::Runner::new(job.app, spec, &job.reporter);
        if oci::joins(spec, LinuxNamespaceType::Pid) {
            let source = pid_source.ok_or_else(|| {
                error_with_code!(FailedPrecondition, "the pod shares no PID namespace")
            })?;
            setns(source, CloneFlags::CLONE_NEWPID).context("join the PID namespace")?;
        }
        if let Some(users) = users {
            let detached = tree
                .volumes
                .iter_mut()
                .flatten()
                .chain(cgroup_view.read_only_trees()?);
            handover::enter(users, &mut tree.root, detached)
                .context("take the mounts into the user namespace")?;
        }
        let options = Spawn {
            as_sibling: true,
            new_pid_namespace: oci::makes(spec, LinuxNamespaceType::Pid),
            cgroup: birthplace.as_ref().map(AsFd::as_fd),
        };
        let pid = spawn_reporting(options, &job.reporter, |forked| {
            let to_the_end: Vec<_> = turn
                .iter()
                .map(AsFd::as_fd)
                .chain([job.reporter.as_fd()])
                .collect();
            let keep = tree
                .descriptors()
                .chain(cgroup_view.descriptors())
                .chain(to_the_end.iter().copied());
            forked.close_descriptors_except(&keep.collect::<Vec<_>>())?;
            users.map(UserNamespace::become_root).transpose()?;
            let has_own_dev = furnish_root(job, spec, &tree, &cgroup_view)?;
            let hooked_pid = turn
                .as_ref()
                .map(|turn| hooks.before_pivot(turn))
                .transpose()?;
            hooked_pid
                .map(|_| inheritance::set_labels(oci::process(spec)?))
                .transpose()?;
            masks::apply(spec, &tree.root)?;
            filesystems::enter_root(spec, &tree.root)?;
            connect_stdio(job, spec, has_own_dev)?;
            let last_step = || hooked_pid.map_or(Ok(()), |pid| hooks.before_exec(pid));
            Program::of_app(job.app, spec)?.run(forked, &job.reporter, &to_the_end, last_step)
        })?;
        job.reporter.pid(pid);
        drop(turn);
        // Reported while the socket is open, or the process would be first, with a complaint about that.
        if let Some((host, socket)) = host.zip(socket)
            && let Err(error) = hooks.accompany(&host, &socket, pid)
        {
            job.reporter.failure(&error);
        }
        Ok(())
    })
}

/// Forks a helper for the `poststop` hooks of an app that has ended. Their failure is only worth a warning.
pub fn run_last_hooks(app: &App, pod: &PodNamespaces) -> Result<Pid> {
    let helper = process::spawn(Spawn::default(), |forked| {
        let run = || {
            forked.close_descriptors_except(&[pod.host_network.as_fd()])?;
            hooks::Host::open(&pod.host_network)?.enter()?;
            hooks::Runner::new(app, &oci::load(app)?, &report::channel()?.0).after_exit()
        };
        run()
            .inspect_err(protocol::error::warn)
            .map_or(SETUP_FAILED, |()| 0)
    });
    helper.context("fork a helper")
}

/// Forks the helper that runs `command` beside an app's first process, which `pid` and `pidfd` both name.
pub fn exec(job: &Job<'_>, command: &Exec, pid: Pid, pidfd: &OwnedFd) -> Result<Pid> {
    fork_helper(job, vec![pidfd.as_fd()], |spec| {
        let birthplace = job.cgroup.open_v2_beside(pid)?;
        job.cgroup.enter_v1()?;
        resctrl::join(spec, &job.app.id)?;
        inheritance::set(oci::process(spec)?)?;
        inheritance::set_labels(oci::process(spec)?)?;
        setns(pidfd, namespaces::of_app(spec)).context("enter the app's namespaces")?;
        job.pod
            .users
            .as_ref()
            .map(UserNamespace::enter)
            .transpose()?;

        let options = Spawn {
            as_sibling: true,
            cgroup: birthplace.as_ref().map(AsFd::as_fd),
            ..Spawn::default()
        };
        let pid = spawn_reporting(options, &job.reporter, |forked| {
            forked.close_descriptors_except(&[pidfd.as_fd(), job.reporter.as_fd()])?;
            // Only now: from within it, the helper's own cgroup would be out of sight, and the clone refused.
            if oci::makes(spec, LinuxNamespaceType::Cgroup) {
                setns(pidfd, CloneFlags::CLONE_NEWCGROUP)
                    .context("enter the app's cgroup namespace")?;
            }
            job.pod
                .users
                .as_ref()
                .map(UserNamespace::become_root)
                .transpose()?;
            let run = |forked: &Forked| {
                job.stdio.connect(
                    &paths::open_dir("/")?,
                    oci::process(spec)?.user(),
                    &job.reporter,
                )?;
                Program::of_command(job.app, spec, command)?.run(
                    forked,
                    &job.reporter,
                    &[job.reporter.as_fd()],
                    || Ok(()),
                )
            };
            if command.track_descendants {
                reaper::adopt_orphans()?;
                reaper::wait_for(
                    forked,
                    spawn_reporting(Spawn::default(), &job.reporter, run)?,
                );
            }
            run(forked)
        })?;
        job.reporter.pid(pid);
        Ok(())
    })
}

/// Returns whether `/dev` is the app's own, rather than a volume.
fn furnish_root(job: &Job<'_>, spec: &Spec, tree: &Tree, cgroup_view: &CgroupView) -> Result<bool> {
    if oci::makes(spec, LinuxNamespaceType::Cgroup) {
        unshare(CloneFlags::CLONE_NEWCGROUP).context("create the cgroup namespace")?;
    }
    let own_dev = filesystems::mount_all(job.app, spec, tree, cgroup_view, &job.reporter)?;
    devices::create(&tree.root, oci::devices(spec), own_dev.as_ref())?;
    program::create_working_directory(&tree.root, oci::process(spec)?)?;
    Ok(own_dev.is_some())
}

/// This comes after the pivot, so that the streams have their names in the final root, as `ttyname` needs.
fn connect_stdio(job: &Job<'_>, spec: &Spec, has_own_dev: bool) -> Result<()> {
    let root = paths::open_dir("/")?;
    let Some(terminal) = job
        .stdio
        .connect(&root, oci::process(spec)?.user(), &job.reporter)?
    else {
        return Ok(());
    };
    // Nothing is created in a /dev that is a volume, and nothing is mounted there that could spread to the host.
    if has_own_dev
        || (!oci::has_shared_root(spec) && paths::resolve(&root, Path::new("/dev/console")).is_ok())
    {
        devices::make_console(&root, &terminal)?;
    }
    Ok(())
}

/// `body` runs with the app's spec and no descriptor but the job's and `handles`, and reports the real process.
fn fork_helper<'a>(
    job: &'a Job<'_>,
    mut handles: Vec<BorrowedFd<'a>>,
    body: impl FnOnce(&Spec) -> Result<()>,
) -> Result<Pid> {
    handles.extend(
        job.pod
            .users
            .iter()
            .map(AsFd::as_fd)
            .chain([job.reporter.as_fd()]),
    );
    let helper = process::spawn(Spawn::default(), |forked| {
        let outcome = || {
            job.stdio.install()?;
            forked.close_descriptors_except(&handles)?;
            let spec = oci::load(job.app)?;
            let root = job
                .pod
                .users
                .as_ref()
                .map(|users| users.map)
                .unwrap_or_default();
            job.stdio.hand_over(
                root.uid.saturating_add(oci::process(&spec)?.user().uid()),
                root.gid,
            )?;
            body(&spec)
        };
        outcome().unwrap_or_else(|error| job.reporter.failure(&error));
        0
    });
    helper.context("fork a helper")
}

/// `body` either becomes another program, or says why not.
fn spawn_reporting(
    options: Spawn<'_>,
    reporter: &Reporter,
    body: impl FnOnce(&Forked) -> Result<std::convert::Infallible>,
) -> Result<Pid> {
    let child = process::spawn(options, |forked| {
        let Err(error) = body(forked);
        reporter.failure(&error);
        SETUP_FAILED
    });
    child.context("create a process")
}
