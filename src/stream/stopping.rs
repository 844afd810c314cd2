//! Ends the sessions when the daemon stops.
//!
//! Each client must be sent an error first. If its connection just closes, a client concludes that
//! its command has succeeded.

use std::time::Duration;

use anyhow::Result;
use protocol::error_with_code;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

/// How long the daemon's stop waits for clients that are slow to read.
const HANG_UP_TIMEOUT: Duration = Duration::from_secs(3);

/// Tells sessions that the daemon is stopping, and counts those that are still open.
#[derive(Clone, Default)]
pub struct Stopping {
    begun: CancellationToken,
    sessions: TaskTracker,
}

impl Stopping {
    /// Interrupts every session, and waits for their clients to hang up.
    pub async fn stop(&self) {
        self.begun.cancel();
        self.sessions.close();

        let waited = tokio::time::timeout(HANG_UP_TIMEOUT, self.sessions.wait()).await;
        if waited.is_err() {
            tracing::warn!(
                "{} clients of streams have not hung up, and may have missed their error",
                self.sessions.len()
            );
        }
    }

    /// Returns a guard for a session. [`Self::stop`] waits for it to be dropped.
    pub fn track_session(&self) -> TaskTrackerToken {
        self.sessions.token()
    }

    /// Returns true once the daemon has begun to stop.
    pub fn has_begun(&self) -> bool {
        self.begun.is_cancelled()
    }

    /// Runs `work`. If the daemon stops first, drops it and returns the error to send to the
    /// client.
    pub async fn interrupt<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.begun.cancelled() => {
                Err(error_with_code!(Unavailable, "the container runtime is stopping"))
            }
            outcome = work => outcome,
        }
    }
}
