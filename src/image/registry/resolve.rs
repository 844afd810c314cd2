//! Resolves a tag to a digest, and fetches the manifest or index that a digest names.

use anyhow::Result;
use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Method, Response, StatusCode};

use super::blob::inline_content;
use super::body::Body;
use super::endpoint::Endpoint;
use super::retry::Fallback;
use super::stall::StallDetector;
use super::{Purpose, Registry};
use crate::image::Digest;
use crate::image::document::{self, Descriptor, Document, INDEX_TYPES, MANIFEST_TYPES};
use crate::image::reference::Version;

const DIGEST_HEADER: &str = "docker-content-digest";
/// A schema 1 manifest is signed, so its digest is not the digest of its bytes.
const SCHEMA_1_TYPE: &str = "application/vnd.docker.distribution.manifest.v1";

/// A registry's confirmation that the caller may have a manifest or index.
pub struct Resolved {
    /// The digest of the manifest or index.
    pub digest: Digest,
    /// Empty if it is not known.
    media_type: String,
    /// The document itself, if it had to be fetched to learn its digest.
    document: Option<Document>,
}

impl Registry {
    /// Resolves a tag or confirms a digest. It uses HEAD where that is enough, because Docker Hub
    /// counts each GET of a manifest against a limit.
    pub async fn resolve(&self, version: &Version) -> Result<Resolved> {
        let purpose = match version {
            Version::Tag(_) => Purpose::Resolve,
            Version::Digest(_) => Purpose::Pull,
        };
        self.try_each_host(purpose, |source, fallback| {
            self.resolve_at(&source.endpoint, version, fallback)
        })
        .await
    }

    /// Returns the verified manifest or index that a name was resolved to.
    pub async fn top_document(&self, resolved: Resolved) -> Result<Document> {
        match resolved.document {
            Some(document) => Ok(document),
            None => self.document(resolved.digest, &resolved.media_type).await,
        }
    }

    /// Returns the verified manifest or index that an entry of an index names.
    pub async fn entry_document(&self, entry: Descriptor) -> Result<Document> {
        if let Some(content) = inline_content(&entry) {
            entry.digest.verify(&content)?;
            return Document::parse(&content, &entry.media_type);
        }
        self.document(entry.digest, &entry.media_type).await
    }

    async fn document(&self, digest: Digest, media_type: &str) -> Result<Document> {
        self.named_document(&Version::Digest(digest), media_type)
            .await
    }

    /// Fetches a document from any host that serves content. Such a host may lie about a tag.
    pub(super) async fn named_document(
        &self,
        version: &Version,
        media_type: &str,
    ) -> Result<Document> {
        self.try_each_host(Purpose::Pull, |source, fallback| async move {
            let (_, document) = self
                .fetch_from(&source.endpoint, version, media_type, fallback)
                .await?;
            Ok(document)
        })
        .await
    }

    async fn resolve_at(
        &self,
        endpoint: &Endpoint,
        version: &Version,
        fallback: Fallback,
    ) -> Result<Resolved> {
        let url = endpoint.url_of(&format!("manifests/{version}"))?;
        let response = endpoint
            .send(Method::HEAD, &url, &accept_header("")?, fallback)
            .await?;
        if response.status().is_success() {
            if let Some(digest) = stated_digest(&response, version) {
                return Ok(Resolved {
                    digest,
                    media_type: media_type_of(&response),
                    document: None,
                });
            }
        } else if !should_retry_with_get(response.status()) {
            return Err(endpoint.status_error(response).await);
        }

        let (digest, document) = self.fetch_from(endpoint, version, "", fallback).await?;
        Ok(Resolved {
            digest,
            media_type: String::new(),
            document: Some(document),
        })
    }

    /// Fetches a document from one host with GET. `media_type` is empty if it is not known.
    async fn fetch_from(
        &self,
        endpoint: &Endpoint,
        version: &Version,
        media_type: &str,
        fallback: Fallback,
    ) -> Result<(Digest, Document)> {
        let url = endpoint.url_of(&format!("manifests/{version}"))?;
        let response = endpoint
            .get(&url, &accept_header(media_type)?, fallback)
            .await?;
        let media_type = if media_type.is_empty() {
            media_type_of(&response)
        } else {
            media_type.into()
        };

        let body = StallDetector::new(self.stall_timeout)
            .read_at_most(Body::decoded(response)?, document::MAX_SIZE)
            .await
            .inspect_err(|_| endpoint.demote())?;

        let digest = match version {
            Version::Tag(_) => Digest::of(&body),
            Version::Digest(digest) => {
                digest.verify(&body)?;
                digest.clone()
            }
        };
        Ok((digest, Document::parse(&body, &media_type)?))
    }
}

/// Returns whether a HEAD that failed with `status` should be repeated as a GET. Some servers do
/// not implement HEAD. A 403 has many causes, and only the answer to a GET names the cause.
fn should_retry_with_get(status: StatusCode) -> bool {
    matches!(status.as_u16(), 400 | 403 | 405 | 501)
}

/// Returns the digest in the response's headers, if it can be used. A 200 alone proves nothing,
/// since a login page answers with that too.
fn stated_digest(response: &Response, version: &Version) -> Option<Digest> {
    if media_type_of(response).starts_with(SCHEMA_1_TYPE) {
        return None;
    }

    let header = response.headers().get(DIGEST_HEADER)?.to_str().ok()?;
    let stated: Digest = header.parse().ok()?;
    match version {
        Version::Digest(wanted) if *wanted != stated => None,
        _ => Some(stated),
    }
}

/// Returns the `Content-Type` without its parameters, or an empty string.
fn media_type_of(response: &Response) -> String {
    let header = response
        .headers()
        .get(CONTENT_TYPE)
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default();
    header
        .split(';')
        .next()
        .unwrap_or_default()
        .trim()
        .to_owned()
}

/// Returns headers that ask for `media_type` if it is a known type, and otherwise for any of them.
fn accept_header(media_type: &str) -> Result<HeaderMap> {
    let [oci_manifest, docker_manifest] = MANIFEST_TYPES;
    let [oci_index, docker_index] = INDEX_TYPES;
    // This is containerd's order, which matters to servers that take the first type they can.
    let known = [docker_manifest, docker_index, oci_manifest, oci_index];
    let types = if known.contains(&media_type) {
        media_type.to_owned()
    } else {
        known.join(", ")
    };

    let accept = HeaderValue::from_str(&format!("{types}, */*"))?;
    Ok(HeaderMap::from_iter([(ACCEPT, accept)]))
}
