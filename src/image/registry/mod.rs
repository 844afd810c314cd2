//! A client for one pull from one repository. Pulls share nothing, and in particular no tokens.
//!
//! [`Registry`] chooses among a registry's hosts. An `Endpoint` logs in to one of them and retries
//! after a temporary fault. Its `Transport` sends single requests.

mod blob;
mod body;
mod challenge;
mod connection;
mod credentials;
mod dns;
pub mod docker_config;
mod endpoint;
mod hosts;
mod hosts_file;
mod parallel;
mod proxy;
mod range;
mod read_ahead;
mod referrers;
mod resolve;
mod retry;
mod stall;
mod tls;
mod token;
mod transport;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, ensure};
pub use blob::Blob;
pub use credentials::Credentials;
use parking_lot::Mutex;
use protocol::bail_with_code;
use protocol::error::{Code, ContextWithCode, Failure, code_of};
use reqwest::Method;
use reqwest::header::{CONTENT_LENGTH, HeaderMap};
pub use resolve::Resolved;

use self::endpoint::Endpoint;
use self::parallel::Parallelism;
use self::retry::Fallback;
use super::document::{self, Descriptor};
use super::reference::Reference;

/// The operator's settings for all pulls.
pub struct Settings {
    /// Where the registries' configuration is: one directory, or several separated by colons.
    pub config_dir: PathBuf,
    /// The file with the node's own logins, which is read for each pull.
    pub auth_file: Option<PathBuf>,
    /// The file that says which images are allowed, which is read for each pull and each new app.
    pub signature_policy: Option<PathBuf>,
    /// How long a transfer may stall before it fails. kubelet sets no deadline on a pull.
    pub stall_timeout: Duration,
}

/// The hosts that may have an image, and what one pull has learnt about them.
pub struct Registry {
    /// The mirrors, followed by the registry itself.
    sources: Vec<Arc<Source>>,
    /// The origin of the host that answered last.
    current: Mutex<String>,
    /// Why the registry's `hosts.toml` is not in use.
    config_error: Option<String>,
    stall_timeout: Duration,
    pub parallelism: Parallelism,
}

/// One host, and whether it can still be trusted to send blobs.
struct Source {
    endpoint: Endpoint,
    has_sent_blob: AtomicBool,
    is_corrupt: AtomicBool,
    /// This is cleared when the host answers a range request with anything but that range.
    serves_parts: AtomicBool,
}

/// What a host is asked for, which its `capabilities` must allow.
#[derive(Clone, Copy)]
enum Purpose {
    /// Resolving a tag to a digest. Only a trusted host may do this.
    Resolve,
    /// Sending content, which is verified by its digest.
    Pull,
}

impl Source {
    fn serves(&self, purpose: Purpose) -> bool {
        match purpose {
            Purpose::Resolve => self.endpoint.host().resolves,
            Purpose::Pull => self.endpoint.host().pulls && !self.is_corrupt.load(Relaxed),
        }
    }
}

impl Registry {
    /// Reads the registry's configuration. Nothing is sent yet.
    pub fn new(
        reference: &Reference,
        settings: &Settings,
        credentials: &Credentials,
    ) -> Result<Self> {
        let config = hosts::load(&settings.config_dir, &reference.registry)?;
        let node_logins = match &settings.auth_file {
            Some(path) => docker_config::read_node_logins(path)
                .context_with_code(Code::FailedPrecondition, || "use registry-auth-file".into())?,
            None => Vec::new(),
        };

        // A server for all registries must not get the login for each of them.
        let follows_server = credentials.follows_server
            && hosts::has_own_directory(&settings.config_dir, &reference.registry)?;
        let mut sources = Vec::new();
        let count = config.hosts.len();
        for (index, host) in config.hosts.into_iter().enumerate() {
            let mut credentials = credentials.clone();
            if follows_server && index + 1 == count && !host.forwards_credentials {
                credentials.server = host.url.to_string();
            }
            let endpoint = Endpoint::new(host, reference, &credentials, settings.stall_timeout)
                .with_node_logins(node_logins.clone());
            sources.push(Arc::new(Source {
                endpoint,
                has_sent_blob: false.into(),
                is_corrupt: false.into(),
                serves_parts: true.into(),
            }));
        }

        let first = sources
            .first()
            .map(|source| source.endpoint.to_string())
            .unwrap_or_default();
        Ok(Self {
            sources,
            current: Mutex::new(first),
            config_error: config.error,
            parallelism: Parallelism::default(),
            stall_timeout: settings.stall_timeout,
        })
    }

    /// Stops using the first host that has sent a blob, and returns its name. Call this after a
    /// blob turned out to be corrupt. Returns `None` if no other host is left to try.
    pub fn drop_suspect(&self) -> Option<String> {
        let candidates = self.candidates(Purpose::Pull);
        let suspect = candidates
            .iter()
            .find(|source| source.has_sent_blob.load(Relaxed))?;
        if candidates.len() == 1 {
            return None;
        }

        suspect.is_corrupt.store(true, Relaxed);
        suspect.endpoint.demote();
        Some(suspect.endpoint.to_string())
    }

    /// Returns the origin of the host that answered last.
    pub fn current_source(&self) -> String {
        self.current.lock().clone()
    }

    /// Returns whether any host has been shown a secret, whether the caller's or the operator's.
    pub fn has_shown_secrets(&self) -> bool {
        let mut sources = self.sources.iter();
        sources.any(|source| source.endpoint.has_shown_secrets())
    }

    /// Returns whether the registry says that this pull may have a blob.
    pub async fn grants(&self, blob: &Descriptor) -> bool {
        let ask = |source: &Arc<Source>, fallback| {
            let source = source.clone();
            async move {
                let url = connection::blob_url(&source.endpoint, blob)?;
                let headers = HeaderMap::new();
                let answer = source.endpoint.send(Method::HEAD, &url, &headers, fallback);
                let response = answer.await?;
                // A 200 alone proves nothing, since a login page answers with that too.
                let length = response.headers().get(CONTENT_LENGTH);
                ensure!(response.status().is_success() && length == Some(&blob.size.into()));
                Ok(())
            }
        };
        self.try_each_host(Purpose::Pull, ask).await.is_ok()
    }

    /// Prepares the download of a layer.
    pub fn layer(self: &Arc<Self>, descriptor: &Descriptor) -> Blob {
        self.parallelism.note_layer();
        Blob::new(self.clone(), descriptor)
    }

    /// Fetches a small blob, such as an image's configuration, and verifies its digest.
    pub async fn small_blob(self: &Arc<Self>, descriptor: &Descriptor) -> Result<Vec<u8>> {
        if descriptor.size > document::MAX_SIZE {
            bail_with_code!(
                FailedPrecondition,
                "it is larger than {} MiB",
                document::MAX_SIZE >> 20
            );
        }

        let mut blob = Blob::new(self.clone(), descriptor);
        let mut body = Vec::new();
        while let Some(chunk) = blob.next().await? {
            body.extend_from_slice(&chunk);
        }
        descriptor.digest.verify(&body)?;
        Ok(body)
    }

    /// Returns the hosts that serve `purpose` in the configured order, except that those which have
    /// failed come last. A dead mirror then costs one wait, and not one for each blob.
    fn candidates(&self, purpose: Purpose) -> Vec<&Arc<Source>> {
        let mut candidates: Vec<_> = self
            .sources
            .iter()
            .filter(|source| source.serves(purpose))
            .collect();
        candidates.sort_by_key(|source| source.endpoint.demotions());
        candidates
    }

    /// Calls `ask` for each candidate until one succeeds. If none does, the error lists every host
    /// with its own error.
    async fn try_each_host<'a, T, F>(
        &'a self,
        purpose: Purpose,
        ask: impl Fn(&'a Arc<Source>, Fallback) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let candidates = self.candidates(purpose);
        if candidates.is_empty() {
            bail_with_code!(
                FailedPrecondition,
                "no host in the registry's hosts.toml has the capability for it"
            );
        }

        // The registry itself is the last resort, even when a dead mirror has been put behind it.
        let last_resort = self.sources.iter().rfind(|source| source.serves(purpose));
        let mut code = Code::Unavailable;
        let mut messages = Vec::new();
        for source in candidates {
            let fallback = match last_resort {
                Some(last) if Arc::ptr_eq(last, source) => Fallback::Exhausted,
                _ => Fallback::Available,
            };
            match ask(source, fallback).await {
                Ok(answer) => {
                    *self.current.lock() = source.endpoint.to_string();
                    return Ok(answer);
                }
                Err(error) => {
                    // A host that answered knows more about the image than one that could not be
                    // reached.
                    if code_of(&error) != Code::Unavailable {
                        code = code_of(&error);
                    }
                    messages.push(format!("{}: {error:#}", source.endpoint));
                }
            }
        }

        if let Some(error) = &self.config_error {
            // A search for signatures expects some tags to be missing, and goes on after that.
            if code != Code::NotFound {
                code = Code::FailedPrecondition;
            }
            messages.push(error.clone());
        }
        Err(Failure::new(code, messages.join("; ")).into())
    }
}
