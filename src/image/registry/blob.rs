//! Downloading a blob of known size, and picking up where a broken connection left off.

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
use super::pace::Pace;
use super::retry::Turn;
use super::{Purpose, Registry, Source};
use crate::image::document::Descriptor;

/// In a row, for each host, without the download getting anywhere.
const MAX_SETBACKS: usize = 4;
const RESTART_PAUSE: Duration = Duration::from_secs(3);
/// How many of a descriptor's `urls` are tried.
const MAX_URLS: usize = 8;

pub struct Blob {
    registry: Arc<Registry>,
    descriptor: Descriptor,
    delivered: u64,
    pace: Pace,
    setbacks: usize,
    /// How much had been delivered at the first of those setbacks.
    delivered_at_setback: u64,
    connection: Option<Connection>,
}

struct Connection {
    source: Arc<Source>,
    body: Body,
    /// How much had been delivered when it was opened.
    opened_at: u64,
    /// How many of its next bytes we have had before: a server may ignore the range.
    repeated: u64,
}

impl Blob {
    pub fn new(registry: Arc<Registry>, descriptor: &Descriptor) -> Self {
        Self {
            pace: Pace::new(registry.patience),
            registry,
            descriptor: descriptor.clone(),
            delivered: 0,
            setbacks: 0,
            delivered_at_setback: 0,
            connection: None,
        }
    }

    /// Never an empty chunk. The caller verifies the digest.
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
            let mut chunk = match self.pace.chunk(&mut connection.body).await {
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
            let old = usize::try_from(connection.repeated)
                .unwrap_or(usize::MAX)
                .min(chunk.len());
            chunk.advance(old);
            connection.repeated -= old as u64;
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

    async fn connect(&mut self) -> Result<Connection> {
        loop {
            let start = Instant::now();
            match open(&self.registry, &self.descriptor, self.delivered).await {
                Ok(connection) => {
                    if self.delivered > 0 {
                        // A server that sends a few bytes on each connection is trickling too. Half of the patience
                        // at most, so that one slow connection leaves time for its body.
                        self.pace
                            .add_wait(start.elapsed().min(self.registry.patience / 2));
                    }
                    return Ok(connection);
                }
                // What has come so far is worth waiting for a registry that is being restarted.
                Err(error) if self.delivered > 0 && code_of(&error) == Code::Unavailable => {
                    if !self.count_setback() {
                        return Err(error);
                    }
                    tokio::time::sleep(RESTART_PAUSE).await;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Decides whether to go on after `connection` has ended early.
    fn recover(&mut self, connection: &Connection, cause: anyhow::Error) -> Result<()> {
        if self.pace.has_stalled() {
            self.pace = Pace::new(self.registry.patience);
        } else if self.delivered > connection.opened_at {
            return Ok(());
        }
        if !self.count_setback() {
            return Err(cause.context(connection.source.endpoint.to_string()));
        }
        if self.setbacks.is_multiple_of(MAX_SETBACKS) {
            connection.source.endpoint.put_last();
        }
        Ok(())
    }

    /// False if each host has had its share of them.
    fn count_setback(&mut self) -> bool {
        if self.delivered - self.delivered_at_setback >= Pace::STRIDE {
            (self.setbacks, self.delivered_at_setback) = (0, self.delivered);
        }
        self.setbacks += 1;
        self.setbacks < MAX_SETBACKS * self.registry.candidates(Purpose::Pull).len()
    }
}

/// The content that a descriptor holds itself, if that is whole. The caller verifies the digest.
pub fn inline_content(descriptor: &Descriptor) -> Option<Vec<u8>> {
    let content = BASE64_STANDARD.decode(&descriptor.data).ok()?;
    (!content.is_empty() && content.len() as u64 == descriptor.size).then_some(content)
}

/// Asks for the blob from the byte `from` on.
async fn open(registry: &Registry, descriptor: &Descriptor, from: u64) -> Result<Connection> {
    let accept = match HeaderValue::from_str(&format!("{}, */*", descriptor.media_type)) {
        Ok(value) if !descriptor.media_type.is_empty() => value,
        _ => HeaderValue::from_static("*/*"),
    };
    let mut headers = HeaderMap::from_iter([(ACCEPT, accept)]);
    if from > 0 {
        headers.insert(RANGE, format!("bytes={from}-").parse()?);
    }
    let headers = &headers;
    let ask = |source: &Arc<Source>, turn| {
        let source = source.clone();
        async move {
            let response = request(&source.endpoint, descriptor, headers, turn).await?;
            let start = first_byte(&response, from)?;
            // A storage service may label a gzip layer as encoded, though it sends the very bytes of the blob.
            let is_exact = response.content_length() == Some(descriptor.size - start);
            let body = if is_exact {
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
    };
    registry.ask_each(Purpose::Pull, ask).await
}

/// From the host, or else from the descriptor's own URLs if the operator allows that.
async fn request(
    endpoint: &Endpoint,
    descriptor: &Descriptor,
    headers: &HeaderMap,
    turn: Turn,
) -> Result<Response> {
    let mut outcome = endpoint
        .get(
            &endpoint.url_of(&format!("blobs/{}", descriptor.digest))?,
            headers,
            turn,
        )
        .await;
    let urls = descriptor
        .urls
        .iter()
        .filter_map(|url| url.parse::<Url>().ok());
    for url in urls
        .filter(|url| matches!(url.scheme(), "http" | "https"))
        .take(MAX_URLS)
    {
        let Err(error) = outcome else { break };
        if !endpoint.host().fetches_foreign_layers {
            return Err(error.context(
                "its `urls` are fetched only with `foreign_layers = true` in hosts.toml",
            ));
        }
        let action = || format!("fetch it from {}", url.origin().ascii_serialization());
        outcome = endpoint
            .for_foreign_url(&url)
            .get(&url, headers, turn)
            .await
            .with_context(action);
    }
    outcome
}

/// Where in the blob the response begins.
fn first_byte(response: &Response, asked: u64) -> Result<u64> {
    let stated = response.headers().get(CONTENT_RANGE).and_then(|range| {
        let (first, _) = range
            .to_str()
            .ok()?
            .strip_prefix("bytes ")?
            .split_once('-')?;
        first.parse::<u64>().ok()
    });
    match stated {
        Some(first) if first > asked => bail_with_code!(
            Unavailable,
            "it sent from byte {first}, and not from {asked}"
        ),
        Some(first) => Ok(first),
        None if response.status() == StatusCode::PARTIAL_CONTENT => Ok(asked),
        None => Ok(0),
    }
}
