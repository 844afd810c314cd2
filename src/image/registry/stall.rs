//! Fails a response that has stalled. A body that only trickles in counts as stalled too.

use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;
use protocol::bail_with_code;

use super::body::Body;

/// Reads bodies, and fails if too little arrives within the timeout. Only time spent waiting for
/// the network counts, so a slow disk is not mistaken for a slow registry.
pub struct StallDetector {
    stall_timeout: Duration,
    /// The time spent waiting in the current period.
    waited: Duration,
    /// The bytes received in the current period.
    received: u64,
}

impl StallDetector {
    /// How many bytes must arrive within the timeout. A new period starts when they have.
    pub const MIN_PROGRESS: u64 = 64 << 10;
    /// A detector for a token or the text of an error.
    pub const FOR_SMALL_BODY: Self = Self::new(Duration::from_secs(20));

    /// Starts the first period.
    pub const fn new(stall_timeout: Duration) -> Self {
        Self {
            stall_timeout,
            waited: Duration::ZERO,
            received: 0,
        }
    }

    /// Counts time that was spent on the network between two bodies.
    pub fn add_wait(&mut self, time: Duration) {
        self.waited += time;
    }

    /// Returns whether the timeout has been used up.
    pub fn has_stalled(&self) -> bool {
        self.waited >= self.stall_timeout
    }

    /// Returns the next chunk of `body`, or `None` at its end.
    pub async fn chunk(&mut self, body: &mut Body) -> Result<Option<Bytes>> {
        let start = Instant::now();
        let time_left = self.stall_timeout.saturating_sub(self.waited);
        let outcome = tokio::time::timeout(time_left, body.chunk()).await;
        self.waited += start.elapsed();
        let Ok(chunk) = outcome else {
            bail_with_code!(
                Unavailable,
                "it has stalled: less than {} KiB came in {:?}",
                Self::MIN_PROGRESS >> 10,
                self.stall_timeout
            );
        };
        let chunk = chunk?;

        self.received += chunk.as_ref().map_or(0, Bytes::len) as u64;
        if self.received >= Self::MIN_PROGRESS {
            *self = Self::new(self.stall_timeout);
        }
        Ok(chunk)
    }

    /// Reads all of `body`, and fails if it is longer than `limit` bytes.
    pub async fn read_at_most(mut self, mut body: Body, limit: u64) -> Result<Vec<u8>> {
        let mut content = Vec::new();
        while let Some(chunk) = self.chunk(&mut body).await? {
            content.extend_from_slice(&chunk);
            if content.len() as u64 > limit {
                bail_with_code!(
                    FailedPrecondition,
                    "the answer is larger than {} KiB",
                    limit >> 10
                );
            }
        }
        Ok(content)
    }
}
