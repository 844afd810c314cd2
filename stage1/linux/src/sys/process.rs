//! Creates, signals and reaps processes.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{io, ptr};

use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::SigSet;
use nix::unistd::Pid;

use super::check;

/// The exit code of a forked child that failed before it could report why.
pub const SETUP_FAILED: i32 = 125;

/// The options of [`spawn`].
#[derive(Default)]
pub struct Spawn<'a> {
    /// Whether the caller's parent becomes the child's parent too.
    pub as_sibling: bool,
    /// Whether the child is PID 1 of a new PID namespace.
    pub new_pid_namespace: bool,
    /// A v2 cgroup for the child to start in, which is cheaper than moving it there.
    pub cgroup: Option<BorrowedFd<'a>>,
}

/// The kernel's `struct clone_args`.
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

/// Proof that the code runs in a child, which never returns to the code that forked it.
pub struct Forked(());

/// Runs `body` in a copy of this process, which exits with what `body` returns.
pub fn spawn(options: Spawn<'_>, body: impl FnOnce(&Forked) -> i32) -> io::Result<Pid> {
    const CLONE_PARENT: u64 = 0x8000;
    const CLONE_NEWPID: u64 = 0x2000_0000;
    const CLONE_INTO_CGROUP: u64 = 0x2_0000_0000;

    // This call changes nothing. It is a check, which fails if there is a second thread.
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
    // SAFETY: no memory is shared and no stack given, so this is fork(2). There is one thread, as
    // checked above, so the copy holds no lock and may allocate. The C library's cached thread ID
    // goes stale; only threads would care.
    let pid =
        check(unsafe { libc::syscall(libc::SYS_clone3, &raw const args, size_of::<CloneArgs>()) })?;
    if pid == 0 {
        let outcome = catch_unwind(AssertUnwindSafe(|| body(&Forked(()))));
        exit(outcome.unwrap_or(SETUP_FAILED));
    }
    Ok(Pid::from_raw(pid.try_into().map_err(io::Error::other)?))
}

fn exit(code: i32) -> ! {
    // SAFETY: _exit ends the process without running any of its code, so no half-dropped state is
    // ever seen.
    unsafe { libc::_exit(code) }
}

impl Forked {
    /// Closes every descriptor except `keep` and standard input, output and error. The caller must
    /// use no other descriptor afterwards.
    pub fn close_descriptors_except(&self, keep: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut kept: Vec<u32> = keep
            .iter()
            .map(|fd| fd.as_raw_fd().unsigned_abs())
            .collect();
        kept.sort_unstable();
        let mut first = 3;
        for next in kept.into_iter().chain([u32::MAX]) {
            if next > first {
                // SAFETY: the owners of these descriptors are in frames that this process never
                // returns to.
                check(unsafe { libc::syscall(libc::SYS_close_range, first, next - 1, 0) })?;
            }
            first = first.max(next.saturating_add(1));
        }
        Ok(())
    }

    /// Undoes what a program would inherit through exec: ignored and blocked signals.
    pub fn reset_signals(&self) -> io::Result<()> {
        // On every architecture, the kernel's `struct sigaction` for the default action is all
        // zeros and no longer than this.
        let default = [0_u64; 8];
        // Call the kernel directly. The C library refuses to change its own two signals, which its
        // posix_spawn leaves ignored.
        for signal in 1..=libc::SIGRTMAX() {
            // SAFETY: the kernel only reads `default`, which runs none of our code. Signals that
            // refuse it are not ignored.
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

    /// Sleeps until the process is killed. Its only system call is ppoll.
    pub fn sleep_for_ever(&self) -> ! {
        loop {
            // SAFETY: with no descriptors, timeout or mask, the kernel has no memory of ours to
            // touch.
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

    /// Waits for `child`, reaps orphans meanwhile, and exits with the child's code. Its only system
    /// calls are wait4 and exit_group.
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

/// Keeps the descriptors that this process has now from the programs that it starts, except for
/// standard input, output and error.
pub fn close_descriptors_at_exec() -> io::Result<()> {
    let flags = libc::CLOSE_RANGE_CLOEXEC;
    // SAFETY: with that flag the call closes nothing, and it touches no memory.
    check(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, flags) })?;
    Ok(())
}

/// Reaps one child that has exited, without waiting, and returns its PID and exit code. If a signal
/// killed it, even a real-time one, the code is 128 plus the signal's number.
pub fn reap() -> Option<(Pid, i32)> {
    wait(libc::WNOHANG).ok().flatten()
}

fn wait(options: i32) -> io::Result<Option<(Pid, i32)>> {
    let mut status = 0;
    // SAFETY: `status` outlives the call, and the kernel writes nothing else as the last argument
    // is null.
    let pid = unsafe { libc::wait4(-1, &raw mut status, options | libc::__WALL, ptr::null_mut()) };
    check(pid)?;
    if pid == 0 {
        return Ok(None);
    }

    let code = if libc::WIFSIGNALED(status) {
        128 + libc::WTERMSIG(status)
    } else {
        libc::WEXITSTATUS(status)
    };
    Ok(Some((Pid::from_raw(pid), code)))
}

/// Sends a signal, which may be a real-time one, to one process. Rejects PIDs that name a group.
pub fn signal(pid: Pid, signal: i32) -> io::Result<()> {
    if pid.as_raw() <= 0 {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    // SAFETY: kill takes two integers and touches no memory.
    check(unsafe { libc::kill(pid.as_raw(), signal) })?;
    Ok(())
}

/// Lets this process run on any processor that its cpuset has. A kernel that refuses leaves it
/// where it may run now.
pub fn allow_every_processor() {
    // This mask has room for 8,192 processors, the most that Linux can be built for. The C
    // library's own set has only 1,024.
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

/// Replaces the inherited session keyring with an empty one.
pub fn join_new_keyring() -> io::Result<()> {
    const KEYCTL_JOIN_SESSION_KEYRING: libc::c_int = 1;
    // SAFETY: a null name asks for an anonymous keyring, so the kernel reads no memory.
    let result = unsafe {
        libc::syscall(
            libc::SYS_keyctl,
            KEYCTL_JOIN_SESSION_KEYRING,
            ptr::null::<u8>(),
        )
    };
    match check(result) {
        Ok(_) => Ok(()),
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Opens a pidfd. The PID may have been reused, unless it is a child that has not been reaped or
/// the caller checks afterwards.
pub fn open_pidfd(pid: Pid) -> io::Result<std::os::fd::OwnedFd> {
    let pid = rustix::process::Pid::from_raw(pid.as_raw()).ok_or(io::ErrorKind::InvalidInput)?;
    Ok(rustix::process::pidfd_open(
        pid,
        rustix::process::PidfdFlags::empty(),
    )?)
}
