//! Waits with level-triggered epoll, one event at a time. The kernel rotates the ready list, so no
//! descriptor starves another.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;
pub use nix::sys::epoll::EpollFlags as Interest;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollTimeout};

/// An epoll instance. Its own descriptor is readable while any that it watches is ready.
pub struct Poller(Epoll);

impl Poller {
    /// Creates a poller that watches nothing yet.
    pub fn new() -> Result<Self> {
        Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)
            .map(Self)
            .context("create an epoll instance")
    }

    /// Starts to watch `fd`, or replaces its token and interest if it is watched already.
    pub fn watch(&self, fd: impl AsFd, token: u64, interest: Interest) -> Result<()> {
        let mut event = EpollEvent::new(interest, token);
        match self.0.add(&fd, event) {
            Err(Errno::EEXIST) => self.0.modify(&fd, &mut event),
            result => result,
        }
        .context("watch a descriptor")
    }

    /// Stops watching `fd`. Closing it is not enough, because a child that has just been forked may
    /// hold a copy.
    pub fn forget(&self, fd: impl AsFd) {
        // The only possible error says that it was not being watched.
        let _ = self.0.delete(fd);
    }

    /// Returns the token and readiness of one descriptor, or `None` after the timeout or a signal.
    /// Without a timeout, it waits for ever.
    pub fn next(&self, timeout: Option<Duration>) -> Result<Option<(u64, Interest)>> {
        let timeout = match timeout {
            Some(timeout) => {
                let millis = timeout.as_nanos().div_ceil(1_000_000);
                u16::try_from(millis).unwrap_or(u16::MAX).into()
            }
            None => EpollTimeout::NONE,
        };

        let mut events = [EpollEvent::empty()];
        match self.0.wait(&mut events, timeout) {
            Ok(0) | Err(Errno::EINTR) => Ok(None),
            Ok(_) => Ok(Some((events[0].data(), events[0].events()))),
            Err(cause) => Err(cause).context("wait for events"),
        }
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}
