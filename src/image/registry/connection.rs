//! Opens one connection on which a blob arrives.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use bytes::{Buf, Bytes};
use protocol::error::{Code, code_of};
use reqwest::header::{ACCEPT, HeaderMap, HeaderValue, RANGE};
use reqwest::{Response, StatusCode, Url};

use super::body::Body;
use super::endpoint::Endpoint;
use super::read_ahead::Location;
use super::retry::Fallback;
use super::{Purpose, Registry, Source, range};
use crate::image::document::Descriptor;

/// How many of a descriptor's `urls` are tried.
const MAX_URLS: usize = 8;

/// A response that has a blob, or a part of it.
pub struct Connection {
    pub source: Arc<Source>,
    pub body: Body,
    /// The bytes of the blob that it is to bring.
    pub range: Range<u64>,
    /// Where further parts can be had, if the host has answered with exactly the part that was
    /// asked for.
    pub location: Option<Location>,
    /// How many of the next bytes come before `range`. A server may ignore the requested range.
    repeated: u64,
}

/// What a connection is opened for.
pub struct Wanted<'a> {
    pub registry: &'a Registry,
    pub descriptor: &'a Descriptor,
    pub from: u64,
    /// Where the part ends, if a part is wanted. A host that serves none sends the whole rest.
    pub to: Option<u64>,
}

impl Connection {
    /// Removes from `chunk` what lies outside the range. `offset` is how far the blob has been read.
    pub fn trim(&mut self, chunk: &mut Bytes, offset: u64) {
        let repeated = usize::try_from(self.repeated).unwrap_or(usize::MAX);
        let skipped = repeated.min(chunk.len());
        chunk.advance(skipped);
        self.repeated -= skipped as u64;

        if self.location.is_some() {
            chunk.truncate(usize::try_from(self.range.end - offset).unwrap_or(usize::MAX));
        }
    }
}

impl Wanted<'_> {
    /// Requests the bytes from each host in turn.
    pub async fn open(&self) -> Result<Connection> {
        self.registry
            .try_each_host(Purpose::Pull, |source, fallback| {
                self.open_at(source, fallback)
            })
            .await
    }

    async fn open_at(&self, source: &Arc<Source>, fallback: Fallback) -> Result<Connection> {
        if let Some(to) = self.to
            && source.serves_parts.load(Relaxed)
        {
            self.registry.parallelism.note_range();
            if let Some(connection) = self.open_part(source, self.from..to, fallback).await? {
                return Ok(connection);
            }
        }

        let mut headers = self.headers();
        if self.from > 0 {
            headers.insert(RANGE, range::open(self.from)?);
        }
        let response = request(&source.endpoint, self.descriptor, &headers, fallback).await?;
        self.read_rest(source, response)
    }

    /// Asks for a part. Returns `None` if the host has to be asked again, for the whole rest.
    async fn open_part(
        &self,
        source: &Arc<Source>,
        part: Range<u64>,
        fallback: Fallback,
    ) -> Result<Option<Connection>> {
        let url = blob_url(&source.endpoint, self.descriptor)?;
        let mut headers = self.headers();
        headers.insert(RANGE, range::closed(&part)?);
        let response = match source.endpoint.get(&url, &headers, fallback).await {
            Ok(response) => response,
            // This is the code of a status such as 400 or 416.
            Err(error) if code_of(&error) == Code::Unknown => {
                source.serves_parts.store(false, Relaxed);
                return Ok(None);
            }
            Err(error) => return Err(error),
        };

        if !range::is_exactly(&response, &part, self.descriptor.size) {
            source.serves_parts.store(false, Relaxed);
            if response.status() == StatusCode::PARTIAL_CONTENT {
                return Ok(None);
            }
            return Ok(Some(self.read_rest(source, response)?));
        }

        source.has_sent_blob.store(true, Relaxed);
        let location = Location {
            source: source.clone(),
            url,
            direct_url: response.url().clone(),
            headers: self.headers(),
            size: self.descriptor.size,
            stall_timeout: self.registry.stall_timeout,
        };
        Ok(Some(Connection {
            source: source.clone(),
            body: Body::raw(response),
            range: part,
            location: Some(location),
            repeated: 0,
        }))
    }

    /// Takes a response that should go on to the end of the blob.
    fn read_rest(&self, source: &Arc<Source>, response: Response) -> Result<Connection> {
        let size = self.descriptor.size;
        let start = range::first_byte(&response, self.from)?;

        // A storage service may label a gzip layer as encoded, though it sends the blob's own
        // bytes.
        let body = if response.content_length() == Some(size - start) {
            Body::raw(response)
        } else {
            Body::decoded(response)?
        };

        source.has_sent_blob.store(true, Relaxed);
        Ok(Connection {
            source: source.clone(),
            body,
            range: self.from..size,
            location: None,
            repeated: self.from - start,
        })
    }

    fn headers(&self) -> HeaderMap {
        let media_type = &self.descriptor.media_type;
        let accept = match HeaderValue::from_str(&format!("{media_type}, */*")) {
            Ok(value) if !media_type.is_empty() => value,
            _ => HeaderValue::from_static("*/*"),
        };
        HeaderMap::from_iter([(ACCEPT, accept)])
    }
}

/// Returns the URL of a blob at a host.
pub fn blob_url(endpoint: &Endpoint, descriptor: &Descriptor) -> Result<Url> {
    endpoint.url_of(&format!("blobs/{}", descriptor.digest))
}

/// Requests the blob from the host, and failing that from the descriptor's own URLs, if the
/// operator allows them.
async fn request(
    endpoint: &Endpoint,
    descriptor: &Descriptor,
    headers: &HeaderMap,
    fallback: Fallback,
) -> Result<Response> {
    let own_url = blob_url(endpoint, descriptor)?;
    let mut outcome = endpoint.get(&own_url, headers, fallback).await;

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
