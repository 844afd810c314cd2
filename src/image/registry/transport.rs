//! Sends single HTTP requests with one host's settings: TLS, the proxy, timeouts and the fallback
//! to plain HTTP.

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
use super::proxy::Proxies;
use super::stall::StallDetector;
use super::{retry, tls};
use crate::support::{blocking, text};

/// How many redirects one request may follow.
pub const MAX_REDIRECTS: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ERROR_BODY_SIZE: u64 = 4 << 10;

/// The connections to one host, and to its token server and the hosts that it redirects to.
pub struct Transport {
    pub host: Host,
    /// How long one read may wait.
    pub stall_timeout: Duration,
    client: OnceCell<Client>,
    /// The client for the remote hosts that a registry on loopback sends us to.
    verifying_client: OnceCell<Client>,
    /// Whether the host has turned out not to speak TLS.
    is_plain: AtomicBool,
}

impl Transport {
    /// Creates a transport without reading the disk or connecting.
    pub fn new(host: Host, stall_timeout: Duration) -> Self {
        Self {
            host,
            stall_timeout,
            client: OnceCell::new(),
            verifying_client: OnceCell::new(),
            is_plain: false.into(),
        }
    }

    /// Returns the client for `url`. It is built on first use, because that reads certificates from
    /// the disk.
    pub async fn client_for(&self, url: &Url) -> Result<&Client> {
        let must_verify = self.host.verifies_remote_hosts && !is_loopback(url);
        let client = if must_verify {
            &self.verifying_client
        } else {
            &self.client
        };
        client
            .get_or_try_init(|| self.new_client(must_verify))
            .await
    }

    async fn new_client(&self, must_verify: bool) -> Result<Client> {
        let mut host = self.host.clone();
        if must_verify {
            host.skip_verify = false;
        }
        let stall_timeout = self.stall_timeout;
        blocking(move || build_client(&host, stall_timeout)).await
    }

    /// Returns the root of the host's API, with the scheme that the host speaks.
    pub fn root(&self) -> &Url {
        match &self.host.plain_url {
            Some(plain) if self.is_plain.load(Relaxed) => plain,
            _ => &self.host.url,
        }
    }

    /// Sends one request, and follows no redirect. Pass an error through [`network_error`] before
    /// it is shown.
    pub async fn send(&self, mut request: Request) -> Result<Response> {
        let client = self.client_for(request.url()).await?;
        let Some(plain_url) = self.without_tls(request.url()) else {
            return Ok(execute(client, request).await?);
        };

        if !self.is_plain.load(Relaxed) {
            let tls_request = request.try_clone().context("repeat the request")?;
            match execute(client, tls_request).await {
                Ok(response) => return Ok(response),
                Err(failure) if may_lack_tls(&failure) => {}
                Err(failure) => return Err(failure.into()),
            }
        }

        *request.url_mut() = plain_url;
        let response = execute(client, request).await?;
        self.is_plain.store(true, Relaxed);
        Ok(response)
    }

    /// Returns `url` with plain HTTP, if it is on this host and the host may fall back to that.
    fn without_tls(&self, url: &Url) -> Option<Url> {
        if url.origin() != self.host.url.origin() {
            return None;
        }
        let mut plain = self.host.plain_url.clone()?;
        plain.set_path(url.path());
        plain.set_query(url.query());
        Some(plain)
    }
}

/// Sends `request`. A user and a password in its URL become a login, unless it already has one.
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

fn build_client(host: &Host, stall_timeout: Duration) -> Result<Client> {
    let proxies = Proxies::from_environment();
    Client::builder()
        .user_agent(concat!("nacelle/", env!("CARGO_PKG_VERSION")))
        .redirect(redirect::Policy::none())
        .dns_resolver(super::dns::Resolver)
        .connect_timeout(connect_timeout(host))
        .read_timeout(stall_timeout)
        .proxy(Proxy::custom(move |url| proxies.for_url(url).cloned()))
        .tls_backend_preconfigured(tls::client_config(host)?)
        .build()
        .context("set up HTTP")
}

/// Returns the time limit for connecting. reqwest's timeout covers the TLS handshake too, while
/// `dial_timeout` is only for TCP's one round trip.
fn connect_timeout(host: &Host) -> Duration {
    match host.dial_timeout {
        Some(dial) if host.url.scheme() == "http" => dial,
        Some(dial) => dial.saturating_add(dial.saturating_mul(2).min(HANDSHAKE_TIMEOUT)),
        // A server without TLS may take the handshake for a request, and wait for ever for its end.
        None if host.plain_url.is_some() => HANDSHAKE_TIMEOUT,
        None => CONNECT_TIMEOUT,
    }
}

/// Returns whether the failure could mean that the server does not speak TLS. A server that got far
/// enough to show a certificate, or to reject ours, does speak it.
fn may_lack_tls(failure: &reqwest::Error) -> bool {
    let tls_error = retry::causes(failure).find_map(|cause| cause.downcast_ref::<rustls::Error>());
    failure.is_connect() && matches!(tls_error, None | Some(rustls::Error::InvalidMessage(_)))
}

/// Returns the URL that the response redirects to, if any.
pub fn redirect_target(response: &Response) -> Result<Option<Url>> {
    if !matches!(response.status().as_u16(), 301..=303 | 307 | 308) {
        return Ok(None);
    }
    let Some(location) = response.headers().get(LOCATION) else {
        return Ok(None);
    };
    let next = response
        .url()
        .join(&String::from_utf8_lossy(location.as_bytes()))
        .context("follow a redirect")?;
    Ok(Some(next))
}

/// Returns whether `next` has the origin of `first`, or only upgrades it to TLS on the usual port.
pub fn is_same_server(first: &Url, next: &Url) -> bool {
    let is_upgrade = next.scheme() == "https" && first.host() == next.host();
    let has_usual_ports = first.port().is_none() && next.port().is_none();
    first.origin() == next.origin() || (is_upgrade && has_usual_ports)
}

/// Returns whether `next` is on the host of `first` or on a subdomain of it, at any port, and does
/// not lose TLS.
pub fn is_in_domain(first: &Url, next: &Url) -> bool {
    let is_subdomain = match (first.domain(), next.domain()) {
        (Some(parent), Some(child)) => child.ends_with(&format!(".{parent}")),
        _ => false,
    };
    (first.host() == next.host() || is_subdomain) && !loses_tls(first, next)
}

/// Returns whether `first` uses TLS and `next` does not.
pub fn loses_tls(first: &Url, next: &Url) -> bool {
    first.scheme() == "https" && next.scheme() != "https"
}

/// Gives a network error its code and removes its URL, which after a redirect may hold a signature.
/// Other errors are returned as they are.
pub fn network_error(failure: anyhow::Error) -> anyhow::Error {
    match failure.downcast::<reqwest::Error>() {
        Ok(cause) => error_with_code!(
            Unavailable,
            "{}",
            anyhow::Error::new(cause.without_url()).root_cause()
        ),
        Err(other) => other,
    }
}

/// Returns an error with the status of a failed response, and the server's message if it sent one.
pub async fn status_error(response: Response) -> anyhow::Error {
    let status = response.status();
    let code = match status {
        StatusCode::NOT_FOUND => Code::NotFound,
        StatusCode::UNAUTHORIZED => Code::Unauthenticated,
        StatusCode::FORBIDDEN => Code::PermissionDenied,
        StatusCode::TOO_MANY_REQUESTS => Code::ResourceExhausted,
        _ if status.is_server_error() || status == StatusCode::REQUEST_TIMEOUT => Code::Unavailable,
        _ => Code::Unknown,
    };

    let body = StallDetector::FOR_SMALL_BODY
        .read_at_most(Body::raw(response), MAX_ERROR_BODY_SIZE)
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
            let first = first.parse().unwrap();
            let next = next.parse().unwrap();
            assert_eq!(
                (is_same_server(&first, &next), is_in_domain(&first, &next)),
                (same_server, in_domain),
                "{next}"
            );
        }
    }
}
