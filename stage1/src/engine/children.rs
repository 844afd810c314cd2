//! Reaps an engine's children, and tracks which task each of them belongs to.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result};
use linux::sys::process;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use crate::engine::Task;

/// The children of this process. A PID that is alive here has not been reaped, so it cannot have
/// been reused, and is safe to signal. The descriptor is readable when a child may have exited.
pub struct Children {
    signals: SignalFd,
    /// Each child's task. Helpers, and processes that failed to start, have none: nobody waits for
    /// their exit.
    alive: BTreeMap<Pid, Option<Task>>,
    /// The exit codes of unknown children. A process can exit before its helper has reported its
    /// PID.
    unclaimed: BTreeMap<Pid, i32>,
}

impl Children {
    /// Blocks SIGCHLD, and receives it through a descriptor instead.
    pub fn new() -> Result<Self> {
        let mask = SigSet::from(Signal::SIGCHLD);
        mask.thread_block()?;
        let signals = SignalFd::with_flags(&mask, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)
            .context("catch SIGCHLD")?;
        Ok(Self {
            signals,
            alive: BTreeMap::new(),
            unclaimed: BTreeMap::new(),
        })
    }

    /// Records that `pid` belongs to `task`. If it has exited already, returns its exit code
    /// instead.
    pub fn claim(&mut self, pid: Pid, task: Option<Task>) -> Option<i32> {
        let exit = self.unclaimed.remove(&pid);
        if exit.is_none() {
            self.alive.insert(pid, task);
        }
        exit
    }

    /// Records a child that the caller has just forked, and that belongs to no task.
    pub fn add_helper(&mut self, pid: Pid) {
        self.unclaimed.remove(&pid);
        self.alive.insert(pid, None);
    }

    /// Returns whether `pid` is a known child that has not been reaped.
    pub fn is_alive(&self, pid: Pid) -> bool {
        self.alive.contains_key(&pid)
    }

    /// Sends SIGKILL to `pid`, unless it has been reaped.
    pub fn kill(&self, pid: Pid) {
        if self.is_alive(pid) {
            // A child that has not been reaped can always be signalled.
            let _ = process::signal(pid, libc::SIGKILL);
        }
    }

    /// Reaps one child that has exited, and returns its PID and exit code. The caller passes those
    /// on to [`Self::owner_of_exit`].
    pub fn reap(&mut self) -> Option<(Pid, i32)> {
        // Several exits may merge into one signal, so the signal only says when to look.
        let _ = self.signals.read_signal();
        process::reap()
    }

    /// Records the exit of `pid`, and returns its task if it has one. The code of an unknown child
    /// is kept for [`Self::claim`].
    pub fn owner_of_exit(&mut self, pid: Pid, code: i32) -> Option<Task> {
        match self.alive.remove(&pid) {
            Some(task) => task,
            None => {
                self.unclaimed.insert(pid, code);
                None
            }
        }
    }
}

impl AsFd for Children {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signals.as_fd()
    }
}
