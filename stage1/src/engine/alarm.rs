//! One timer for an engine's earliest deadline. An idle pod has none running.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::time::TimeSpec;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

/// The descriptor is readable from the deadline until another is set.
pub struct Alarm {
    timer: TimerFd,
    due: Option<Instant>,
}

impl Alarm {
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

    pub fn set(&mut self, due: Option<Instant>) -> Result<()> {
        if std::mem::replace(&mut self.due, due) == due {
            return Ok(());
        }
        // A delay of zero stops the timer.
        let delay = due.map(|due| {
            due.saturating_duration_since(Instant::now())
                .max(Duration::from_nanos(1))
        });
        let expiration = Expiration::OneShot(TimeSpec::from_duration(delay.unwrap_or_default()));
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
