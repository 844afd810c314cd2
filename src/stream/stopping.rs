//! Ending the sessions when the daemon stops.
//!
//! A client takes a connection that just closes for a command that has succeeded. So each must be sent an error first.

use std::time::Duration;

use anyhow::Result;
use protocol::error_with_code;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

/// How long the daemon's stop waits for clients that are slow to read.
const PATIENCE: Duration = Duration::from_secs(3);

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
        if tokio::time::timeout(PATIENCE, self.sessions.wait())
            .await
            .is_err()
        {
            tracing::warn!(
                "{} clients of streams have not hung up, and may have missed their error",
                self.sessions.len()
            );
        }
    }

    /// The stop waits until this is dropped.
    pub fn hold_up(&self) -> TaskTrackerToken {
        self.sessions.token()
    }

    pub fn has_begun(&self) -> bool {
        self.begun.is_cancelled()
    }

    /// Runs `work`, but gives the error for its client as soon as the daemon stops.
    pub async fn interrupt<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.begun.cancelled() => Err(error_with_code!(Unavailable, "the container runtime is stopping")),
            outcome = work => outcome,
        }
    }
}
