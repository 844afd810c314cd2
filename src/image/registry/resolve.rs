//! From a tag to a digest, and from a digest to a manifest or an index.

use anyhow::Result;
use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Method, Response, StatusCode};

use super::blob::inline_content;
use super::body::Body;
use super::endpoint::Endpoint;
use super::pace::Pace;
use super::retry::Turn;
use super::{Purpose, Registry};
use crate::image::Digest;
use crate::image::document::{self, Descriptor, Document, INDEX_TYPES, MANIFEST_TYPES};
use crate::image::reference::Version;

const DIGEST_HEADER: &str = "docker-content-digest";
/// Such a manifest is signed, and its digest is not that of its bytes.
const SCHEMA_1_TYPE: &str = "application/vnd.docker.distribution.manifest.v1";

/// A registry's word that the caller may have this manifest or index.
pub struct Resolved {
    pub digest: Digest,
    media_type: String,
    /// Present if the host had to send it to tell its digest.
    document: Option<Document>,
}

impl Registry {
    /// Asks with HEAD where that is enough, because Docker Hub counts each GET of a manifest against a limit.
    pub async fn resolve(&self, version: &Version) -> Result<Resolved> {
        let purpose = match version {
            Version::Tag(_) => Purpose::Resolve,
            Version::Digest(_) => Purpose::Pull,
        };
        self.ask_each(purpose, |source, turn| {
            self.resolve_at(&source.endpoint, version, turn)
        })
        .await
    }

    /// The manifest or index that a name was resolved to, verified.
    pub async fn top_document(&self, resolved: Resolved) -> Result<Document> {
        match resolved.document {
            Some(document) => Ok(document),
            None => self.document(resolved.digest, &resolved.media_type).await,
        }
    }

    /// The manifest or index that an entry of an index names, verified.
    pub async fn entry_document(&self, entry: Descriptor) -> Result<Document> {
        if let Some(content) = inline_content(&entry) {
            entry.digest.verify(&content)?;
            return Document::parse(&content, &entry.media_type);
        }
        self.document(entry.digest, &entry.media_type).await
    }

    async fn document(&self, digest: Digest, media_type: &str) -> Result<Document> {
        let version = &Version::Digest(digest);
        self.ask_each(Purpose::Pull, |source, turn| async move {
            let (_, document) = self
                .get(&source.endpoint, version, media_type, turn)
                .await?;
            Ok(document)
        })
        .await
    }

    async fn resolve_at(
        &self,
        endpoint: &Endpoint,
        version: &Version,
        turn: Turn,
    ) -> Result<Resolved> {
        let url = endpoint.url_of(&format!("manifests/{version}"))?;
        let response = endpoint
            .ask(Method::HEAD, &url, &accepting("")?, turn)
            .await?;
        if response.status().is_success() {
            if let Some(digest) = stated_digest(&response, version) {
                return Ok(Resolved {
                    digest,
                    media_type: media_type_of(&response),
                    document: None,
                });
            }
        } else if !is_worth_a_get(response.status()) {
            return Err(endpoint.refusal(response).await);
        }
        let (digest, document) = self.get(endpoint, version, "", turn).await?;
        Ok(Resolved {
            digest,
            media_type: String::new(),
            document: Some(document),
        })
    }

    /// `media_type` is empty if it is not known.
    async fn get(
        &self,
        endpoint: &Endpoint,
        version: &Version,
        media_type: &str,
        turn: Turn,
    ) -> Result<(Digest, Document)> {
        let url = endpoint.url_of(&format!("manifests/{version}"))?;
        let response = endpoint.get(&url, &accepting(media_type)?, turn).await?;
        let media_type = if media_type.is_empty() {
            media_type_of(&response)
        } else {
            media_type.into()
        };
        let body = Pace::new(self.patience)
            .read_at_most(Body::decoded(response)?, document::MAX_SIZE)
            .await;
        let body = body.inspect_err(|_| endpoint.put_last())?;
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

/// Some servers do not implement HEAD. A 403 has many causes, and only the answer to a GET names it.
fn is_worth_a_get(status: StatusCode) -> bool {
    matches!(status.as_u16(), 400 | 403 | 405 | 501)
}

/// A 200 alone proves nothing, since a login page answers with that too.
fn stated_digest(response: &Response, version: &Version) -> Option<Digest> {
    if media_type_of(response).starts_with(SCHEMA_1_TYPE) {
        return None;
    }
    let stated: Digest = response
        .headers()
        .get(DIGEST_HEADER)?
        .to_str()
        .ok()?
        .parse()
        .ok()?;
    match version {
        Version::Digest(wanted) if *wanted != stated => None,
        _ => Some(stated),
    }
}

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

/// Asks for `media_type` if it is one that we know, and otherwise for any of those.
fn accepting(media_type: &str) -> Result<HeaderMap> {
    let ([oci_manifest, docker_manifest], [oci_index, docker_index]) =
        (MANIFEST_TYPES, INDEX_TYPES);
    // In containerd's order, for servers that take the first that they can.
    let known = [docker_manifest, docker_index, oci_manifest, oci_index];
    let types = if known.contains(&media_type) {
        media_type.to_owned()
    } else {
        known.join(", ")
    };
    Ok(HeaderMap::from_iter([(
        ACCEPT,
        HeaderValue::from_str(&format!("{types}, */*"))?,
    )]))
}
