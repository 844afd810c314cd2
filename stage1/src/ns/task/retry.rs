//! Schedules the checks for something that the kernel does not announce.

use std::time::{Duration, Instant};

/// How long killed processes may take to go. One that is stuck in the kernel must not hold back the
/// exit for ever.
pub const KILL_TIMEOUT: Duration = Duration::from_secs(10);

/// A schedule for checking something again, ever less often. The kernel does not announce that a v1
/// cgroup is empty.
#[derive(Clone, Copy)]
pub struct Retry {
    since: Instant,
    pub next: Instant,
}

impl Retry {
    /// Returns the schedule for a first attempt.
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            since: now,
            next: now,
        }
    }

    /// Returns whether a check is due. If so, schedules the one after it.
    pub fn begin_check_if_due(&mut self) -> bool {
        let now = Instant::now();
        if now < self.next {
            return false;
        }
        let waited = now - self.since;
        self.next = now + (waited / 2).clamp(Duration::from_millis(1), Duration::from_millis(100));
        true
    }

    /// Returns whether the checks have gone on for longer than [`KILL_TIMEOUT`].
    pub fn has_timed_out(&self) -> bool {
        self.since.elapsed() > KILL_TIMEOUT
    }
}
