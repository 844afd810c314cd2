//! A client for one pull from one repository. Nothing, least of all a token, is shared between pulls.

mod auth;
mod backoff;
mod blob;
mod endpoint;
mod hosts;
mod pace;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
pub use auth::Credentials;
pub use blob::Blob;

use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderMap, HeaderValue};
use stage1::error::{Code, Failure, code_of};
use stage1::refuse;

use self::endpoint::Endpoint;
use self::pace::Pace;
use super::document::{self, Descriptor, Document, INDEX_TYPES, MANIFEST_TYPES};
use super::reference::{Reference, Version};

/// What the operator has decided for all pulls.
pub struct Settings {
    pub config_dir: PathBuf,
    /// kubelet sets no deadline on a pull, so a stall must end here.
    pub patience: Duration,
}

pub struct Registry {
    /// Mirrors first.
    endpoints: Vec<Arc<Endpoint>>,
    /// The one that answered last. It is asked first, so a dead mirror costs one wait rather than one for each blob.
    preferred: AtomicUsize,
    patience: Duration,
}

pub struct Fetched {
    pub body: Vec<u8>,
    pub document: Document,
}

impl Registry {
    pub fn new(reference: &Reference, settings: &Settings, credentials: &Credentials) -> Result<Self> {
        let hosts = hosts::load(&settings.config_dir, &reference.registry)?;
        let endpoints = hosts
            .into_iter()
            .map(|host| Arc::new(Endpoint::new(host, reference, credentials, settings.patience)))
            .collect();
        Ok(Self { endpoints, preferred: AtomicUsize::new(0), patience: settings.patience })
    }

    /// For after one has sent something corrupt. `None` if there is no other.
    pub fn without_current(&self) -> Option<Self> {
        let mut endpoints = self.endpoints.clone();
        endpoints.remove(self.preferred.load(Ordering::Relaxed));
        (!endpoints.is_empty()).then(|| Self { endpoints, preferred: AtomicUsize::new(0), patience: self.patience })
    }

    fn prefer_next(&self) {
        let (count, current) = (self.endpoints.len(), self.preferred.load(Ordering::Relaxed));
        let next = (1..count).map(|step| (current + step) % count).find(|index| self.endpoints[*index].can(false));
        self.preferred.store(next.unwrap_or(current), Ordering::Relaxed);
    }

    pub fn current_source(&self) -> String {
        self.endpoints.get(self.preferred.load(Ordering::Relaxed)).map(ToString::to_string).unwrap_or_default()
    }

    /// One that is asked for by digest has been verified. `announced` is the type that an index gives it.
    pub async fn manifest(&self, version: &Version, announced: Option<&str>) -> Result<Fetched> {
        let accept = HeaderValue::from_str(&[INDEX_TYPES, MANIFEST_TYPES].concat().join(", "))?;
        let (path, headers) = (format!("manifests/{version}"), HeaderMap::from_iter([(ACCEPT, accept)]));
        let (path, headers) = (&path, &headers);
        self.ask_each(matches!(version, Version::Tag(_)), |endpoint| async move {
            let response = endpoint.get(path, headers).await?;
            let media_type =
                response.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
            let media_type = media_type.split(';').next().unwrap_or_default().trim().to_owned();
            let body = Pace::new(self.patience).read_at_most(response, document::MAX_SIZE).await?;
            if let Version::Digest(digest) = version {
                digest.verify(&body)?;
            }
            Ok(Fetched { document: Document::parse(&body, announced.unwrap_or(&media_type))?, body })
        })
        .await
    }

    pub async fn config(self: &Arc<Self>, descriptor: &Descriptor) -> Result<String> {
        if descriptor.size > document::MAX_SIZE {
            refuse!(FailedPrecondition, "it is larger than {} MiB", document::MAX_SIZE >> 20);
        }
        let (mut blob, mut body) = (Blob::new(self.clone(), descriptor), Vec::new());
        while let Some(chunk) = blob.next().await? {
            body.extend_from_slice(&chunk);
        }
        descriptor.digest.verify(&body)?;
        String::from_utf8(body).context("it is not text")
    }

    /// The first answer, or an error that lists every endpoint with its own.
    async fn ask_each<'a, T, F>(&'a self, resolves_tag: bool, ask: impl Fn(&'a Endpoint) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut order: Vec<_> =
            (0..self.endpoints.len()).filter(|index| self.endpoints[*index].can(resolves_tag)).collect();
        let preferred = self.preferred.load(Ordering::Relaxed);
        order.sort_by_key(|index| *index != preferred);

        let (mut code, mut complaints) = (Code::Unavailable, Vec::new());
        for index in order {
            match ask(&self.endpoints[index]).await {
                Ok(answer) => {
                    self.preferred.store(index, Ordering::Relaxed);
                    return Ok(answer);
                }
                Err(error) => {
                    // An endpoint that answered knows more about the image than one that could not be reached.
                    code = Some(code_of(&error)).filter(|code| *code != Code::Unavailable).unwrap_or(code);
                    complaints.push(format!("{}: {error:#}", self.endpoints[index]));
                }
            }
        }
        if complaints.is_empty() {
            refuse!(FailedPrecondition, "no host in the registry's hosts.toml has the capability for it");
        }
        Err(Failure::new(code, complaints.join("; ")).into())
    }
}
