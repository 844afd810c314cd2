//! Answering a registry's `WWW-Authenticate` challenge.

use std::collections::HashMap;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::header::{AUTHORIZATION, HeaderValue, WWW_AUTHENTICATE};
use reqwest::{Client, Response, StatusCode, Url};
use serde::Deserialize;
use stage1::refuse;

use super::backoff::Backoff;
use super::endpoint::{MAX_REDIRECTS, redirection, refusal, unreachable};
use super::pace::Pace;
use crate::image::reference::DOCKER_HUB;

#[derive(Clone, Default)]
pub struct Credentials {
    /// The host that they are for. Empty means the registry in the image's name.
    pub server: String,
    /// `user:password`.
    pub login: Option<String>,
    /// An OAuth 2 refresh token.
    pub identity_token: Option<String>,
    /// A bearer token, to be sent as it is.
    pub registry_token: Option<String>,
}

impl Credentials {
    pub(super) fn for_host(&self, url: &Url, image_registry: &str) -> Self {
        let owner = if self.server.is_empty() { image_registry } else { &self.server };
        if is_same_registry(url, owner) { self.clone() } else { Self::default() }
    }

    fn basic(&self) -> Result<Option<HeaderValue>> {
        self.login.as_ref().map(|login| secret_header(&format!("Basic {}", BASE64_STANDARD.encode(login)))).transpose()
    }
}

/// `registry` is a host and port, or a URL as in Docker's `config.json`.
pub fn is_same_registry(url: &Url, registry: &str) -> bool {
    let authority = registry.split_once("://").map_or(registry, |(_, rest)| rest);
    let Ok(named) = Url::parse(&format!("{}://{authority}", url.scheme())) else { return false };
    let identity = |url: &Url| match url.host_str() {
        Some("registry-1.docker.io" | "index.docker.io") => (Some(DOCKER_HUB.to_owned()), url.port()),
        host => (host.map(String::from), url.port()),
    };
    identity(url) == identity(&named)
}

/// The `Authorization` to try next, if there is any that might do.
pub async fn answer(
    client: &Client,
    denial: &Response,
    credentials: &Credentials,
    repository: &str,
) -> Result<Option<HeaderValue>> {
    let challenges = denial.headers().get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
    let challenges: HashMap<_, _> = challenges.map(parse_challenge).collect();
    let token = match (&credentials.registry_token, challenges.get("bearer")) {
        (Some(token), _) => token.clone(),
        (None, Some(parameters)) => {
            let realm: Url =
                parameters.get("realm").context("its challenge has no realm")?.parse().context("read its realm")?;
            if denial.url().scheme() == "https" && realm.scheme() != "https" {
                refuse!(FailedPrecondition, "its token server {realm} does not use TLS");
            }
            let scope = format!("repository:{repository}:pull");
            let mut fields = vec![("scope", parameters.get("scope").unwrap_or(&scope).as_str())];
            fields.extend(parameters.get("service").map(|service| ("service", service.as_str())));
            let token = fetch_token(client, realm.clone(), fields, credentials).await;
            token.with_context(|| format!("get a token from {realm}"))?
        }
        (None, None) => return credentials.basic(),
    };
    secret_header(&format!("Bearer {token}")).map(Some)
}

async fn fetch_token<'a>(
    client: &Client,
    realm: Url,
    mut fields: Vec<(&str, &'a str)>,
    credentials: &'a Credentials,
) -> Result<String> {
    #[derive(Deserialize)]
    struct Grant {
        token: Option<String>,
        access_token: Option<String>,
    }
    let request = if let Some(refresh_token) = &credentials.identity_token {
        fields.extend([("grant_type", "refresh_token"), ("refresh_token", refresh_token), ("client_id", "nacelle")]);
        client.post(realm).form(&fields)
    } else {
        let headers = credentials.basic()?.map(|basic| (AUTHORIZATION, basic));
        client.get(realm).query(&fields).headers(headers.into_iter().collect())
    };
    let (mut request, mut backoff, mut redirects) = (request.build()?, Backoff::default(), 0..MAX_REDIRECTS);
    let response = loop {
        let response = client.execute(request.try_clone().context("repeat the request")?).await.map_err(unreachable)?;
        match redirection(&response)?.filter(|_| redirects.next().is_some()) {
            Some(url) if url.origin() == request.url().origin() => *request.url_mut() = url,
            // With none of the credentials.
            Some(url) => request = client.get(url).build()?,
            None if backoff.wait_after(&response).await => {}
            None => break response,
        }
    };
    if response.status() != StatusCode::OK {
        return Err(refusal(response).await);
    }
    let grant: Grant =
        serde_json::from_slice(&Pace::BRISK.read_at_most(response, 1 << 20).await?).context("read its answer")?;
    [grant.token, grant.access_token]
        .into_iter()
        .flatten()
        .find(|token| !token.is_empty())
        .context("its answer has no token")
}

fn secret_header(text: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::from_str(text).context("the credentials do not fit in an HTTP header")?;
    value.set_sensitive(true);
    Ok(value)
}

/// `Scheme key="value", key=value`, with the scheme and the keys in lower case.
fn parse_challenge(text: &str) -> (String, HashMap<String, String>) {
    let (scheme, mut rest) = text.trim().split_once(' ').unwrap_or((text.trim(), ""));
    let mut parameters = HashMap::new();
    while let Some((key, after)) = rest.split_once('=') {
        let after = after.trim_start();
        let (after, end) = after.strip_prefix('"').map_or((after, ','), |quoted| (quoted, '"'));
        let (value, remainder) = after.split_once(end).unwrap_or((after, ""));
        parameters.insert(key.trim_matches([' ', ',']).to_ascii_lowercase(), value.to_owned());
        rest = remainder;
    }
    (scheme.to_ascii_lowercase(), parameters)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quoted_value_may_hold_commas_and_equals_signs() {
        let (scheme, parameters) =
            parse_challenge(r#"Bearer Realm="https://a/t?x=1", service=reg,scope="repository:a:pull,push""#);
        let values = ["realm", "service", "scope"].map(|key| parameters[key].as_str());
        assert_eq!((scheme.as_str(), values), ("bearer", ["https://a/t?x=1", "reg", "repository:a:pull,push"]));
    }

    #[test]
    fn credentials_go_to_their_own_host_alone() {
        let sent = |server: &str, url: &str| {
            let credentials =
                Credentials { server: server.into(), login: Some("a:b".into()), ..Credentials::default() };
            credentials.for_host(&url.parse().unwrap(), DOCKER_HUB).login.is_some()
        };
        assert!(sent("", "https://registry-1.docker.io/v2"));
        assert!(sent("https://index.docker.io/v1/", "https://registry-1.docker.io/v2"));
        assert!(sent("mirror:5000", "http://mirror:5000/v2"));
        assert!(!sent("", "https://mirror/v2"));
        assert!(!sent("mirror:5000", "https://mirror:5001/v2"));
    }
}
