//! Making, signalling and reaping processes.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{io, ptr};

use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::SigSet;
use nix::unistd::Pid;

use super::check;

/// The exit code of a child of ours that failed before it could say why.
pub const SETUP_FAILED: i32 = 125;

#[derive(Default)]
pub struct Spawn<'a> {
    /// The caller's parent becomes the child's.
    pub as_sibling: bool,
    pub new_pid_namespace: bool,
    /// A v2 cgroup to be born in, which is cheaper than moving there.
    pub cgroup: Option<BorrowedFd<'a>>,
}

/// struct clone_args.
#[repr(C, align(8))]
#[derive(Default)]
pub(super) struct CloneArgs {
    flags: u64,
    pidfd: u64,
    child_tid: u64,
    parent_tid: u64,
    exit_signal: u64,
    stack: u64,
    stack_size: u64,
    tls: u64,
    set_tid: u64,
    set_tid_size: u64,
    cgroup: u64,
}

impl CloneArgs {
    pub(super) fn fork(flags: u64) -> Self {
        Self {
            flags,
            exit_signal: libc::SIGCHLD.unsigned_abs().into(),
            ..Self::default()
        }
    }
}

/// Proof of being in a child that never returns to the code that forked it.
pub struct Forked(());

/// Runs `body` in a copy of this process, which exits with what `body` returns.
pub fn spawn(options: Spawn<'_>, body: impl FnOnce(&Forked) -> i32) -> io::Result<Pid> {
    const CLONE_PARENT: u64 = 0x8000;
    const CLONE_NEWPID: u64 = 0x2000_0000;
    const CLONE_INTO_CGROUP: u64 = 0x2_0000_0000;

    // This does nothing, and fails if there is a second thread.
    unshare(CloneFlags::CLONE_THREAD)?;

    let mut args = if options.as_sibling {
        CloneArgs {
            flags: CLONE_PARENT,
            ..CloneArgs::default()
        }
    } else {
        CloneArgs::fork(0)
    };
    if options.new_pid_namespace {
        args.flags |= CLONE_NEWPID;
    }
    if let Some(cgroup) = options.cgroup {
        args.flags |= CLONE_INTO_CGROUP;
        args.cgroup = cgroup.as_raw_fd().unsigned_abs().into();
    }
    // SAFETY: no memory is shared and no stack given, so this is fork(2). There is one thread, as checked above, so
    // the copy holds no lock and may allocate. The C library's cached thread ID goes stale; only threads would care.
    let pid =
        check(unsafe { libc::syscall(libc::SYS_clone3, &raw const args, size_of::<CloneArgs>()) })?;
    if pid == 0 {
        exit(catch_unwind(AssertUnwindSafe(|| body(&Forked(())))).unwrap_or(SETUP_FAILED));
    }
    Ok(Pid::from_raw(pid.try_into().map_err(io::Error::other)?))
}

fn exit(code: i32) -> ! {
    // SAFETY: _exit ends the process without running any of its code, so no half-dropped state is ever seen.
    unsafe { libc::_exit(code) }
}

impl Forked {
    /// Closes all but standard input, output and error, and `keep`. The caller uses no other descriptor afterwards.
    pub fn close_descriptors_except(&self, keep: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut kept: Vec<u32> = keep
            .iter()
            .map(|fd| fd.as_raw_fd().unsigned_abs())
            .collect();
        kept.sort_unstable();
        let mut first = 3;
        for next in kept.into_iter().chain([u32::MAX]) {
            if next > first {
                // SAFETY: the owners of these descriptors are in frames that this process never returns to.
                check(unsafe { libc::syscall(libc::SYS_close_range, first, next - 1, 0) })?;
            }
            first = first.max(next.saturating_add(1));
        }
        Ok(())
    }

    /// Undoes what a program would inherit through exec: ignored and blocked signals.
    pub fn reset_signals(&self) -> io::Result<()> {
        // The kernel's struct sigaction with the default action is all zeros, and no longer than this, everywhere.
        let default = [0_u64; 8];
        // Not through the C library: it refuses the two signals of its own, which its posix_spawn leaves ignored.
        for signal in 1..=libc::SIGRTMAX() {
            // SAFETY: the kernel only reads `default`, which runs none of our code. Signals that refuse it are not ignored.
            unsafe {
                libc::syscall(
                    libc::SYS_rt_sigaction,
                    signal,
                    &raw const default,
                    ptr::null::<u8>(),
                    size_of::<u64>(),
                )
            };
        }
        Ok(SigSet::empty().thread_set_mask()?)
    }

    /// Ends the process at once.
    pub fn exit(&self, code: i32) -> ! {
        exit(code)
    }

    /// Has the kernel reap this process's children from now on.
    pub fn ignore_children(&self) {
        // SAFETY: ignoring a signal runs none of our code.
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
    }

    /// It calls only ppoll.
    pub fn sleep_for_ever(&self) -> ! {
        loop {
            // SAFETY: with no descriptors, timeout or mask, the kernel has no memory of ours to touch.
            unsafe {
                libc::syscall(
                    libc::SYS_ppoll,
                    ptr::null::<u8>(),
                    0,
                    ptr::null::<u8>(),
                    ptr::null::<u8>(),
                    0,
                )
            };
        }
    }

    /// Waits for `child`, reaping orphans meanwhile, and exits as it did. It calls only wait4 and exit_group.
    pub fn reap_until(&self, child: Pid) -> ! {
        let code = loop {
            match wait(0) {
                Ok(Some((pid, code))) if pid == child => break code,
                Err(error) if error.kind() != io::ErrorKind::Interrupted => break SETUP_FAILED,
                _ => {}
            }
        };
        while reap().is_some() {}
        exit(code)
    }
}

/// A child that has exited, and its exit code: 128 plus the number for death by a signal, real-time ones too.
pub fn reap() -> Option<(Pid, i32)> {
    wait(libc::WNOHANG).ok().flatten()
}

fn wait(options: i32) -> io::Result<Option<(Pid, i32)>> {
    let mut status = 0;
    // SAFETY: `status` outlives the call, and the kernel writes nothing else as the last argument is null.
    let pid = unsafe { libc::wait4(-1, &raw mut status, options | libc::__WALL, ptr::null_mut()) };
    check(pid)?;
    let code = if libc::WIFSIGNALED(status) {
        128 + libc::WTERMSIG(status)
    } else {
        libc::WEXITSTATUS(status)
    };
    Ok((pid != 0).then(|| (Pid::from_raw(pid), code)))
}

/// Sends any signal, real-time ones too, to one process.
pub fn signal(pid: Pid, signal: i32) -> io::Result<()> {
    if pid.as_raw() <= 0 {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    // SAFETY: kill takes two integers and touches no memory.
    check(unsafe { libc::kill(pid.as_raw(), signal) }).map(drop)
}

/// Lets this process run on any processor that its cpuset has. A kernel that refuses leaves it where it may run now.
pub fn allow_every_processor() {
    // Room for 8,192, the most that Linux can be built for. The C library's own set has only 1,024.
    let every = [u64::MAX; 128];
    // SAFETY: the kernel only reads `every`, and no more of it than the size that it is given.
    unsafe {
        libc::syscall(
            libc::SYS_sched_setaffinity,
            0,
            size_of_val(&every),
            every.as_ptr(),
        )
    };
}

/// Leaves the session keyring that we were started with for an empty one.
pub fn join_new_keyring() -> io::Result<()> {
    const KEYCTL_JOIN_SESSION_KEYRING: libc::c_int = 1;
    // SAFETY: a null name asks for an anonymous keyring, so the kernel reads no memory.
    match check(unsafe {
        libc::syscall(
            libc::SYS_keyctl,
            KEYCTL_JOIN_SESSION_KEYRING,
            ptr::null::<u8>(),
        )
    }) {
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => Ok(()),
        result => result.map(drop),
    }
}

/// Sound against PID reuse only for a child that has not been reaped, or if the caller checks afterwards.
pub fn open_pidfd(pid: Pid) -> io::Result<std::os::fd::OwnedFd> {
    let pid = rustix::process::Pid::from_raw(pid.as_raw()).ok_or(io::ErrorKind::InvalidInput)?;
    Ok(rustix::process::pidfd_open(
        pid,
        rustix::process::PidfdFlags::empty(),
    )?)
}
