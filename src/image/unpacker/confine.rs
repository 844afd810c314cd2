//! Takes from the unpacker all that it does not need to write one directory.
//!
//! The unpacker's root and the lower layers are detached mounts. `..` does not lead out of such a
//! mount, and the host's mount table does not have it.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
use libseccomp::{ScmpAction, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall};
use linux::mounts;
use linux::sys::mount::Change;
use nix::libc::{self, CLONE_THREAD, ENOSYS};
use rustix::mount::MountAttrFlags;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

/// This has room for the longest zstd window, and for all that a layer may have remembered.
const MEMORY_LIMIT: u64 = 1 << 30;

/// This also has room for the program, and for what the allocator reserves for each thread.
const ADDRESS_SPACE_LIMIT: u64 = 3 << 29;

/// What it takes to create any file with any owner and attributes. `SYS_ADMIN` is for overlayfs's
/// mark on an opaque directory. The filter allows no other call in which it counts.
const CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::MKNOD)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SYS_ADMIN);

/// The system calls that the unpacker may make. Some exist only on some architectures.
const SYSTEM_CALLS: &str = "\
    read readv write writev pwrite64 lseek _llseek close copy_file_range \
    sendfile sendfile64 ftruncate ftruncate64 sync_file_range sync_file_range2 arm_sync_file_range \
    openat openat2 getdents64 fstat fstat64 newfstatat fstatat64 statx readlinkat \
    mkdirat mknodat linkat symlinkat unlinkat \
    fchown fchown32 fchownat fchmod fchmodat utimensat utimensat_time64 \
    fgetxattr flistxattr fsetxattr \
    send sendto recvmsg \
    brk mmap mmap2 mremap munmap mprotect getrandom \
    futex futex_time64 sched_yield sched_getaffinity set_robust_list rseq getpid gettid \
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall exit exit_group";

/// Returns a detached, read-only mount of a lower layer's directory.
pub fn mount_read_only(dir: &Path) -> io::Result<OwnedFd> {
    mount_detached(dir, MountAttrFlags::MOUNT_ATTR_RDONLY)
}

/// Returns a detached mount of `dir`, on which no device opens and no program runs.
fn mount_detached(dir: &Path, more_flags: MountAttrFlags) -> io::Result<OwnedFd> {
    let flags = MountAttrFlags::MOUNT_ATTR_NODEV
        | MountAttrFlags::MOUNT_ATTR_NOEXEC
        | MountAttrFlags::MOUNT_ATTR_NOSUID;
    let mount = mounts::copy_private(dir)?;
    Change::flags(flags | more_flags, MountAttrFlags::empty()).apply(&mount)?;
    Ok(mount)
}

/// Makes `dir` the root, and restricts the calling thread and those that it starts for good.
pub fn confine_to(dir: &Path) -> Result<()> {
    // `is_rootless` reads `/proc` at its first call, which must therefore come before the chroot.
    linux::users::is_rootless();

    let root = mount_detached(dir, MountAttrFlags::empty())
        .with_context(|| format!("mount {}", dir.display()))?;
    rustix::process::fchdir(&root)?;
    rustix::process::chroot(".").context("change the root")?;

    lower_limit(Resource::Data, MEMORY_LIMIT).context("limit the memory")?;
    // The first limit leaves out shared memory and stacks.
    lower_limit(Resource::As, ADDRESS_SPACE_LIMIT).context("limit the address space")?;
    lower_limit(Resource::Core, 0).context("turn core dumps off")?;
    drop_capabilities().context("drop capabilities")?;
    load_filter().context("load the seccomp filter")
}

fn lower_limit(resource: Resource, most: u64) -> io::Result<()> {
    let limit = getrlimit(resource).current.unwrap_or(most).min(most);
    let both = Rlimit {
        current: Some(limit),
        maximum: Some(limit),
    };
    Ok(setrlimit(resource, both)?)
}

fn drop_capabilities() -> io::Result<()> {
    let kept = capabilities(None)?.permitted & CAPABILITIES;
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: CapabilitySet::empty(),
    };
    Ok(set_capabilities(None, sets)?)
}

/// Any other call fails with ENOSYS, from which a C library falls back to an older call.
fn load_filter() -> Result<()> {
    let mut filter = ScmpFilterContext::new(ScmpAction::Errno(ENOSYS))?;
    for name in SYSTEM_CALLS.split_whitespace() {
        if let Ok(call) = ScmpSyscall::from_name(name) {
            filter.add_rule(ScmpAction::Allow, call)?;
        }
    }

    // fcntl could also send signals and take leases, and madvise could poison shared pages.
    for command in [libc::F_GETFD, libc::F_GETFL, libc::F_DUPFD_CLOEXEC] {
        allow_if(&mut filter, "fcntl", 1, ScmpCompareOp::Equal, command)?;
        allow_if(&mut filter, "fcntl64", 1, ScmpCompareOp::Equal, command)?;
    }
    allow_if(
        &mut filter,
        "madvise",
        2,
        ScmpCompareOp::Equal,
        libc::MADV_DONTNEED,
    )?;

    // The unpacker may start threads, but no process, and no namespace.
    let flags_argument = u32::from(cfg!(target_arch = "s390x"));
    let namespaces = libc::CLONE_NEWNS
        | libc::CLONE_NEWCGROUP
        | libc::CLONE_NEWUTS
        | libc::CLONE_NEWIPC
        | libc::CLONE_NEWUSER
        | libc::CLONE_NEWPID
        | libc::CLONE_NEWNET;
    let mask = ScmpCompareOp::MaskedEqual((CLONE_THREAD | namespaces).unsigned_abs().into());
    allow_if(&mut filter, "clone", flags_argument, mask, CLONE_THREAD)?;

    // It may signal itself, which is how it aborts.
    let pid = std::process::id().cast_signed();
    allow_if(&mut filter, "tgkill", 0, ScmpCompareOp::Equal, pid)?;
    Ok(filter.load()?)
}

/// Allows a call if one of its arguments compares with `value` in this way.
fn allow_if(
    filter: &mut ScmpFilterContext,
    call: &str,
    argument: u32,
    comparison: ScmpCompareOp,
    value: i32,
) -> Result<()> {
    let condition = ScmpArgCompare::new(argument, comparison, value.unsigned_abs().into());
    filter.add_rule_conditional(
        ScmpAction::Allow,
        ScmpSyscall::from_name(call)?,
        &[condition],
    )?;
    Ok(())
}
