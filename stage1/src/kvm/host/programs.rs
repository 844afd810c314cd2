//! Starts QEMU and the file server. Both are confined, so that a guest that takes over either finds
//! this pod's files and nothing else.

use std::convert::Infallible;
use std::ffi::CString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result};
use linux::cgroup::Cgroup;
use linux::sys::process::{self, Forked, SETUP_FAILED, Spawn};
use linux::{mounts, paths};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{Gid, Pid, Uid, setgroups, setresgid, setresuid};
use protocol::error::warn;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::mount::{MountPropagationFlags, mount_change};

use super::jail::{INITRAMFS, Jail, KERNEL};
use super::network::Network;
use super::options::Options;
use super::size::Sizes;
use super::{file_server, qemu};

const NOBODY: u32 = 65534;
/// QEMU's user ID is this plus the supervisor's PID, so no other process has it. Neither systemd
/// nor kubelet uses this range.
const FIRST_QEMU_ID: u32 = 0x7f00_0000;

/// What QEMU and the file server both run with.
pub struct VmmEnvironment<'a> {
    pub cgroup: &'a Cgroup,
    pub pod_dir: &'a Path,
    /// The socket that takes their own messages, along with the guest's console.
    pub console: &'a UnixStream,
}

/// Starts the file server on the mount `view`. Returns its PID, and the connection to it that QEMU
/// needs.
pub fn start_file_server(
    environment: &VmmEnvironment<'_>,
    options: &Options,
    view: &OwnedFd,
) -> Result<(Pid, UnixStream)> {
    let (listener, connection) = file_server::connect_ahead(paths::open_dir(environment.pod_dir)?)?;
    let arguments = file_server::arguments(&options.virtiofsd, &listener)?;
    let pid = spawn(
        environment,
        &options.virtiofsd,
        &arguments,
        &[listener.as_fd(), view.as_fd()],
        || {
            mounts::attach(view, paths::open_dir(file_server::SHARE_PATH)?)?;
            Ok(fcntl_setfd(view, FdFlags::CLOEXEC)?)
        },
    )?;
    Ok((pid, connection))
}

/// Starts QEMU in `jail`. `files` is connected to the file server, and `serial` and `monitor` to
/// the supervisor.
pub fn start_qemu(
    environment: &VmmEnvironment<'_>,
    options: &Options,
    jail: &Jail,
    sizes: Sizes,
    network: &Network,
    [files, serial, monitor]: [&UnixStream; 3],
) -> Result<Pid> {
    let machine = qemu::Machine {
        sizes,
        kernel: format!("/{KERNEL}"),
        initramfs: format!("/{INITRAMFS}"),
        init: jail.init,
        console: environment.console,
        serial,
        monitor,
        files,
        interfaces: &network.interfaces,
        taps: &network.taps,
    };
    let arguments = qemu::arguments(options, &machine);

    let mut inherited: Vec<_> = network.taps.iter().map(AsFd::as_fd).collect();
    inherited.extend([
        environment.console.as_fd(),
        serial.as_fd(),
        monitor.as_fd(),
        files.as_fd(),
        jail.as_fd(),
    ]);

    let id = qemu_user();
    spawn(environment, &options.qemu, &arguments, &inherited, || {
        jail.enter(options)?;
        fcntl_setfd(jail, FdFlags::CLOEXEC)?;
        become_user(id)
    })
}

/// Returns the user and group ID for a QEMU that this process starts.
pub fn qemu_user() -> u32 {
    if linux::users::is_rootless() {
        NOBODY
    } else {
        FIRST_QEMU_ID + std::process::id()
    }
}

fn become_user(id: u32) -> Result<()> {
    let uid = Uid::from_raw(id);
    let gid = Gid::from_raw(id);
    setgroups(&[])?;
    setresgid(gid, gid, gid)?;
    setresuid(uid, uid, uid)?;
    Ok(nix::sys::prctl::set_no_new_privs()?)
}

/// Runs `program` in its own PID, mount, network and IPC namespaces. The child keeps the
/// descriptors in `inherited`, and calls `prepare` just before it executes the program.
fn spawn(
    environment: &VmmEnvironment<'_>,
    program: &Path,
    arguments: &[String],
    inherited: &[BorrowedFd<'_>],
    prepare: impl FnOnce() -> Result<()>,
) -> Result<Pid> {
    let target_cgroup = environment.cgroup.create_v2()?;
    let options = Spawn {
        new_pid_namespace: true,
        cgroup: target_cgroup.as_ref().map(AsFd::as_fd),
        ..Spawn::default()
    };
    let child = process::spawn(options, |forked| {
        let Err(error) =
            confine_and_execute(forked, environment, program, arguments, inherited, prepare);
        warn(&error.context(format!("run {}", program.display())));
        SETUP_FAILED
    });
    child.with_context(|| format!("start {}", program.display()))
}

/// Gives the calling thread its own mount, network and IPC namespaces.
pub fn leave_host_namespaces() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWIPC)?;
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    Ok(mount_change("/", private)?)
}

/// The child's side of [`spawn`], which returns only if it fails.
fn confine_and_execute(
    forked: &Forked,
    environment: &VmmEnvironment<'_>,
    program: &Path,
    arguments: &[String],
    inherited: &[BorrowedFd<'_>],
    prepare: impl FnOnce() -> Result<()>,
) -> Result<Infallible> {
    rustix::stdio::dup2_stdout(environment.console)?;
    rustix::stdio::dup2_stderr(environment.console)?;
    forked.close_descriptors_except(inherited)?;
    for fd in inherited {
        fcntl_setfd(fd, FdFlags::empty())?;
    }

    environment.cgroup.enter_v1()?;
    linux::oom::set_score(0)?;
    leave_host_namespaces()?;
    prepare()?;
    forked.reset_signals()?;

    let mut argv = vec![CString::new(program.to_string_lossy().into_owned())?];
    for argument in arguments {
        argv.push(CString::new(argument.as_str())?);
    }
    Ok(nix::unistd::execve::<_, CString>(&argv[0], &argv, &[])?)
}
