//! `mknod` of a harmless device, on behalf of an app in a user namespace, where the kernel allows none. A node made on
//! the app's own filesystems could not be opened, so the host's is bound in its place.

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use linux::mounts;
use linux::sys::notify::{Call, Listener};
use linux::sys::process::{self, Spawn};
use linux::sys::seccomp as bpf;
use nix::sched::{CloneFlags, setns};
use nix::unistd::{Gid, Pid, Uid, setfsgid, setfsuid, setgroups};
use rustix::fs::{Mode, OFlags, openat};
use rustix::io::Errno;
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use super::devices::STANDARD;

/// Each system call's number, and the place of the path among its arguments. The mode and the device follow it.
const CALLS: &[(libc::c_long, u8)] = &[
    (libc::SYS_mknodat, 1),
    #[cfg(not(any(
        target_arch = "aarch64",
        target_arch = "riscv64",
        target_arch = "loongarch64"
    )))]
    (libc::SYS_mknod, 0),
];

/// From now on this process and its descendants ask the listener. Every other `mknod` is the kernel's to refuse, and a
/// profile that denies the call still wins.
pub fn intercept() -> Result<Listener> {
    let (allow, ask) = (
        bpf::answer(libc::SECCOMP_RET_ALLOW),
        bpf::answer(libc::SECCOMP_RET_USER_NOTIF),
    );
    let mut program = bpf::unless_native(allow)?.to_vec();
    for &(number, path_at) in CALLS {
        let mut block = vec![
            bpf::read_argument(path_at + 1),
            bpf::keep_bits(libc::S_IFMT),
            bpf::skip_if_equal(libc::S_IFCHR, 1, 0),
            allow,
        ];
        block.push(bpf::read_argument(path_at + 2));
        block.extend(
            STANDARD
                .iter()
                .flat_map(|(_, major, minor)| [bpf::skip_if_equal(major << 8 | minor, 0, 1), ask]),
        );
        block.push(allow);
        program.extend([
            bpf::read(bpf::SYSCALL_NUMBER),
            bpf::skip_if_equal(number.try_into()?, 0, block.len().try_into()?),
        ]);
        program.extend(block);
    }
    program.push(allow);
    Listener::install(&program).context("intercept mknod")
}

/// Forks a helper that answers the waiting call, since the path in it may hang.
pub fn answer(listener: &Listener) -> io::Result<Pid> {
    let call = listener.receive()?;
    let helper = process::spawn(Spawn::default(), |forked| {
        let outcome = forked
            .close_descriptors_except(&[listener.as_fd()])
            .and_then(|()| perform(listener, &call));
        listener.answer(
            &call,
            outcome
                .err()
                .map_or(0, |error| error.raw_os_error().unwrap_or(libc::EPERM)),
        );
        0
    });
    helper.inspect_err(|_| listener.answer(&call, libc::EAGAIN))
}

/// All that is known of the caller. It is read once, before the call is confirmed, so it is the caller's own.
struct Caller {
    path: CString,
    start: File,
    root: File,
    mounts: File,
    users: File,
    status: String,
}

fn perform(listener: &Listener, call: &Call) -> io::Result<()> {
    let &(_, path_at) = CALLS
        .iter()
        .find(|(number, _)| *number == libc::c_long::from(call.number))
        .ok_or(Errno::PERM)?;
    let [address, mode, device] = [0, 1, 2].map(|offset| call.args[usize::from(path_at) + offset]);
    let caller = Caller::read(call, address, (path_at == 1).then_some(call.args[0]))?;
    listener.confirm(call)?;

    let (name, major, minor) = STANDARD
        .into_iter()
        .find(|(_, major, minor)| device & 0xffff_ffff == u64::from(major << 8 | minor))
        .ok_or(Errno::PERM)?;
    let node = mounts::copy_private(format!("/dev/{name}"))?;
    if rustix::fs::fstat(&node)?.st_rdev != rustix::fs::makedev(major, minor) {
        return Err(Errno::PERM.into());
    }
    let target = caller.create_file(Mode::from_raw_mode((mode & 0o777).try_into().unwrap_or(0)))?;
    mounts::attach(node, target)
}

impl Caller {
    fn read(call: &Call, address: u64, directory: Option<u64>) -> io::Result<Self> {
        let at = |file: &str| format!("/proc/{}/{file}", call.pid);
        let handle = |file: &str| {
            rustix::fs::open(at(file), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
                .map(File::from)
        };
        let mut bytes = [0; libc::PATH_MAX.unsigned_abs() as usize];
        let length = File::open(at("mem"))?
            .read_at(&mut bytes, address)
            .map_err(|_| Errno::FAULT)?;
        let path = CStr::from_bytes_until_nul(&bytes[..length])
            .map_err(|_| Errno::NAMETOOLONG)?
            .to_owned();
        let descriptor = directory
            .and_then(|fd| u32::try_from(fd & 0xffff_ffff).ok())
            .map(u32::cast_signed);
        let start = match descriptor
            .filter(|fd| *fd != libc::AT_FDCWD && !path.as_bytes().starts_with(b"/"))
        {
            Some(fd) => handle(&format!("fd/{fd}")).map_err(|_| Errno::BADF)?,
            None => handle("cwd")?,
        };
        let (mounts, users) = (File::open(at("ns/mnt"))?, File::open(at("ns/user"))?);
        let status = String::from_utf8_lossy(&fs::read(at("status"))?).into();
        Ok(Self {
            path,
            start,
            root: handle("root")?,
            mounts,
            users,
            status,
        })
    }

    /// Takes on the caller's root, IDs and capabilities for that. Afterwards we may mount in its namespace.
    fn create_file(&self, mode: Mode) -> io::Result<OwnedFd> {
        let field = |name: &str| {
            self.status
                .lines()
                .find_map(|line| line.strip_prefix(name))
                .unwrap_or_default()
                .split_whitespace()
        };
        let ids = |name: &str| field(name).filter_map(|id| id.parse::<u32>().ok());
        let held = field("CapEff:")
            .next()
            .and_then(|hex| u64::from_str_radix(hex, 16).ok())
            .map(CapabilitySet::from_bits_retain);
        let held = held
            .filter(|held| held.contains(CapabilitySet::MKNOD))
            .ok_or(Errno::PERM)?;
        let (uid, gid) = ids("Uid:")
            .next_back()
            .zip(ids("Gid:").next_back())
            .ok_or(Errno::PERM)?;

        setns(&self.mounts, CloneFlags::CLONE_NEWNS)?;
        rustix::process::fchdir(&self.root).and_then(|()| rustix::process::chroot("."))?;
        setgroups(&ids("Groups:").map(Gid::from_raw).collect::<Vec<_>>())?;
        setfsgid(Gid::from_raw(gid));
        setfsuid(Uid::from_raw(uid));
        // In its user namespace, the caller's capabilities reach exactly as far as they do for the caller.
        setns(&self.users, CloneFlags::CLONE_NEWUSER)?;
        nix::sys::prctl::set_dumpable(false)?;
        let all = capabilities(None)?;
        set_capabilities(
            None,
            CapabilitySets {
                effective: held & all.permitted,
                ..all
            },
        )?;
        let file = openat(
            &self.start,
            &self.path,
            OFlags::CREATE | OFlags::EXCL | OFlags::RDONLY | OFlags::CLOEXEC,
            mode,
        )?;
        set_capabilities(None, all)?;
        Ok(file)
    }
}
