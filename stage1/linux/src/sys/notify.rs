//! Receives and answers the system calls that a seccomp filter passes to user space.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use super::{check, seccomp};

/// The descriptor on which a filter's calls arrive.
pub struct Listener(pub OwnedFd);

/// A system call that is waiting for its answer.
pub struct Call {
    id: u64,
    /// The ID of the calling thread, in the listener's PID namespace.
    pub pid: u32,
    /// The system call's number.
    pub number: i32,
    /// The raw arguments. Pointers among them refer to the caller's memory.
    pub args: [u64; 6],
}

impl Listener {
    /// Loads `program`, and returns the listener for the calls that it passes on.
    pub fn install(program: &[seccomp::Instruction]) -> io::Result<Self> {
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER
            .try_into()
            .map_err(io::Error::other)?;
        let fd = seccomp::load(program.as_flattened(), flags)?;
        // SAFETY: with that flag, the call above has just created this descriptor, and nothing else
        // owns it.
        Ok(Self(unsafe {
            OwnedFd::from_raw_fd(fd.try_into().map_err(io::Error::other)?)
        }))
    }

    /// Returns the next call. This blocks unless the descriptor is readable.
    pub fn receive(&self) -> io::Result<Call> {
        // SAFETY: it is all integers, and the kernel demands that they be zero.
        let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: the request's number encodes the size of `call`, which is all that the kernel
        // writes.
        check(unsafe {
            libc::ioctl(
                self.0.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_RECV,
                &raw mut call,
            )
        })?;
        Ok(Call {
            id: call.id,
            pid: call.pid,
            number: call.data.nr,
            args: call.data.args,
        })
    }

    /// Fails unless the caller is still waiting, which proves that its PID has not been reused.
    pub fn confirm(&self, call: &Call) -> io::Result<()> {
        // SAFETY: the kernel only reads the one u64.
        check(unsafe {
            libc::ioctl(
                self.0.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_ID_VALID,
                &raw const call.id,
            )
        })?;
        Ok(())
    }

    /// Makes the call return 0, or fail with `errno` if that is not 0. Errors are ignored, since a
    /// caller that has gone needs no answer.
    pub fn answer(&self, call: &Call, errno: i32) {
        let response = libc::seccomp_notif_resp {
            id: call.id,
            val: 0,
            error: -errno,
            flags: 0,
        };
        // SAFETY: the kernel only reads `response`, whose size the request's number encodes.
        unsafe {
            libc::ioctl(
                self.0.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_SEND,
                &raw const response,
            )
        };
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
