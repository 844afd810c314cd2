//! Sends requests to one registry or mirror, and handles logins, redirects and retries.

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use protocol::error::{Code, code_of};
use protocol::{bail_with_code, error_with_code};
use reqwest::header::{AUTHORIZATION, COOKIE, HeaderMap, HeaderValue, PROXY_AUTHORIZATION};
use reqwest::{Method, Request, Response, StatusCode, Url};
use tokio::sync::Mutex;

use super::challenge::{self, BearerChallenge};
use super::credentials::{Credentials, basic_header, bearer_header};
use super::hosts::Host;
use super::retry::{Fallback, Retries};
use super::token::TokenRequest;
use super::transport::{self, MAX_REDIRECTS, Transport};
use crate::image::reference::{DOCKER_HUB, Reference};

/// How many logins one request may take. A redirect may lead to a host that wants its own.
const MAX_LOGINS: usize = 4;
const WITHHELD_FROM_HOST: &str = "the credentials are for another host, and were not sent; \
    `forward_credentials = true` in hosts.toml sends them";
const WITHHELD_FROM_REALM: &str = "the token server does not use TLS, so it got no credentials; \
    `allow_plain_token_server = true` in hosts.toml sends them";

const WAS_SENT: &str = "a login was sent, and was not accepted for this image";
const NONE_FOUND: &str = "no login was sent, since the pull has none for this host";

/// One registry or mirror, with the logins that this pull has made there.
pub struct Endpoint {
    transport: Transport,
    reference: Reference,
    credentials: Credentials,
    /// The operator's logins, for the hosts that get none of the caller's.
    node_logins: Vec<Credentials>,
    /// The logins by origin, since each host that we are redirected to has its own. The lock is
    /// held while a token is fetched, so that the layers of a pull share one token.
    logins: Mutex<HashMap<String, Login>>,
    demotions: AtomicUsize,
    has_used_credentials: AtomicBool,
}

/// The answer to a server's challenge.
#[derive(Clone)]
struct Login {
    authorization: HeaderValue,
    /// When the token expires, and the challenge with which to get the next one.
    renewal: Option<(Instant, BearerChallenge)>,
    /// Says which secrets were kept from the token server.
    hint: Option<&'static str>,
}

impl Login {
    /// Returns a login that is never renewed.
    fn permanent(authorization: HeaderValue) -> Self {
        Self {
            authorization,
            renewal: None,
            hint: None,
        }
    }
}

impl Endpoint {
    /// Creates an endpoint that has not logged in yet.
    pub fn new(
        host: Host,
        reference: &Reference,
        credentials: &Credentials,
        stall_timeout: Duration,
    ) -> Self {
        Self {
            transport: Transport::new(host, stall_timeout),
            reference: reference.clone(),
            credentials: credentials.clone(),
            node_logins: Vec::new(),
            logins: Mutex::default(),
            demotions: 0.into(),
            has_used_credentials: false.into(),
        }
    }

    /// Gives the endpoint the operator's logins.
    pub fn with_node_logins(self, node_logins: Vec<Credentials>) -> Self {
        Self {
            node_logins,
            ..self
        }
    }

    /// Returns an endpoint for one of a descriptor's `urls`. The image chose that host, so no
    /// credentials are forwarded to it.
    pub fn for_foreign_url(&self, url: &Url) -> Self {
        let host = Host {
            forwards_credentials: false,
            ..self.host().clone()
        };
        let credentials = if self.credentials.belong_to(url, &self.reference.registry) {
            self.has_used_credentials
                .fetch_or(!self.credentials.is_empty(), Relaxed);
            &self.credentials
        } else {
            &Credentials::default()
        };
        Self::new(
            host,
            &self.reference,
            credentials,
            self.transport.stall_timeout,
        )
    }

    /// Returns the host's configuration.
    pub fn host(&self) -> &Host {
        &self.transport.host
    }

    /// Makes the rest of this pull try other hosts before this one.
    pub fn demote(&self) {
        self.demotions.fetch_add(1, Relaxed);
    }

    /// Returns how often [`Self::demote`] has been called.
    pub fn demotions(&self) -> usize {
        self.demotions.load(Relaxed)
    }

    /// Returns whether the host's answers may depend on a login, a header or a client certificate.
    pub fn has_shown_secrets(&self) -> bool {
        let host = self.host();
        let has_login = !host.url.username().is_empty() || host.url.password().is_some();
        let is_configured = has_login || !host.headers.is_empty() || !host.client_pairs.is_empty();
        is_configured || self.has_used_credentials.load(Relaxed)
    }

    /// Returns the URL of `path`, which is relative to the repository.
    pub fn url_of(&self, path: &str) -> Result<Url> {
        let root = self.transport.root().as_str().trim_end_matches('/');
        let mut url: Url = format!("{root}/{}/{path}", self.reference.repository).parse()?;

        let registry = self.reference.registry.as_str();
        let address = self.host().address.as_str();
        if registry != address && (registry, address) != (DOCKER_HUB, "registry-1.docker.io") {
            // `ns` tells a mirror which registry the repository belongs to.
            url.query_pairs_mut().append_pair("ns", registry);
        }
        Ok(url)
    }

    /// Sends a GET, and turns any status other than success into an error.
    pub async fn get(
        &self,
        url: &Url,
        headers: &HeaderMap,
        fallback: Fallback,
    ) -> Result<Response> {
        let response = self.send(Method::GET, url, headers, fallback).await?;
        if response.status().is_success() {
            Ok(response)
        } else {
            Err(self.status_error(response).await)
        }
    }

    /// Sends a GET with the logins that this pull has, and returns the response, whatever its status.
    pub async fn get_once(&self, url: &Url, headers: &HeaderMap) -> Result<Response> {
        let sent = self.follow_redirects(&Method::GET, url.clone(), headers, Fallback::Available);
        let (response, _) = sent.await.map_err(transport::network_error)?;
        Ok(response)
    }

    /// Sends a request, logging in and retrying as needed. Returns the last response, whatever its
    /// status.
    pub async fn send(
        &self,
        method: Method,
        url: &Url,
        headers: &HeaderMap,
        fallback: Fallback,
    ) -> Result<Response> {
        let mut retries = Retries::new(fallback);
        let mut answered = Vec::new();
        loop {
            let outcome = self
                .follow_redirects(&method, url.clone(), headers, fallback)
                .await;
            let (response, sent_login) = match outcome {
                Ok(outcome) => outcome,
                Err(failure) if retries.after_failure(&failure).await => continue,
                Err(failure) => {
                    self.demote();
                    return Err(transport::network_error(failure));
                }
            };

            let should_retry = if response.status() == StatusCode::UNAUTHORIZED {
                let login = self
                    .log_in(&response, sent_login, &mut answered, fallback)
                    .await;
                // A token server that has failed once is likely to fail for each blob.
                login.inspect_err(|_| self.demote())?
            } else {
                retries.after_answer(&response).await
            };
            if !should_retry {
                return Ok(response);
            }
        }
    }

    /// Returns the error for a failed response, with a hint at the setting that might fix it.
    pub async fn status_error(&self, response: Response) -> anyhow::Error {
        let hint = self.hint_for(response.url()).await;
        self.with_hint(transport::status_error(response).await, hint)
    }

    /// Adds to an error that a login can explain whether one was withheld, sent or lacking.
    fn with_hint(&self, error: anyhow::Error, withheld: Option<&str>) -> anyhow::Error {
        let hint = match withheld {
            Some(withheld) => withheld,
            None if self.has_used_credentials.load(Relaxed) => WAS_SENT,
            None => NONE_FOUND,
        };
        match code_of(&error) {
            Code::Unauthenticated => error_with_code!(Unauthenticated, "{error:#} ({hint})"),
            Code::PermissionDenied => error_with_code!(PermissionDenied, "{error:#} ({hint})"),
            _ => error,
        }
    }

    /// Returns a hint that says which secrets were withheld when logging in to the host of `url`.
    async fn hint_for(&self, url: &Url) -> Option<&'static str> {
        let logins = self.logins.lock().await;
        match logins.get(&self.login_key(url)) {
            Some(login) => login.hint,
            None => self.hint_about_host(url),
        }
    }

    /// Sends a request and follows its redirects, giving each host only the secrets that are meant
    /// for it. Returns the last response, and the login that was sent to the last host.
    async fn follow_redirects(
        &self,
        method: &Method,
        mut url: Url,
        headers: &HeaderMap,
        fallback: Fallback,
    ) -> Result<(Response, Option<HeaderValue>)> {
        for _ in 0..=MAX_REDIRECTS {
            let authorization = self.authorization_for(&url, fallback).await?;
            let mut request = Request::new(method.clone(), url.clone());
            *request.headers_mut() = headers.clone();
            request
                .headers_mut()
                .extend(self.configured_headers_for(&url));
            if let Some(authorization) = &authorization {
                request
                    .headers_mut()
                    .insert(AUTHORIZATION, authorization.clone());
            }

            let response = self.transport.send(request).await?;
            match transport::redirect_target(&response)? {
                Some(next) => url = next,
                None => return Ok((response, authorization)),
            }
        }
        bail_with_code!(Unavailable, "more than {MAX_REDIRECTS} redirects")
    }

    /// Returns whether `url` is on this endpoint's own host.
    fn is_own(&self, url: &Url) -> bool {
        transport::is_same_server(self.transport.root(), url)
            || url.origin() == self.host().url.origin()
    }

    /// Returns the key in `logins` for the host of `url`. Our own host has a single key, whichever
    /// scheme it is reached by.
    fn login_key(&self, url: &Url) -> String {
        if self.is_own(url) {
            String::new()
        } else {
            origin(url)
        }
    }

    /// Returns the operator's headers that may be sent to `url`. Any of them may be a secret, so by
    /// default they go only to the host that they were set for.
    fn configured_headers_for(&self, url: &Url) -> HeaderMap {
        let mut headers = self.host().headers.clone();
        if self.is_own(url) {
            return headers;
        }
        if !self.host().forwards_credentials || transport::loses_tls(self.transport.root(), url) {
            return HeaderMap::new();
        }
        if !transport::is_in_domain(self.transport.root(), url) {
            // A storage service refuses a signed URL that comes with a login.
            for name in [AUTHORIZATION, PROXY_AUTHORIZATION, COOKIE] {
                headers.remove(name);
            }
        }
        headers
    }

    /// Returns the caller's credentials if the host of `url` may have them, or else the operator's
    /// for that host.
    fn credentials_for(&self, url: &Url) -> Option<&Credentials> {
        if transport::loses_tls(self.transport.root(), url) {
            return None;
        }
        let is_forwarded = self.host().forwards_credentials && self.credentials.server.is_empty();
        let is_allowed = is_forwarded || self.credentials.belong_to(url, &self.reference.registry);
        if is_allowed && (!self.credentials.is_empty() || self.credentials.is_unreadable) {
            return Some(&self.credentials);
        }
        // The target of a redirect gets none, since it is not reached with its own TLS settings.
        let is_its_login = |login: &&Credentials| login.belong_to(url, &self.reference.registry);
        let login = self.node_logins.iter().find(is_its_login);
        login.filter(|_| self.is_own(url))
    }

    /// Returns a hint if the host of `url` gets no credentials because forwarding is off.
    fn hint_about_host(&self, url: &Url) -> Option<&'static str> {
        let could_be_forwarded = !self.credentials.is_empty() && self.credentials.server.is_empty();
        let is_withheld = !self.host().forwards_credentials && self.credentials_for(url).is_none();
        if could_be_forwarded && is_withheld {
            Some(WITHHELD_FROM_HOST)
        } else {
            None
        }
    }

    /// Returns the `Authorization` header for the host of `url`. An expired token is renewed first.
    async fn authorization_for(
        &self,
        url: &Url,
        fallback: Fallback,
    ) -> Result<Option<HeaderValue>> {
        let mut logins = self.logins.lock().await;
        let Some(login) = logins.get_mut(&self.login_key(url)) else {
            return Ok(None);
        };
        if let Some((expires_at, challenge)) = &login.renewal
            && *expires_at <= Instant::now()
        {
            *login = self.fetch_token(url, challenge, fallback).await?;
        }
        Ok(Some(login.authorization.clone()))
    }

    /// Answers the challenge in `denial`, and returns whether repeating the request may help.
    ///
    /// `sent_login` is the login that was denied. `answered` holds the keys of the hosts whose
    /// challenges have been answered for this request.
    async fn log_in(
        &self,
        denial: &Response,
        sent_login: Option<HeaderValue>,
        answered: &mut Vec<String>,
        fallback: Fallback,
    ) -> Result<bool> {
        let url = denial.url();
        let challenge = challenge::bearer(denial.headers());
        let key = self.login_key(url);

        let is_token_rejected = challenge
            .as_ref()
            .is_some_and(|challenge| !challenge.error.is_empty());
        let is_final = answered.contains(&key) && is_token_rejected;
        if is_final || answered.len() == MAX_LOGINS {
            return Ok(false);
        }
        answered.push(key.clone());

        let mut logins = self.logins.lock().await;
        if let Some(login) = logins.get(&key)
            && Some(&login.authorization) != sent_login.as_ref()
        {
            // Another layer's request has logged in meanwhile.
            return Ok(true);
        }

        let credentials = self.credentials_for(url).cloned().unwrap_or_default();
        if credentials.is_unreadable {
            bail_with_code!(
                InvalidArgument,
                "it wants a login, and auth is not user:password in base64"
            );
        }
        if !credentials.is_empty() {
            self.has_used_credentials.store(true, Relaxed);
        }
        let login = if let Some(token) = &credentials.registry_token {
            Login::permanent(bearer_header(token)?)
        } else if let Some(challenge) = &challenge {
            self.fetch_token(url, challenge, fallback).await?
        } else if let Some(login) = &credentials.login {
            Login::permanent(basic_header(login)?)
        } else {
            return Ok(false);
        };

        // A wrong password is not sent again, because that could lock the account. A new token is,
        // because it may just not be valid yet.
        let is_new_token = challenge.is_some() && credentials.registry_token.is_none();
        let may_help = is_new_token || Some(&login.authorization) != sent_login.as_ref();
        logins.insert(key, login);
        Ok(may_help)
    }

    /// Gets a token from the server that `challenge` names. `url` is on the host that made the
    /// challenge.
    async fn fetch_token(
        &self,
        url: &Url,
        challenge: &BearerChallenge,
        fallback: Fallback,
    ) -> Result<Login> {
        let realm: Url = challenge
            .realm
            .parse()
            .with_context(|| format!("read the realm {:?}", challenge.realm))?;
        let mut request = TokenRequest {
            transport: &self.transport,
            realm: &realm,
            challenge,
            repository: &self.reference.repository,
            headers: self.configured_headers_for(url),
            user_and_secret: self
                .credentials_for(url)
                .and_then(Credentials::user_and_secret),
            fallback,
        };

        let mut hint = self.hint_about_host(url);
        let is_exposed = transport::loses_tls(url, &realm)
            || transport::loses_tls(self.transport.root(), &realm);
        let has_secrets = request.user_and_secret.is_some() || !request.headers.is_empty();
        if is_exposed && has_secrets && !self.host().allows_plain_token_server {
            request.user_and_secret = None;
            request.headers = HeaderMap::new();
            hint = Some(WITHHELD_FROM_REALM);
        }

        let token = request
            .send()
            .await
            .map_err(|error| self.with_hint(error, hint))
            .with_context(|| format!("get a token from {realm}"))?;
        let renewal = token
            .expires_at
            .map(|expires_at| (expires_at, challenge.clone()));
        Ok(Login {
            authorization: bearer_header(&token.text)?,
            renewal,
            hint,
        })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&origin(self.transport.root()))
    }
}

fn origin(url: &Url) -> String {
    url.origin().ascii_serialization()
}
