//! Sizes the kernel's buffers between the supervisor and an exec or a port.
//!
//! They count against the pod's memory, and a client that stalls leaves them full. Left to itself,
//! the kernel lets one TCP socket grow to several megabytes.

use std::io;
use std::os::fd::OwnedFd;

use crate::engine::quota::{Permit, Quota};

/// How many of a pod's execs and dials may have large buffers at once.
pub const MAX_LARGE_BUFFERS: usize = 8;

const SMALL_PIPE: usize = 4 << 10;
// The kernel doubles these two, to allow for its own bookkeeping.
const SMALL_SOCKET: usize = 8 << 10;
const LARGE_SOCKET: usize = 64 << 10;

/// The size of one task's buffers. The task keeps this for as long as it has them.
pub struct BufferSize {
    large: Option<Permit>,
}

impl BufferSize {
    /// Chooses large buffers if `quota` has a permit left, and otherwise small ones.
    pub fn choose(quota: &Quota) -> Self {
        Self {
            large: quota.take(),
        }
    }

    /// Sizes an empty pipe. The kernel's default counts as large.
    pub fn apply_to_pipe(&self, pipe: &OwnedFd) -> io::Result<()> {
        if self.large.is_none() {
            rustix::pipe::fcntl_setpipe_size(pipe, SMALL_PIPE)?;
        }
        Ok(())
    }

    /// Returns the size for each of a TCP socket's two buffers.
    pub fn for_socket(&self) -> usize {
        if self.large.is_some() {
            LARGE_SOCKET
        } else {
            SMALL_SOCKET
        }
    }
}
