//! Creates and finds user namespaces, which a process with threads can neither make nor join by
//! itself.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::path::PathBuf;

use nix::sched::CloneFlags;
use nix::unistd::Pid;

use super::check;
use super::process::CloneArgs;

/// A child that only keeps new namespaces alive, until this is dropped or its parent dies.
pub struct Placeholder {
    pid: Pid,
    /// The write end of a pipe. The child exits when it closes.
    keep_alive: Option<OwnedFd>,
}

impl Placeholder {
    /// Forks the child into new `namespaces`. The caller may have threads.
    pub fn spawn(namespaces: CloneFlags) -> io::Result<Self> {
        let (waiting, keep_alive) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC)?;
        let args = CloneArgs::fork(namespaces.bits().unsigned_abs().into());
        // SAFETY: no memory is shared and no stack given, so this is fork(2).
        let pid = check(unsafe {
            libc::syscall(libc::SYS_clone3, &raw const args, size_of::<CloneArgs>())
        })?;
        if pid == 0 {
            let mut byte = 0_u8;
            // SAFETY: other threads may have held locks, so the child makes bare system calls
            // alone, and never returns. The read writes at most the one byte of `byte`.
            unsafe {
                libc::dup2(waiting.as_raw_fd(), 0);
                libc::syscall(libc::SYS_close_range, 1, u32::MAX, 0);
                libc::read(0, (&raw mut byte).cast(), 1);
                libc::_exit(0)
            }
        }
        Ok(Self {
            pid: Pid::from_raw(pid.try_into().map_err(io::Error::other)?),
            keep_alive: Some(keep_alive),
        })
    }

    /// Returns the path of `file` in the child's `/proc` directory.
    pub fn path(&self, file: &str) -> PathBuf {
        format!("/proc/{}/{file}", self.pid).into()
    }
}

impl Drop for Placeholder {
    fn drop(&mut self) {
        // Kill the child as well as closing the pipe. A program that another thread is starting may
        // hold a copy of the pipe for a while.
        self.keep_alive = None;
        let _ = super::process::signal(self.pid, libc::SIGKILL);
        while nix::sys::wait::waitpid(self.pid, None) == Err(nix::errno::Errno::EINTR) {}
    }
}

/// Opens the user namespace that owns `namespace`.
pub fn owner_of(namespace: impl AsFd) -> io::Result<File> {
    // SAFETY: NS_GET_USERNS takes no argument, so the kernel touches none of our memory.
    let fd = check(unsafe { libc::ioctl(namespace.as_fd().as_raw_fd(), libc::NS_GET_USERNS) })?;
    // SAFETY: the call above has just created this descriptor, and nothing else owns it.
    Ok(unsafe { File::from_raw_fd(fd.try_into().map_err(io::Error::other)?) })
}
