//! Downloading a blob of known size, and picking up where a broken connection left off.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytes::{Buf, Bytes};
use reqwest::header::{HeaderMap, RANGE};
use reqwest::{Response, StatusCode};
use stage1::error::{Code, code_of};
use stage1::{failure, refuse};

use super::Registry;
use super::pace::Pace;
use crate::image::document::Descriptor;

/// In a row, for each endpoint, without the download getting anywhere.
const MAX_INTERRUPTIONS: usize = 4;
const RESTART_PAUSE: Duration = Duration::from_secs(3);

pub struct Blob {
    registry: Arc<Registry>,
    path: String,
    size: u64,
    delivered: u64,
    pace: Pace,
    /// How many there have been, since this much was delivered.
    interruptions: (usize, u64),
    /// And how many of its bytes we have had before: a server may ignore the range.
    response: Option<(Response, u64)>,
}

impl Blob {
    pub fn new(registry: Arc<Registry>, descriptor: &Descriptor) -> Self {
        Self {
            pace: Pace::new(registry.patience),
            interruptions: (0, 0),
            registry,
            path: format!("blobs/{}", descriptor.digest),
            size: descriptor.size,
            delivered: 0,
            response: None,
        }
    }

    /// Never an empty chunk. The caller verifies the digest.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        while self.delivered < self.size {
            let (response, repeated) = match &mut self.response {
                Some(open) => open,
                closed => match request(&self.registry, &self.path, self.delivered).await {
                    // What has come so far is worth waiting for a registry that is being restarted.
                    Err(error) if self.delivered > 0 && code_of(&error) == Code::Unavailable => {
                        self.recover_from(error)?;
                        tokio::time::sleep(RESTART_PAUSE).await;
                        continue;
                    }
                    opened => closed.insert(opened?),
                },
            };
            let interruption = match self.pace.chunk(response).await {
                Ok(Some(mut chunk)) => {
                    let old = usize::try_from(*repeated).unwrap_or(usize::MAX).min(chunk.len());
                    chunk.advance(old);
                    *repeated -= old as u64;
                    self.delivered += chunk.len() as u64;
                    if self.delivered > self.size {
                        refuse!(DataLoss, "the blob is longer than the {} bytes that the manifest says", self.size);
                    }
                    if chunk.is_empty() {
                        continue;
                    }
                    return Ok(Some(chunk));
                }
                Ok(None) => failure!(DataLoss, "the blob ends after {} of {} bytes", self.delivered, self.size),
                Err(error) => error,
            };
            self.response = None;
            self.recover_from(interruption)?;
        }
        Ok(None)
    }

    fn recover_from(&mut self, interruption: anyhow::Error) -> Result<()> {
        let (count, since) = self.interruptions;
        self.interruptions =
            if self.delivered - since >= Pace::STRIDE { (1, self.delivered) } else { (count + 1, since) };
        if self.interruptions.0.is_multiple_of(MAX_INTERRUPTIONS) {
            if self.interruptions.0 / MAX_INTERRUPTIONS >= self.registry.endpoints.len() {
                return Err(interruption.context(self.registry.current_source()));
            }
            self.registry.prefer_next();
        }
        Ok(())
    }
}

async fn request(registry: &Registry, path: &str, from: u64) -> Result<(Response, u64)> {
    let mut headers = HeaderMap::new();
    if from > 0 {
        headers.insert(RANGE, format!("bytes={from}-").parse()?);
    }
    let response = registry.ask_each(false, |endpoint| endpoint.get(path, &headers)).await?;
    let repeated = if response.status() == StatusCode::PARTIAL_CONTENT { 0 } else { from };
    Ok((response, repeated))
}
