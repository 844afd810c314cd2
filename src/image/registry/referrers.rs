//! Fetches the documents that are attached to an image, such as its signatures.

use anyhow::Result;
use protocol::error::{Code, code_of};
use reqwest::header::{ACCEPT, HeaderMap, HeaderValue};

use super::body::Body;
use super::endpoint::Endpoint;
use super::retry::Fallback;
use super::stall::StallDetector;
use super::{Purpose, Registry};
use crate::image::Digest;
use crate::image::document::{self, Document, INDEX_TYPES, IndexEntry, Manifest};
use crate::image::reference::Version;

impl Registry {
    /// Returns the manifest with the tag `ALGORITHM-HEX.SUFFIX`, if there is one.
    pub async fn attachment(&self, digest: &Digest, suffix: &str) -> Result<Option<Manifest>> {
        match self.tagged(format!("{}.{suffix}", tag_for(digest))).await? {
            Some(Document::Manifest(manifest)) => Ok(Some(manifest)),
            _ => Ok(None),
        }
    }

    /// Lists the manifests whose subject is `digest`. A registry without the API for that has the
    /// list under a tag.
    pub async fn referrers(&self, digest: &Digest) -> Result<Vec<IndexEntry>> {
        let from_api = self.try_each_host(Purpose::Pull, |source, fallback| {
            self.list_referrers(&source.endpoint, digest, fallback)
        });
        let listed = match from_api.await {
            Ok(entries) => return Ok(entries),
            Err(error) if is_passing(&error) => return Err(error),
            Err(_) => self.tagged(tag_for(digest)).await?,
        };
        match listed {
            Some(Document::Index(entries)) => Ok(entries),
            _ => Ok(Vec::new()),
        }
    }

    /// Fails with `NotFound` if the host lists none, since it may be a mirror that does not know.
    async fn list_referrers(
        &self,
        endpoint: &Endpoint,
        digest: &Digest,
        fallback: Fallback,
    ) -> Result<Vec<IndexEntry>> {
        let url = endpoint.url_of(&format!("referrers/{digest}"))?;
        let headers = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static(INDEX_TYPES[0]))]);
        let response = endpoint.get(&url, &headers, fallback).await?;
        let body = StallDetector::new(self.stall_timeout)
            .read_at_most(Body::decoded(response)?, document::MAX_SIZE)
            .await?;
        match Document::parse(&body, INDEX_TYPES[0])? {
            Document::Index(entries) if !entries.is_empty() => Ok(entries),
            _ => protocol::bail_with_code!(NotFound, "it lists no referrers"),
        }
    }

    async fn tagged(&self, tag: String) -> Result<Option<Document>> {
        match self.named_document(&Version::Tag(tag), "").await {
            Ok(document) => Ok(Some(document)),
            Err(error) if code_of(&error) == Code::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }
}

fn tag_for(digest: &Digest) -> String {
    format!("{}-{}", digest.algorithm_name(), digest.hex())
}

fn is_passing(error: &anyhow::Error) -> bool {
    matches!(code_of(error), Code::Unavailable | Code::ResourceExhausted)
}
