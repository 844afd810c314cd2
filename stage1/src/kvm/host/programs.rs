//! Starts QEMU and the file server. Both are confined, so that a guest that takes over either finds
//! this pod's files and nothing else.

use std::convert::Infallible;
use std::ffi::CString;
use std::fs;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use anyhow::{Context, Result};
use linux::cgroup::Cgroup;
use linux::sys::process::{self, Forked, SETUP_FAILED, Spawn};
use linux::{mounts, paths};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{Gid, Pid, Uid, setgroups, setresgid, setresuid};
use protocol::Pod;
use protocol::error::warn;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::mount::{MountPropagationFlags, mount_change};

use super::jail::{INITRAMFS, Jail, KERNEL};
use super::network::Network;
use super::options::{Accelerator, Options};
use crate::kvm::guest::SHARE_TAG;

const NOBODY: u32 = 65534;
/// QEMU's user ID is this plus the supervisor's PID, so no other process has it. Neither systemd
/// nor kubelet uses this range.
const FIRST_QEMU_ID: u32 = 0x7f00_0000;
/// The memory that the guest's kernel and init need, beyond what the apps may use. Another 64th of
/// the apps' memory is added for page tables.
const KERNEL_MIB: u64 = 128;
/// The fixed part of the kernel's command line.
///
/// - `panic=-1` makes a panic end QEMU at once.
/// - `cryptomgr.notests` skips the ciphers' self-tests, which take a seventh of a boot.
/// - `percpu_alloc=page` keeps per-CPU memory out of huge pages, since accounting for one of those
///   takes 4 MiB.
const CMDLINE: &str = "quiet panic=-1 cryptomgr.notests percpu_alloc=page";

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
    let dir = paths::open_dir(environment.pod_dir)?;
    let path = paths::through_proc(&dir).join("virtiofs.sock");
    let listener = UnixListener::bind(&path)?;
    let connection = UnixStream::connect(&path)?;
    fs::remove_file(&path)?;

    let arguments = [
        format!("--fd={}", listener.as_raw_fd()),
        "--rlimit-nofile=0".into(),
        // With these, the server pivots into the share, gives up its other namespaces and most
        // capabilities, and filters its system calls.
        "-osource=/mnt,sandbox=namespace,modcaps=-mknod,cache=auto,xattr,announce_submounts,\
         log_level=err"
            .into(),
    ];
    let pid = spawn(
        environment,
        &options.virtiofsd,
        &arguments,
        &[listener.as_fd(), view.as_fd()],
        || {
            mounts::attach(view, paths::open_dir("/mnt")?)?;
            Ok(fcntl_setfd(view, FdFlags::CLOEXEC)?)
        },
    )?;
    Ok((pid, connection))
}

/// Starts QEMU in `jail`. `files` is connected to the file server, and `serial` to the supervisor.
pub fn start_qemu(
    environment: &VmmEnvironment<'_>,
    options: &Options,
    jail: &Jail,
    pod: &Pod,
    network: &Network,
    [files, serial]: [&UnixStream; 2],
) -> Result<Pid> {
    let arguments = qemu_arguments(environment, options, jail, pod, network, [files, serial]);

    let mut inherited: Vec<_> = network.taps.iter().map(AsFd::as_fd).collect();
    inherited.extend([
        environment.console.as_fd(),
        serial.as_fd(),
        files.as_fd(),
        jail.as_fd(),
    ]);

    let id = if linux::users::is_rootless() {
        NOBODY
    } else {
        FIRST_QEMU_ID + std::process::id()
    };
    spawn(environment, &options.qemu, &arguments, &inherited, || {
        jail.enter(options)?;
        fcntl_setfd(jail, FdFlags::CLOEXEC)?;
        become_user(id)
    })
}

fn guest_memory_mib(cgroup: &Cgroup, options: &Options, pod: &Pod) -> u64 {
    // The pod's limit is the sum over those apps that have one. kubelet limits the pod's cgroup
    // only if all of them do.
    let kubelet_cgroup = cgroup.parent().parent();
    let all_apps_are_limited = kubelet_cgroup
        .memory_usage()
        .is_ok_and(|memory| memory.limit.is_some());

    let limit = pod.memory_limit >> 20;
    if limit == 0 {
        return options.memory_mib;
    }
    let needed = limit + KERNEL_MIB + limit / 64;
    if all_apps_are_limited {
        needed
    } else {
        needed.max(options.memory_mib)
    }
}

fn qemu_arguments(
    environment: &VmmEnvironment<'_>,
    options: &Options,
    jail: &Jail,
    pod: &Pod,
    network: &Network,
    [files, serial]: [&UnixStream; 2],
) -> Vec<String> {
    let memory_mib = guest_memory_mib(environment.cgroup, options, pod);
    let cpus = pod.millicpus.div_ceil(1000).max(options.cpus);
    let (machine, console, emulated_cpu) = if cfg!(target_arch = "x86_64") {
        // Hide the fast string instructions. A guest would copy with them, and they are emulated
        // byte by byte.
        (
            "q35,sata=off,smbus=off,vmport=off",
            "ttyS0",
            "max,erms=off,fsrm=off",
        )
    } else {
        ("virt", "ttyAMA0", "max")
    };
    // `tb-size` caps the translated code, which alone could otherwise take a gigabyte.
    let (accel, cpu) = if options.accel == Accelerator::Kvm {
        ("kvm", "host")
    } else {
        ("tcg,tb-size=16", emulated_cpu)
    };

    let mut words = format!(
        "-machine {machine},memory-backend=memory -accel {accel} -cpu {cpu} -smp {cpus} \
         -m {memory_mib}M -object memory-backend-memfd,id=memory,size={memory_mib}M,share=on \
         -nodefaults -no-user-config -no-reboot -display none \
         -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny \
         -kernel /{KERNEL} -initrd /{INITRAMFS} \
         -chardev socket,id=console,fd={} -serial chardev:console \
         -chardev socket,id=serial,fd={} -device virtio-serial-pci,max_ports=2 \
         -device virtserialport,chardev=serial \
         -chardev socket,id=files,fd={} -device vhost-user-fs-pci,chardev=files,tag={SHARE_TAG} \
         -device virtio-balloon-pci,free-page-reporting=on",
        environment.console.as_raw_fd(),
        serial.as_raw_fd(),
        files.as_raw_fd(),
    );
    for (index, (interface, tap)) in network.interfaces.iter().zip(&network.taps).enumerate() {
        let mac = interface
            .mac
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect::<Vec<_>>()
            .join(":");
        words += &format!(
            " -netdev tap,id=net{index},fd={} \
             -device virtio-net-pci,netdev=net{index},mac={mac},romfile=",
            tap.as_raw_fd()
        );
    }

    let mut arguments: Vec<_> = words.split(' ').map(String::from).collect();
    arguments.extend([
        "-append".into(),
        format!(
            "console={console} {CMDLINE} {} rdinit={} --guest",
            options.cmdline, jail.init
        ),
    ]);
    arguments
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
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWIPC)?;
    mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )?;
    prepare()?;
    forked.reset_signals()?;

    let mut argv = vec![CString::new(program.to_string_lossy().into_owned())?];
    for argument in arguments {
        argv.push(CString::new(argument.as_str())?);
    }
    Ok(nix::unistd::execve::<_, CString>(&argv[0], &argv, &[])?)
}
