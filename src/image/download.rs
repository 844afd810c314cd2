//! Reading a blob from a registry on a blocking thread.

use std::io::{self, Read};
use std::sync::Arc;

use anyhow::Context;
use bytes::{Buf, Bytes};
use protocol::error::Failure;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::LayerProgress;
use super::registry::Blob;

/// A blob as a blocking reader, which reports its progress and stops when it is cancelled.
pub struct Download {
    blob: Blob,
    cancel: CancellationToken,
    runtime: Handle,
    progress: Arc<LayerProgress>,
    /// What has arrived but has not been read yet.
    chunk: Bytes,
    /// Why the download failed. `read` itself returns only a generic error.
    pub failure: Option<Failure>,
}

impl Download {
    /// Wraps `blob`. It must be called within the async runtime, which later does the fetching.
    pub fn new(blob: Blob, cancel: CancellationToken, progress: Arc<LayerProgress>) -> Self {
        Self {
            blob,
            cancel,
            progress,
            runtime: Handle::current(),
            chunk: Bytes::new(),
            failure: None,
        }
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.chunk.is_empty() && self.failure.is_none() {
            let next = self
                .runtime
                .block_on(self.cancel.run_until_cancelled(self.blob.next()));
            match next.context("the pull was cancelled").flatten() {
                Ok(chunk) => self.chunk = chunk.unwrap_or_default(),
                Err(error) => self.failure = Some(Failure::from_error(&error)),
            }
        }
        if self.failure.is_some() {
            return Err(io::Error::other("the download failed"));
        }

        let length = buffer.len().min(self.chunk.len());
        self.chunk.copy_to_slice(&mut buffer[..length]);
        self.progress.advance(length);
        Ok(length)
    }
}
