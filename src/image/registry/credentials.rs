//! The caller's secrets, and the host that they belong to.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::Url;
use reqwest::header::HeaderValue;

use crate::image::reference::DOCKER_HUB;

/// What a caller gave to prove that it may pull an image.
#[derive(Clone, Default)]
pub struct Credentials {
    /// The host that the credentials are for. Empty means the registry in the image's name.
    pub server: String,
    /// A login in the form `user:password`.
    pub login: Option<String>,
    /// An OAuth 2 refresh token.
    pub identity_token: Option<String>,
    /// A bearer token, to be sent as it is.
    pub registry_token: Option<String>,
    /// Whether the caller's login could not be decoded. That is an error only if a registry asks
    /// for a login.
    pub is_unreadable: bool,
    /// Whether they are also for the `server` that `hosts.toml` puts in the registry's place. That
    /// holds for an admin's own login, but not for a pod's.
    pub follows_server: bool,
}

impl Credentials {
    /// Reads `user:password` in base64, as Docker's `config.json` and CRI carry it.
    pub fn decode_login(encoded: &str) -> Option<String> {
        let bytes = BASE64_STANDARD
            .decode(encoded.trim().replace(['\r', '\n'], ""))
            .ok()?;
        let text = String::from_utf8(bytes).ok()?;
        let (user, password) = text.split_once(':')?;
        Some(format!("{user}:{}", password.trim_matches('\0')))
    }

    /// Returns whether there is no secret to send.
    pub fn is_empty(&self) -> bool {
        self.login.is_none() && self.identity_token.is_none() && self.registry_token.is_none()
    }

    /// Returns whether `url` is on the host that the credentials are for.
    pub(super) fn belong_to(&self, url: &Url, image_registry: &str) -> bool {
        let registry = if self.server.is_empty() {
            image_registry
        } else {
            &self.server
        };
        is_same_registry(url, registry)
    }

    /// Returns the user and the secret for a token server. If the user is empty, the secret is a
    /// refresh token.
    pub(super) fn user_and_secret(&self) -> Option<(&str, &str)> {
        if let Some(token) = &self.identity_token {
            return Some(("", token));
        }
        let (user, password) = self.login.as_ref()?.split_once(':')?;
        if password.is_empty() {
            return None;
        }
        Some((user, password))
    }
}

/// Returns whether `url` is on `registry`, which is a host and port, or a URL as in Docker's
/// `config.json`.
fn is_same_registry(url: &Url, registry: &str) -> bool {
    let authority = match registry.split_once("://") {
        Some((_, rest)) => rest,
        None => registry,
    };
    let Ok(named) = Url::parse(&format!("{}://{authority}", url.scheme())) else {
        return false;
    };
    canonical_host(url) == canonical_host(&named) && url.port() == named.port()
}

/// Returns the host of `url`, with one name for all of Docker Hub's.
fn canonical_host(url: &Url) -> Option<&str> {
    match url.host_str() {
        Some("registry-1.docker.io" | "index.docker.io") => Some(DOCKER_HUB),
        host => host,
    }
}

/// Returns the `Authorization` header for `user:password`.
pub fn basic_header(login: &str) -> Result<HeaderValue> {
    secret_header(&format!("Basic {}", BASE64_STANDARD.encode(login)))
}

/// Returns the `Authorization` header for a token.
pub fn bearer_header(token: &str) -> Result<HeaderValue> {
    secret_header(&format!("Bearer {token}"))
}

fn secret_header(text: &str) -> Result<HeaderValue> {
    let mut value =
        HeaderValue::from_str(text).context("the credentials do not fit in an HTTP header")?;
    value.set_sensitive(true);
    Ok(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_belong_to_their_own_host_alone() {
        let belong = |server: &str, url: &str| {
            Credentials {
                server: server.into(),
                ..Credentials::default()
            }
            .belong_to(&url.parse().unwrap(), DOCKER_HUB)
        };
        assert!(belong("", "https://registry-1.docker.io/v2"));
        assert!(belong(
            "https://index.docker.io/v1/",
            "https://registry-1.docker.io/v2"
        ));
        assert!(belong("mirror:5000", "http://mirror:5000/v2"));
        assert!(!belong("", "https://mirror/v2"));
        assert!(!belong("mirror:5000", "https://mirror:5001/v2"));
    }

    #[test]
    fn an_encoded_login_may_be_wrapped_or_padded_with_nuls() {
        assert_eq!(
            Credentials::decode_login("YTpi\r\nOmMA\n").as_deref(),
            Some("a:b:c")
        );
        assert_eq!(["YQ==", "!"].map(Credentials::decode_login), [None, None]);
    }
}
