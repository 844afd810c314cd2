//! Single HTTP requests with one host's settings: TLS, the proxy, timeouts and the fallback to plain HTTP.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use protocol::error::{Code, Failure};
use protocol::error_with_code;
use reqwest::header::LOCATION;
use reqwest::{Client, Proxy, Request, Response, StatusCode, Url, redirect};
use tokio::sync::OnceCell;

use super::body::Body;
use super::hosts::{Host, is_loopback};
use super::pace::Pace;
use super::proxy::Proxies;
use super::{retry, tls};
use crate::support::{blocking, text};

pub const MAX_REDIRECTS: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// The connections to one host, and to its token server and the hosts that it redirects to.
pub struct Transport {
    pub host: Host,
    pub patience: Duration,
    client: OnceCell<Client>,
    /// For the hosts that a registry on loopback sends us to, if they are elsewhere.
    verifying_client: OnceCell<Client>,
    /// The host has turned out not to speak TLS.
    is_plain: AtomicBool,
}

impl Transport {
    pub fn new(host: Host, patience: Duration) -> Self {
        Self {
            host,
            patience,
            client: OnceCell::new(),
            verifying_client: OnceCell::new(),
            is_plain: false.into(),
        }
    }

    /// Built on first use, because that reads certificates from the disk.
    pub async fn client_for(&self, url: &Url) -> Result<&Client> {
        let must_verify = self.host.verifies_remote_hosts && !is_loopback(url);
        let build = || {
            let (mut host, patience) = (self.host.clone(), self.patience);
            if must_verify {
                host.skip_verify = false;
            }
            blocking(move || build_client(&host, patience))
        };
        let client = if must_verify {
            &self.verifying_client
        } else {
            &self.client
        };
        client.get_or_try_init(build).await
    }

    /// The root of the host's API, with the scheme that it speaks.
    pub fn root(&self) -> &Url {
        match &self.host.plain_url {
            Some(plain) if self.is_plain.load(Relaxed) => plain,
            _ => &self.host.url,
        }
    }

    /// Follows no redirect. Pass an error through [`explain`] before it is shown.
    pub async fn send(&self, mut request: Request) -> Result<Response> {
        let client = self.client_for(request.url()).await?;
        if let Some(plain_url) = self.plain_twin(request.url()) {
            if !self.is_plain.load(Relaxed) {
                match execute(client, request.try_clone().context("repeat the request")?).await {
                    Err(failure) if may_lack_tls(&failure) => {}
                    outcome => return Ok(outcome?),
                }
            }
            *request.url_mut() = plain_url;
            let response = execute(client, request).await?;
            self.is_plain.store(true, Relaxed);
            return Ok(response);
        }
        Ok(execute(client, request).await?)
    }

    /// `url` with plain HTTP, if it is on this host and the host may fall back to that.
    fn plain_twin(&self, url: &Url) -> Option<Url> {
        if url.origin() != self.host.url.origin() {
            return None;
        }
        let mut twin = self.host.plain_url.clone()?;
        twin.set_path(url.path());
        twin.set_query(url.query());
        Some(twin)
    }
}

/// A user and a password in the URL become a login, unless the request has one.
async fn execute(client: &Client, mut request: Request) -> reqwest::Result<Response> {
    let mut builder = client.request(request.method().clone(), request.url().clone());
    if let Some(body) = request.body_mut().take() {
        builder = builder.body(body);
    }
    builder
        .headers(std::mem::take(request.headers_mut()))
        .send()
        .await
}

fn build_client(host: &Host, patience: Duration) -> Result<Client> {
    let proxies = Proxies::from_environment();
    Client::builder()
        .user_agent(concat!("nacelle/", env!("CARGO_PKG_VERSION")))
        .redirect(redirect::Policy::none())
        .connect_timeout(connect_timeout(host))
        .read_timeout(patience)
        .proxy(Proxy::custom(move |url| proxies.for_url(url).cloned()))
        .tls_backend_preconfigured(tls::client_config(host)?)
        .build()
        .context("set up HTTP")
}

/// reqwest's timeout covers the TLS handshake too, and `dial_timeout` is only for TCP's one round trip.
fn connect_timeout(host: &Host) -> Duration {
    match host.dial_timeout {
        Some(dial) if host.url.scheme() == "http" => dial,
        Some(dial) => dial.saturating_add(dial.saturating_mul(2).min(HANDSHAKE_TIMEOUT)),
        // A plain server may wait for ever for the end of what it takes for a request.
        None if host.plain_url.is_some() => HANDSHAKE_TIMEOUT,
        None => CONNECT_TIMEOUT,
    }
}

/// A server that got far enough to show a certificate, or to refuse ours, does speak TLS.
fn may_lack_tls(failure: &reqwest::Error) -> bool {
    let tls_error = retry::causes(failure).find_map(|cause| cause.downcast_ref::<rustls::Error>());
    failure.is_connect() && matches!(tls_error, None | Some(rustls::Error::InvalidMessage(_)))
}

/// Where the response sends us, if anywhere.
pub fn redirection(response: &Response) -> Result<Option<Url>> {
    let is_redirect = matches!(response.status().as_u16(), 301..=303 | 307 | 308);
    let Some(location) = response.headers().get(LOCATION).filter(|_| is_redirect) else {
        return Ok(None);
    };
    let next = response
        .url()
        .join(&String::from_utf8_lossy(location.as_bytes()))
        .context("follow a redirect")?;
    Ok(Some(next))
}

/// Whether `next` has the origin of `first`, or is the same host's usual port with TLS.
pub fn is_same_server(first: &Url, next: &Url) -> bool {
    let is_upgrade = next.scheme() == "https" && first.host() == next.host();
    first.origin() == next.origin() || is_upgrade && first.port().is_none() && next.port().is_none()
}

/// Whether `next` is on the host of `first` or on a subdomain of it, at any port, and loses no TLS.
pub fn is_in_domain(first: &Url, next: &Url) -> bool {
    let is_subdomain = match (first.domain(), next.domain()) {
        (Some(parent), Some(child)) => child.ends_with(&format!(".{parent}")),
        _ => false,
    };
    (first.host() == next.host() || is_subdomain) && !loses_tls(first, next)
}

pub fn loses_tls(first: &Url, next: &Url) -> bool {
    first.scheme() == "https" && next.scheme() != "https"
}

/// Gives a network error its code. It leaves out the URL, which after a redirect may hold a signature.
pub fn explain(failure: anyhow::Error) -> anyhow::Error {
    match failure.downcast::<reqwest::Error>() {
        Ok(cause) => error_with_code!(
            Unavailable,
            "{}",
            anyhow::Error::new(cause.without_url()).root_cause()
        ),
        Err(other) => other,
    }
}

/// The status of a failed response, and what the server says about it.
pub async fn refusal(response: Response) -> anyhow::Error {
    let status = response.status();
    let code = match status {
        StatusCode::NOT_FOUND => Code::NotFound,
        StatusCode::UNAUTHORIZED => Code::Unauthenticated,
        StatusCode::FORBIDDEN => Code::PermissionDenied,
        StatusCode::TOO_MANY_REQUESTS => Code::ResourceExhausted,
        _ if status.is_server_error() || status == StatusCode::REQUEST_TIMEOUT => Code::Unavailable,
        _ => Code::Unknown,
    };
    let body = Pace::BRISK
        .read_at_most(Body::raw(response), 4 << 10)
        .await
        .unwrap_or_default();
    let body: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
    let message = match body["errors"][0]["message"].as_str() {
        Some(detail) => format!("{status} ({})", text::printable(detail)),
        None => status.to_string(),
    };
    Failure::new(code, message).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_is_judged_by_host_port_and_tls() {
        for (first, next, same_server, in_domain) in [
            ("https://a.io/v2", "https://a.io:443/x", true, true),
            ("http://a.io", "https://a.io", true, true),
            ("https://a.io", "http://a.io", false, false),
            ("https://a.io", "https://a.io:444", false, true),
            ("https://a.io", "https://b.a.io", false, true),
            ("https://a.io", "https://ba.io", false, false),
        ] {
            let (first, next) = (first.parse().unwrap(), next.parse().unwrap());
            assert_eq!(
                (is_same_server(&first, &next), is_in_domain(&first, &next)),
                (same_server, in_domain),
                "{next}"
            );
        }
    }
}
