//! Emulates `mknod` of harmless devices for an app in a user namespace, where the kernel allows
//! none. A node on the app's own filesystems could not be opened, so the host's node is
//! bind-mounted in its place.

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::str::SplitWhitespace;

use anyhow::{Context, Result};
use linux::mounts;
use linux::sys::notify::{Call, Listener};
use linux::sys::process::{self, Forked, Spawn};
use linux::sys::seccomp as bpf;
use nix::sched::{CloneFlags, setns};
use nix::unistd::{Gid, Pid, Uid, setfsgid, setfsuid, setgroups};
use rustix::fs::{Mode, OFlags, openat};
use rustix::io::Errno;
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use super::devices::STANDARD;

/// Each system call's number, and the index of the path among its arguments. The mode and the
/// device are the next two arguments.
const CALLS: &[(libc::c_long, u8)] = &[
    (libc::SYS_mknodat, 1),
    #[cfg(not(any(
        target_arch = "aarch64",
        target_arch = "riscv64",
        target_arch = "loongarch64"
    )))]
    (libc::SYS_mknod, 0),
];

/// Installs a filter that sends each `mknod` of a standard device to the returned listener. It
/// covers this process and its descendants. The kernel still refuses every other `mknod`, and a
/// profile that denies the call takes precedence.
pub fn intercept() -> Result<Listener> {
    let allow = bpf::answer(libc::SECCOMP_RET_ALLOW);
    let notify = bpf::answer(libc::SECCOMP_RET_USER_NOTIF);

    let mut program = bpf::unless_native(allow)?.to_vec();
    for &(number, path_index) in CALLS {
        // This block notifies only for a character device with one of the standard numbers.
        let mut block = vec![
            bpf::read_argument(path_index + 1),
            bpf::keep_bits(libc::S_IFMT),
            bpf::skip_if_equal(libc::S_IFCHR, 1, 0),
            allow,
            bpf::read_argument(path_index + 2),
        ];
        for (_, major, minor) in STANDARD {
            block.push(bpf::skip_if_equal(device_number(major, minor), 0, 1));
            block.push(notify);
        }
        block.push(allow);

        // Any other system call skips the block.
        program.extend([
            bpf::read(bpf::SYSCALL_NUMBER),
            bpf::skip_if_equal(number.try_into()?, 0, block.len().try_into()?),
        ]);
        program.extend(block);
    }
    program.push(allow);
    Listener::install(&program).context("intercept mknod")
}

/// Encodes a small device number as `mknod` takes it.
fn device_number(major: u32, minor: u32) -> u32 {
    major << 8 | minor
}

/// Forks a helper to answer the waiting call, because the path in it may hang. Returns the helper's
/// PID.
pub fn answer(listener: &Listener) -> io::Result<Pid> {
    let call = listener.receive()?;
    let helper = process::spawn(Spawn::default(), |forked| {
        let errno = match emulate(forked, listener, &call) {
            Ok(()) => 0,
            Err(error) => error.raw_os_error().unwrap_or(libc::EPERM),
        };
        listener.answer(&call, errno);
        0
    });
    if helper.is_err() {
        listener.answer(&call, libc::EAGAIN);
    }
    helper
}

/// Runs in the helper. Creates a file as the caller, and mounts the host's device on it.
fn emulate(forked: &Forked, listener: &Listener, call: &Call) -> io::Result<()> {
    forked.close_descriptors_except(&[listener.as_fd()])?;

    let &(_, path_index) = CALLS
        .iter()
        .find(|(number, _)| *number == libc::c_long::from(call.number))
        .ok_or(Errno::PERM)?;
    let path_index = usize::from(path_index);
    let path_address = call.args[path_index];
    let mode = call.args[path_index + 1];
    let device = call.args[path_index + 2];
    // Only mknodat has a directory before its path.
    let directory = if path_index == 1 {
        Some(call.args[0])
    } else {
        None
    };

    let caller = Caller::read(call, path_address, directory)?;
    listener.confirm(call)?;

    let node = copy_host_device(device)?;
    let permissions = Mode::from_raw_mode((mode & 0o777).try_into().unwrap_or(0));
    let target = caller.create_file(permissions)?;
    mounts::attach(node, target)
}

/// Returns a detached mount of the host's node for `device`, which must be a standard one.
fn copy_host_device(device: u64) -> io::Result<OwnedFd> {
    let (name, major, minor) = STANDARD
        .into_iter()
        .find(|&(_, major, minor)| device & 0xffff_ffff == u64::from(device_number(major, minor)))
        .ok_or(Errno::PERM)?;

    let node = mounts::copy_private(format!("/dev/{name}"))?;
    if rustix::fs::fstat(&node)?.st_rdev != rustix::fs::makedev(major, minor) {
        return Err(Errno::PERM.into());
    }
    Ok(node)
}

/// The state of the process that called `mknod`. It is all read before the call is confirmed, so it
/// cannot come from another process that has reused the PID.
struct Caller {
    path: CString,
    /// The directory that a relative `path` starts from.
    start: File,
    root: File,
    mount_namespace: File,
    user_namespace: File,
    /// The text of `/proc/PID/status`.
    status: String,
}

impl Caller {
    fn read(call: &Call, path_address: u64, directory: Option<u64>) -> io::Result<Self> {
        let in_proc = |file: &str| format!("/proc/{}/{file}", call.pid);

        let mut bytes = [0; libc::PATH_MAX.unsigned_abs() as usize];
        let length = File::open(in_proc("mem"))?
            .read_at(&mut bytes, path_address)
            .map_err(|_| Errno::FAULT)?;
        let path = CStr::from_bytes_until_nul(&bytes[..length])
            .map_err(|_| Errno::NAMETOOLONG)?
            .to_owned();

        let descriptor = directory
            .and_then(|fd| u32::try_from(fd & 0xffff_ffff).ok())
            .map(u32::cast_signed);
        let is_absolute = path.as_bytes().starts_with(b"/");
        let start = match descriptor {
            Some(fd) if fd != libc::AT_FDCWD && !is_absolute => {
                open_handle(&in_proc(&format!("fd/{fd}"))).map_err(|_| Errno::BADF)?
            }
            _ => open_handle(&in_proc("cwd"))?,
        };

        let mount_namespace = File::open(in_proc("ns/mnt"))?;
        let user_namespace = File::open(in_proc("ns/user"))?;
        let status = String::from_utf8_lossy(&fs::read(in_proc("status"))?).into();
        Ok(Self {
            path,
            start,
            root: open_handle(&in_proc("root"))?,
            mount_namespace,
            user_namespace,
            status,
        })
    }

    /// Returns the words of the status line that starts with `name`.
    fn status_field(&self, name: &str) -> SplitWhitespace<'_> {
        self.status
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .unwrap_or_default()
            .split_whitespace()
    }

    fn ids(&self, name: &str) -> impl DoubleEndedIterator<Item = u32> {
        self.status_field(name).filter_map(|id| id.parse().ok())
    }

    fn effective_capabilities(&self) -> Option<CapabilitySet> {
        let hex = self.status_field("CapEff:").next()?;
        let bits = u64::from_str_radix(hex, 16).ok()?;
        Some(CapabilitySet::from_bits_retain(bits))
    }

    /// Creates an empty file at the caller's path, with the caller's root, IDs and capabilities.
    /// Afterwards this process may mount in the caller's namespace.
    fn create_file(&self, mode: Mode) -> io::Result<OwnedFd> {
        let held = self.effective_capabilities().ok_or(Errno::PERM)?;
        if !held.contains(CapabilitySet::MKNOD) {
            return Err(Errno::PERM.into());
        }
        self.impersonate()?;

        let all = capabilities(None)?;
        let limited = CapabilitySets {
            effective: held & all.permitted,
            ..all
        };
        set_capabilities(None, limited)?;
        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::RDONLY | OFlags::CLOEXEC;
        let file = openat(&self.start, &self.path, flags, mode)?;
        set_capabilities(None, all)?;
        Ok(file)
    }

    /// Takes on the caller's namespaces, root, groups and filesystem IDs.
    fn impersonate(&self) -> io::Result<()> {
        // The filesystem ID is the last on each line.
        let uid = self.ids("Uid:").next_back().ok_or(Errno::PERM)?;
        let gid = self.ids("Gid:").next_back().ok_or(Errno::PERM)?;

        setns(&self.mount_namespace, CloneFlags::CLONE_NEWNS)?;
        rustix::process::fchdir(&self.root)?;
        rustix::process::chroot(".")?;

        let groups: Vec<_> = self.ids("Groups:").map(Gid::from_raw).collect();
        setgroups(&groups)?;
        setfsgid(Gid::from_raw(gid));
        setfsuid(Uid::from_raw(uid));

        // In the caller's user namespace, its capabilities reach exactly as far as they do for it.
        setns(&self.user_namespace, CloneFlags::CLONE_NEWUSER)?;
        nix::sys::prctl::set_dumpable(false)?;
        Ok(())
    }
}

fn open_handle(path: &str) -> rustix::io::Result<File> {
    rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).map(File::from)
}
