//! Reading a response that must keep coming. A trickle is no better than a stall.

use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;
use protocol::bail_with_code;

use super::body::Body;

/// Only time spent waiting for the network counts, so a slow disk is not taken for a slow registry.
pub struct Pace {
    patience: Duration,
    waited: Duration,
    received: u64,
}

impl Pace {
    /// What must arrive within each period of patience.
    pub const STRIDE: u64 = 64 << 10;
    /// For a token or an error's text.
    pub const BRISK: Self = Self::new(Duration::from_secs(20));

    pub const fn new(patience: Duration) -> Self {
        Self {
            patience,
            waited: Duration::ZERO,
            received: 0,
        }
    }

    /// Counts time that was spent on the network between two bodies.
    pub fn add_wait(&mut self, time: Duration) {
        self.waited += time;
    }

    /// Whether the patience is used up.
    pub fn has_stalled(&self) -> bool {
        self.waited >= self.patience
    }

    pub async fn chunk(&mut self, body: &mut Body) -> Result<Option<Bytes>> {
        let start = Instant::now();
        let outcome =
            tokio::time::timeout(self.patience.saturating_sub(self.waited), body.chunk()).await;
        self.waited += start.elapsed();
        let Ok(chunk) = outcome else {
            bail_with_code!(
                Unavailable,
                "it has stalled: less than {} KiB came in {:?}",
                Self::STRIDE >> 10,
                self.patience
            );
        };
        let chunk = chunk?;
        self.received += chunk.as_ref().map_or(0, Bytes::len) as u64;
        if self.received >= Self::STRIDE {
            *self = Self::new(self.patience);
        }
        Ok(chunk)
    }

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
