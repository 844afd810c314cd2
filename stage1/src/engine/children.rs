//! Whose exit is whose. A PID in here has not been reaped, so it cannot have been reused, and is safe to signal.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result};
use linux::sys::process;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use crate::engine::Task;

pub struct Children {
    signals: SignalFd,
    /// Nobody waits for those without a task: helpers, and processes that failed to start.
    alive: BTreeMap<Pid, Option<Task>>,
    /// A process can be over before its helper has told us its PID.
    unclaimed: BTreeMap<Pid, i32>,
}

impl Children {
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

    /// Returns the exit code if it has exited already.
    pub fn claim(&mut self, pid: Pid, task: Option<Task>) -> Option<i32> {
        let exit = self.unclaimed.remove(&pid);
        if exit.is_none() {
            self.alive.insert(pid, task);
        }
        exit
    }

    /// For a child that we forked ourselves, just now.
    pub fn add_helper(&mut self, pid: Pid) {
        self.unclaimed.remove(&pid);
        self.alive.insert(pid, None);
    }

    pub fn is_alive(&self, pid: Pid) -> bool {
        self.alive.contains_key(&pid)
    }

    pub fn kill(&self, pid: Pid) {
        if self.is_alive(pid) {
            // A child that has not been reaped can always be signalled.
            let _ = process::signal(pid, libc::SIGKILL);
        }
    }

    pub fn reap(&mut self) -> Option<(Pid, i32)> {
        // Signals merge, so they only say when to look.
        let _ = self.signals.read_signal();
        process::reap()
    }

    pub fn owner_of_exit(&mut self, pid: Pid, code: i32) -> Option<Task> {
        self.alive.remove(&pid).unwrap_or_else(|| {
            self.unclaimed.insert(pid, code);
            None
        })
    }
}

impl AsFd for Children {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signals.as_fd()
    }
}
