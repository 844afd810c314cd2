//! Downloads a blob of known size, and resumes after a broken connection.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Buf, Bytes};
use protocol::error::{Code, code_of};
use protocol::{bail_with_code, error_with_code};
use reqwest::header::{ACCEPT, CONTENT_RANGE, HeaderMap, HeaderValue, RANGE};
use reqwest::{Response, StatusCode, Url};

use super::body::Body;
use super::endpoint::Endpoint;
use super::retry::Fallback;
use super::stall::StallDetector;
use super::{Purpose, Registry, Source};
use crate::image::document::Descriptor;

/// How many times in a row each host may fail without the download making progress.
const MAX_FAILURES: usize = 4;
const RESTART_PAUSE: Duration = Duration::from_secs(3);
/// How many of a descriptor's `urls` are tried.
const MAX_URLS: usize = 8;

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
}

struct Connection {
    source: Arc<Source>,
    body: Body,
    /// How many bytes had been delivered when the connection was opened.
    opened_at: u64,
    /// How many of the next bytes were delivered before. A server may ignore the requested range.
    repeated: u64,
}

impl Connection {
    /// Removes the bytes that were delivered before from the start of `chunk`.
    fn skip_repeated(&mut self, chunk: &mut Bytes) {
        let repeated = usize::try_from(self.repeated).unwrap_or(usize::MAX);
        let skipped = repeated.min(chunk.len());
        chunk.advance(skipped);
        self.repeated -= skipped as u64;
    }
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
            let mut connection = match self.connection.take() {
                Some(connection) => connection,
                None => self.connect().await?,
            };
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
            connection.skip_repeated(&mut chunk);
            self.connection = Some(connection);

            self.delivered += chunk.len() as u64;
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
            match open(&self.registry, &self.descriptor, self.delivered).await {
                Ok(connection) => {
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
                        return Err(error);
                    }
                    tokio::time::sleep(RESTART_PAUSE).await;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Handles a connection that has ended early. Returns `cause` if the download must give up.
    fn recover(&mut self, connection: &Connection, cause: anyhow::Error) -> Result<()> {
        if self.stall_detector.has_stalled() {
            self.stall_detector = StallDetector::new(self.registry.stall_timeout);
        } else if self.delivered > connection.opened_at {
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

/// Requests the blob from the offset `from` on, trying each host in turn.
async fn open(registry: &Registry, descriptor: &Descriptor, from: u64) -> Result<Connection> {
    let accept = match HeaderValue::from_str(&format!("{}, */*", descriptor.media_type)) {
        Ok(value) if !descriptor.media_type.is_empty() => value,
        _ => HeaderValue::from_static("*/*"),
    };
    let mut headers = HeaderMap::from_iter([(ACCEPT, accept)]);
    if from > 0 {
        headers.insert(RANGE, format!("bytes={from}-").parse()?);
    }

    registry
        .try_each_host(Purpose::Pull, |source, fallback| {
            open_at(source.clone(), descriptor, &headers, from, fallback)
        })
        .await
}

/// Requests the blob from one host. `headers` already ask for the range that starts at `from`.
async fn open_at(
    source: Arc<Source>,
    descriptor: &Descriptor,
    headers: &HeaderMap,
    from: u64,
    fallback: Fallback,
) -> Result<Connection> {
    let response = request(&source.endpoint, descriptor, headers, fallback).await?;
    let start = first_byte(&response, from)?;

    // A storage service may label a gzip layer as encoded, though it sends the blob's own
    // bytes.
    let has_exact_length = response.content_length() == Some(descriptor.size - start);
    let body = if has_exact_length {
        Body::raw(response)
    } else {
        Body::decoded(response)?
    };

    source.has_sent_blob.store(true, Relaxed);
    Ok(Connection {
        source,
        body,
        opened_at: from,
        repeated: from - start,
    })
}

/// Requests the blob from the host, and failing that from the descriptor's own URLs, if the
/// operator allows them.
async fn request(
    endpoint: &Endpoint,
    descriptor: &Descriptor,
    headers: &HeaderMap,
    fallback: Fallback,
) -> Result<Response> {
    let blob_url = endpoint.url_of(&format!("blobs/{}", descriptor.digest))?;
    let mut outcome = endpoint.get(&blob_url, headers, fallback).await;

    let foreign_urls = descriptor
        .urls
        .iter()
        .filter_map(|url| url.parse::<Url>().ok())
        .filter(|url| matches!(url.scheme(), "http" | "https"))
        .take(MAX_URLS);
    for url in foreign_urls {
        let Err(error) = outcome else { break };
        if !endpoint.host().fetches_foreign_layers {
            return Err(error.context(
                "its `urls` are fetched only with `foreign_layers = true` in hosts.toml",
            ));
        }
        outcome = endpoint
            .for_foreign_url(&url)
            .get(&url, headers, fallback)
            .await
            .with_context(|| format!("fetch it from {}", url.origin().ascii_serialization()));
    }
    outcome
}

/// Returns the offset in the blob at which the response begins.
fn first_byte(response: &Response, asked: u64) -> Result<u64> {
    match content_range_start(response) {
        Some(first) if first > asked => bail_with_code!(
            Unavailable,
            "it sent from byte {first}, and not from {asked}"
        ),
        Some(first) => Ok(first),
        None if response.status() == StatusCode::PARTIAL_CONTENT => Ok(asked),
        None => Ok(0),
    }
}

fn content_range_start(response: &Response) -> Option<u64> {
    let range = response.headers().get(CONTENT_RANGE)?.to_str().ok()?;
    let (first, _) = range.strip_prefix("bytes ")?.split_once('-')?;
    first.parse().ok()
}
