//! Downloads a blob of known size in order, and resumes after a broken connection.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use protocol::error::{Code, code_of};
use protocol::{bail_with_code, error_with_code};

use super::connection::{Connection, Wanted};
use super::read_ahead::{PART_SIZE, ReadAhead};
use super::stall::StallDetector;
use super::{Purpose, Registry};
use crate::image::document::Descriptor;

/// How many times in a row each host may fail without the download making progress.
const MAX_FAILURES: usize = 4;
const RESTART_PAUSE: Duration = Duration::from_secs(3);
/// A smaller blob is not fetched in parts.
const LARGE_BLOB: u64 = 2 * PART_SIZE;
const PARTS_WITHOUT_WINDOW: u64 = 16;

/// The download of one blob, which may take several connections and hosts.
pub struct Blob {
    registry: Arc<Registry>,
    descriptor: Descriptor,
    /// How many bytes the caller has been given.
    delivered: u64,
    stall_detector: StallDetector,
    /// How many failures there have been since the download last made progress.
    failures: usize,
    /// How many bytes had been delivered at the first of those failures.
    delivered_at_first_failure: u64,
    connection: Option<Connection>,
    read_ahead: ReadAhead,
}

impl Blob {
    /// Prepares a download. Nothing is sent until the first call of [`Self::next`].
    pub fn new(registry: Arc<Registry>, descriptor: &Descriptor) -> Self {
        Self {
            stall_detector: StallDetector::new(registry.stall_timeout),
            registry,
            descriptor: descriptor.clone(),
            delivered: 0,
            failures: 0,
            delivered_at_first_failure: 0,
            connection: None,
            read_ahead: ReadAhead::default(),
        }
    }

    /// Returns the next chunk, which is never empty, or `None` at the end. The caller must verify
    /// the digest.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        let size = self.descriptor.size;
        if self.delivered == 0
            && let Some(content) = inline_content(&self.descriptor)
        {
            self.delivered = size;
            return Ok(Some(content.into()));
        }

        while self.delivered < size {
            if self.connection.is_none() {
                self.read_ahead.fill_window(self.delivered);
                if let Some(part) = self.read_ahead.take(self.delivered).await {
                    self.delivered += part.len() as u64;
                    return Ok(Some(part));
                }
            }

            let mut connection = match self.connection.take() {
                Some(connection) => connection,
                None => self.connect().await?,
            };
            self.read_ahead.fill_window(connection.range.end);
            let mut chunk = match self.stall_detector.chunk(&mut connection.body).await {
                Ok(Some(chunk)) => chunk,
                Ok(None) => {
                    let cause = error_with_code!(
                        DataLoss,
                        "the blob ends after {} of {size} bytes",
                        self.delivered
                    );
                    self.recover(&connection, cause)?;
                    continue;
                }
                Err(cause) => {
                    self.recover(&connection, cause)?;
                    continue;
                }
            };
            connection.trim(&mut chunk, self.delivered);
            self.delivered += chunk.len() as u64;
            if self.delivered < connection.range.end {
                self.connection = Some(connection);
            }

            if self.delivered > size {
                bail_with_code!(
                    DataLoss,
                    "the blob is longer than the {size} bytes that the manifest says"
                );
            }
            if !chunk.is_empty() {
                return Ok(Some(chunk));
            }
        }
        Ok(None)
    }

    /// Opens a connection that continues after the bytes that were delivered.
    async fn connect(&mut self) -> Result<Connection> {
        loop {
            let start = Instant::now();
            let wanted = Wanted {
                registry: &self.registry,
                descriptor: &self.descriptor,
                from: self.delivered,
                to: self.end_of_next_part(),
            };
            match wanted.open().await {
                Ok(connection) => {
                    self.read_ahead.set_location(connection.location.clone());
                    if self.delivered > 0 {
                        // Reconnecting counts as waiting, or a server could send a few bytes on
                        // each connection and never stall. It counts for at most half of the
                        // timeout, so that one slow connection leaves time for its body.
                        let wait = start.elapsed().min(self.registry.stall_timeout / 2);
                        self.stall_detector.add_wait(wait);
                    }
                    return Ok(connection);
                }
                // The registry may be restarting. Wait for it, so as not to lose what has been
                // downloaded.
                Err(error) if self.delivered > 0 && code_of(&error) == Code::Unavailable => {
                    if !self.count_failure() {
                        self.registry.parallelism.note_failure(&error);
                        return Err(error);
                    }
                    tokio::time::sleep(RESTART_PAUSE).await;
                }
                Err(error) => {
                    self.registry.parallelism.note_failure(&error);
                    return Err(error);
                }
            }
        }
    }

    /// Returns where the next connection is to end, or `None` if it is to bring the whole rest.
    fn end_of_next_part(&self) -> Option<u64> {
        let size = self.descriptor.size;
        let is_worth_it = size > LARGE_BLOB
            && self.descriptor.urls.is_empty()
            && self.registry.parallelism.is_on()
            && !self.read_ahead.has_given_up();
        if !is_worth_it {
            return None;
        }
        if let Some(start) = self.read_ahead.start() {
            return Some(start);
        }
        // While other pulls fill the window, a round trip for each part would cost too much.
        let parts = if ReadAhead::is_window_full() {
            PARTS_WITHOUT_WINDOW
        } else {
            1
        };
        Some(size.min(self.delivered + parts * PART_SIZE))
    }

    /// Handles a connection that has ended early. Returns `cause` if the download must give up.
    fn recover(&mut self, connection: &Connection, cause: anyhow::Error) -> Result<()> {
        if connection.location.is_some() {
            self.read_ahead.count_failure();
        }
        if self.stall_detector.has_stalled() {
            self.stall_detector = StallDetector::new(self.registry.stall_timeout);
        } else if self.delivered > connection.range.start {
            return Ok(());
        }

        if !self.count_failure() {
            return Err(cause.context(connection.source.endpoint.to_string()));
        }
        if self.failures.is_multiple_of(MAX_FAILURES) {
            connection.source.endpoint.demote();
        }
        Ok(())
    }

    /// Counts a failure. Returns false once the limit for all hosts together is reached.
    fn count_failure(&mut self) -> bool {
        if self.delivered - self.delivered_at_first_failure >= StallDetector::MIN_PROGRESS {
            self.failures = 0;
            self.delivered_at_first_failure = self.delivered;
        }
        self.failures += 1;
        self.failures < MAX_FAILURES * self.registry.candidates(Purpose::Pull).len()
    }
}

/// Returns the content that is embedded in a descriptor, if it is complete. The caller must verify
/// the digest.
pub fn inline_content(descriptor: &Descriptor) -> Option<Vec<u8>> {
    let content = BASE64_STANDARD.decode(&descriptor.data).ok()?;
    if content.is_empty() || content.len() as u64 != descriptor.size {
        return None;
    }
    Some(content)
}
