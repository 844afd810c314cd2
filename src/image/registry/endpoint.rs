//! HTTP to one registry or mirror: TLS, logging in, redirects and retries.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue, LOCATION};
use reqwest::{Certificate, Client, Identity, Response, StatusCode, Url, redirect};
use stage1::error::{Code, Failure};
use stage1::{failure, refuse};
use tokio::sync::OnceCell;

use super::auth::{self, Credentials};
use super::backoff::Backoff;
use super::hosts::{self, Host};
use super::pace::Pace;
use crate::image::reference::Reference;
use crate::support::blocking;

pub const MAX_REDIRECTS: usize = 10;

pub struct Endpoint {
    host: Host,
    reference: Reference,
    /// Empty, unless they were meant for this host.
    credentials: Credentials,
    patience: Duration,
    client: OnceCell<Client>,
    authorization: Mutex<Option<HeaderValue>>,
}

impl Endpoint {
    pub fn new(host: Host, reference: &Reference, credentials: &Credentials, patience: Duration) -> Self {
        let credentials = credentials.for_host(&host.url, &reference.registry);
        Self {
            host,
            reference: reference.clone(),
            credentials,
            patience,
            client: OnceCell::new(),
            authorization: Mutex::default(),
        }
    }

    pub fn can(&self, resolve_tag: bool) -> bool {
        if resolve_tag { self.host.resolves } else { self.host.pulls }
    }

    /// A successful response for `path`, below the repository.
    pub async fn get(&self, path: &str, headers: &HeaderMap) -> Result<Response> {
        let (host, patience) = (self.host.clone(), self.patience);
        let client = self.client.get_or_try_init(|| blocking(move || build_client(&host, patience))).await?;
        let base = self.host.url.as_str().trim_end_matches('/');
        let mut url: Url = format!("{base}/{}/{path}", self.reference.repository).parse()?;
        if !auth::is_same_registry(&self.host.url, &self.reference.registry) {
            // It tells a mirror whose repository this is.
            url.query_pairs_mut().append_pair("ns", &self.reference.registry);
        }

        let (mut logged_in, mut backoff) = (false, Backoff::default());
        loop {
            let response = self.follow(client, url.clone(), headers).await?;
            let status = response.status();
            if status.is_success() {
                return Ok(response);
            }
            // Also when a token has expired. A host that we were only redirected to gets no answer to its challenge.
            if status == StatusCode::UNAUTHORIZED && !logged_in && self.is_own(response.url()) {
                logged_in = true;
                let login = auth::answer(client, &response, &self.credentials, &self.reference.repository).await?;
                if let Some(authorization) = login {
                    *self.authorization.lock() = Some(authorization);
                    continue;
                }
            }
            if !backoff.wait_after(&response).await {
                return Err(refusal(response).await);
            }
        }
    }

    /// Redirects are followed here, so that our own headers go to our own origin and no other.
    async fn follow(&self, client: &Client, mut url: Url, headers: &HeaderMap) -> Result<Response> {
        for _ in 0..=MAX_REDIRECTS {
            let mut headers = headers.clone();
            if self.is_own(&url) {
                headers.extend(self.host.headers.clone());
                if let Some(authorization) = self.authorization.lock().clone() {
                    headers.insert(AUTHORIZATION, authorization);
                }
            }
            let response = client.get(url.clone()).headers(headers).send().await.map_err(unreachable)?;
            match redirection(&response)? {
                Some(next) => url = next,
                None => return Ok(response),
            }
        }
        refuse!(Unavailable, "more than {MAX_REDIRECTS} redirects")
    }

    fn is_own(&self, url: &Url) -> bool {
        url.origin() == self.host.url.origin()
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.host.url.origin().ascii_serialization())
    }
}

fn build_client(host: &Host, patience: Duration) -> Result<Client> {
    let read = |path: &std::path::PathBuf| std::fs::read(path).with_context(|| format!("read {}", path.display()));
    let mut builder = Client::builder()
        .user_agent(concat!("nacelle/", env!("CARGO_PKG_VERSION")))
        .redirect(redirect::Policy::none())
        .connect_timeout(host.dial_timeout)
        .read_timeout(patience)
        .tls_danger_accept_invalid_certs(host.skip_verify);
    // As for Go programs, whose settings these are.
    if hosts::is_loopback(&host.url) {
        builder = builder.no_proxy();
    }
    for path in &host.authorities {
        let bundle = Certificate::from_pem_bundle(&read(path)?).with_context(|| format!("read {}", path.display()))?;
        builder = builder.tls_certs_merge(bundle);
    }
    if let Some(first) = host.identity.first() {
        let pem = host.identity.iter().map(read).collect::<Result<Vec<_>>>()?.join(&b'\n');
        builder = builder.identity(Identity::from_pem(&pem).with_context(|| format!("read {}", first.display()))?);
    }
    builder.build().context("set up TLS")
}

pub fn redirection(response: &Response) -> Result<Option<Url>> {
    let location = response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
    location.map(|location| response.url().join(location.to_str()?).context("follow a redirect")).transpose()
}

/// Leaves out the URL, which after a redirect may hold a signature.
pub fn unreachable(cause: reqwest::Error) -> anyhow::Error {
    let cause = anyhow::Error::new(cause.without_url());
    failure!(Unavailable, "{}", cause.root_cause())
}

/// The status of a failed response, and what the registry says about it.
pub async fn refusal(response: Response) -> anyhow::Error {
    let status = response.status();
    let code = match status {
        StatusCode::NOT_FOUND => Code::NotFound,
        StatusCode::UNAUTHORIZED => Code::Unauthenticated,
        StatusCode::FORBIDDEN => Code::PermissionDenied,
        StatusCode::TOO_MANY_REQUESTS => Code::ResourceExhausted,
        _ if status.is_server_error() => Code::Unavailable,
        _ => Code::Unknown,
    };
    let body = Pace::BRISK.read_at_most(response, 4 << 10).await.unwrap_or_default();
    let body: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
    let detail = body["errors"][0]["message"].as_str().map(|message| format!(" ({message})")).unwrap_or_default();
    Failure::new(code, format!("{status}{detail}")).into()
}
