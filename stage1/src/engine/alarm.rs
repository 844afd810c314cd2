//! Keeps one timer for an engine's earliest deadline. An idle pod has no timer running.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::time::TimeSpec;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

/// A timer whose descriptor is readable from its deadline until another deadline is set.
pub struct Alarm {
    timer: TimerFd,
    due: Option<Instant>,
}

impl Alarm {
    /// Creates an alarm with no deadline.
    pub fn new() -> Result<Self> {
        let timer = TimerFd::new(
            ClockId::CLOCK_MONOTONIC,
            TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK,
        );
        Ok(Self {
            timer: timer.context("create a timer")?,
            due: None,
        })
    }

    /// Replaces the deadline. `None` stops the timer.
    pub fn set(&mut self, due: Option<Instant>) -> Result<()> {
        if self.due == due {
            return Ok(());
        }
        self.due = due;

        // A delay of zero stops the timer, so a deadline that has passed gets one nanosecond.
        let delay = match due {
            Some(due) => due
                .saturating_duration_since(Instant::now())
                .max(Duration::from_nanos(1)),
            None => Duration::ZERO,
        };
        let expiration = Expiration::OneShot(TimeSpec::from_duration(delay));
        self.timer
            .set(expiration, TimerSetTimeFlags::empty())
            .context("set a timer")
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }
}
