//! Starting QEMU and the file server. A guest that takes either over finds this pod's files and nothing else.

use std::convert::Infallible;
use std::ffi::CString;
use std::fs;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use anyhow::{Context, Result};
use linux::cgroup::Cgroup;
use linux::sys::process::{self, SETUP_FAILED, Spawn};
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
/// With the supervisor's PID added, an ID that no other process has, in a range that neither systemd nor kubelet uses.
const FIRST_QEMU_ID: u32 = 0x7f00_0000;
/// What the guest's kernel and init need, beyond the memory that the apps may use: this, and a 64th for page tables.
const KERNEL_MIB: u64 = 128;
/// A panic ends QEMU at once. The ciphers' self-tests are a seventh of a boot. Per-CPU memory is otherwise laid out in
/// huge pages, and accounting for one of those takes 4 MiB.
const CMDLINE: &str = "quiet panic=-1 cryptomgr.notests percpu_alloc=page";

/// Where both run, and where their own complaints go, along with the guest's console.
pub struct Site<'a> {
    pub cgroup: &'a Cgroup,
    pub pod_dir: &'a Path,
    pub console: &'a UnixStream,
}

/// Returns its PID, and the connection to it that QEMU needs.
pub fn start_file_server(
    site: &Site<'_>,
    options: &Options,
    view: &OwnedFd,
) -> Result<(Pid, UnixStream)> {
    let dir = paths::open_dir(site.pod_dir)?;
    let path = paths::through_proc(&dir).join("virtiofs.sock");
    let listener = UnixListener::bind(&path)?;
    let connection = UnixStream::connect(&path)
        .and_then(|connection| fs::remove_file(&path).map(|()| connection))?;
    let arguments = [
        format!("--fd={}", listener.as_raw_fd()),
        "--rlimit-nofile=0".into(),
        // It pivots into the share, gives up its other namespaces and most capabilities, and filters its system calls.
        "-osource=/mnt,sandbox=namespace,modcaps=-mknod,cache=auto,xattr,announce_submounts,log_level=err".into(),
    ];
    let pid = spawn(
        site,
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

pub fn start_qemu(
    site: &Site<'_>,
    options: &Options,
    jail: &Jail,
    pod: &Pod,
    network: &Network,
    [files, serial]: [&UnixStream; 2],
) -> Result<Pid> {
    // The limits are the sum of those that its apps have. Only if all have one does kubelet limit the pod's cgroup.
    let is_whole = site
        .cgroup
        .parent()
        .parent()
        .memory_usage()
        .is_ok_and(|memory| memory.limit.is_some());
    let memory_mib = match pod.memory_limit >> 20 {
        0 => options.memory_mib,
        limit => {
            (limit + KERNEL_MIB + limit / 64).max(if is_whole { 0 } else { options.memory_mib })
        }
    };
    let cpus = pod.millicpus.div_ceil(1000).max(options.cpus);
    let (machine, console, emulated_cpu) = if cfg!(target_arch = "x86_64") {
        // A guest that is promised fast string instructions copies with them, and they are emulated byte by byte.
        (
            "q35,sata=off,smbus=off,vmport=off",
            "ttyS0",
            "max,erms=off,fsrm=off",
        )
    } else {
        ("virt", "ttyAMA0", "max")
    };
    // Without a cap, the translated code alone can take a gigabyte.
    let (accel, cpu) = if options.accel == Accelerator::Kvm {
        ("kvm", "host")
    } else {
        ("tcg,tb-size=16", emulated_cpu)
    };
    let mut words = format!(
        "-machine {machine},memory-backend=memory -accel {accel} -cpu {cpu} -smp {cpus} -m {memory_mib}M \
         -object memory-backend-memfd,id=memory,size={memory_mib}M,share=on -nodefaults -no-user-config -no-reboot -display none \
         -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny -kernel /{KERNEL} -initrd /{INITRAMFS} \
         -chardev socket,id=console,fd={} -serial chardev:console \
         -chardev socket,id=serial,fd={} -device virtio-serial-pci,max_ports=2 -device virtserialport,chardev=serial \
         -chardev socket,id=files,fd={} -device vhost-user-fs-pci,chardev=files,tag={SHARE_TAG} \
         -device virtio-balloon-pci,free-page-reporting=on",
        site.console.as_raw_fd(),
        serial.as_raw_fd(),
        files.as_raw_fd(),
    );
    for (place, (interface, tap)) in network.interfaces.iter().zip(&network.taps).enumerate() {
        let mac = interface
            .mac
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect::<Vec<_>>()
            .join(":");
        words += &format!(
            " -netdev tap,id=net{place},fd={} -device virtio-net-pci,netdev=net{place},mac={mac},romfile=",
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
    let sockets = [site.console, serial, files].map(AsFd::as_fd);
    let inherited: Vec<_> = network
        .taps
        .iter()
        .map(AsFd::as_fd)
        .chain(sockets)
        .chain([jail.as_fd()])
        .collect();
    let id = if linux::users::is_rootless() {
        NOBODY
    } else {
        FIRST_QEMU_ID + std::process::id()
    };
    spawn(site, &options.qemu, &arguments, &inherited, || {
        jail.enter(options)?;
        fcntl_setfd(jail, FdFlags::CLOEXEC)?;
        become_user(id)
    })
}

fn become_user(id: u32) -> Result<()> {
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    setgroups(&[])
        .and_then(|()| setresgid(gid, gid, gid))
        .and_then(|()| setresuid(uid, uid, uid))?;
    Ok(nix::sys::prctl::set_no_new_privs()?)
}

/// In PID, mount, network and IPC namespaces of its own.
fn spawn(
    site: &Site<'_>,
    program: &Path,
    arguments: &[String],
    inherited: &[BorrowedFd<'_>],
    prepare: impl FnOnce() -> Result<()>,
) -> Result<Pid> {
    let birthplace = site.cgroup.create_v2()?;
    let options = Spawn {
        new_pid_namespace: true,
        cgroup: birthplace.as_ref().map(AsFd::as_fd),
        ..Spawn::default()
    };
    let child = process::spawn(options, |forked| {
        let run = || -> Result<Infallible> {
            rustix::stdio::dup2_stdout(site.console)
                .and_then(|()| rustix::stdio::dup2_stderr(site.console))?;
            forked.close_descriptors_except(inherited)?;
            inherited
                .iter()
                .try_for_each(|fd| fcntl_setfd(fd, FdFlags::empty()))?;
            site.cgroup.enter_v1()?;
            linux::oom::set_score(0)?;
            unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWIPC)?;
            mount_change(
                "/",
                MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
            )?;
            prepare()?;
            forked.reset_signals()?;
            let words = [program.to_string_lossy().into_owned()]
                .into_iter()
                .chain(arguments.iter().cloned());
            let argv = words.map(CString::new).collect::<Result<Vec<_>, _>>()?;
            Ok(nix::unistd::execve::<_, CString>(&argv[0], &argv, &[])?)
        };
        let Err(error) = run();
        warn(&error.context(format!("run {}", program.display())));
        SETUP_FAILED
    });
    child.with_context(|| format!("start {}", program.display()))
}
