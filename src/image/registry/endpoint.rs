//! Requests to one registry or mirror: logging in, redirects and retries.

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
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
use super::retry::{Retries, Turn};
use super::token::TokenRequest;
use super::transport::{self, MAX_REDIRECTS, Transport};
use crate::image::reference::{DOCKER_HUB, Reference};

/// For one request. More than one, since a redirect may lead to a host that wants another.
const MAX_LOGINS: usize = 4;
const WITHHELD_FROM_HOST: &str = "the credentials are for another host, and were not sent; `forward_credentials = true` in hosts.toml sends them";
const WITHHELD_FROM_REALM: &str = "the token server does not use TLS, so it got no credentials; \
                                   `allow_plain_token_server = true` in hosts.toml sends them";

pub struct Endpoint {
    transport: Transport,
    reference: Reference,
    credentials: Credentials,
    /// By origin, since each host that we are redirected to has its own. The lock is held while a token is fetched, so
    /// that the layers of a pull share one.
    logins: Mutex<HashMap<String, Login>>,
    times_put_last: AtomicUsize,
}

/// The answer to a server's challenge.
#[derive(Clone)]
struct Login {
    authorization: HeaderValue,
    /// When a token runs out, and how to get the next.
    renewal: Option<(Instant, BearerChallenge)>,
    /// Says which secrets were kept from the token server.
    hint: Option<&'static str>,
}

impl Endpoint {
    pub fn new(
        host: Host,
        reference: &Reference,
        credentials: &Credentials,
        patience: Duration,
    ) -> Self {
        Self {
            transport: Transport::new(host, patience),
            reference: reference.clone(),
            credentials: credentials.clone(),
            logins: Mutex::default(),
            times_put_last: 0.into(),
        }
    }

    /// For one of a descriptor's `urls`. The image chose that host, so nothing is forwarded to it.
    pub fn for_foreign_url(&self, url: &Url) -> Self {
        let host = Host {
            forwards_credentials: false,
            ..self.host().clone()
        };
        let is_theirs = self.credentials.belong_to(url, &self.reference.registry);
        let credentials = if is_theirs {
            &self.credentials
        } else {
            &Credentials::default()
        };
        Self::new(host, &self.reference, credentials, self.transport.patience)
    }

    pub fn host(&self) -> &Host {
        &self.transport.host
    }

    /// For the rest of this pull, other hosts are asked before this one.
    pub fn put_last(&self) {
        self.times_put_last.fetch_add(1, Relaxed);
    }

    pub fn times_put_last(&self) -> usize {
        self.times_put_last.load(Relaxed)
    }

    /// `path` is below the repository.
    pub fn url_of(&self, path: &str) -> Result<Url> {
        let root = self.transport.root().as_str().trim_end_matches('/');
        let mut url: Url = format!("{root}/{}/{path}", self.reference.repository).parse()?;
        let (registry, address) = (
            self.reference.registry.as_str(),
            self.host().address.as_str(),
        );
        if registry != address && (registry, address) != (DOCKER_HUB, "registry-1.docker.io") {
            // It tells a mirror whose repository this is.
            url.query_pairs_mut().append_pair("ns", registry);
        }
        Ok(url)
    }

    /// A successful response.
    pub async fn get(&self, url: &Url, headers: &HeaderMap, turn: Turn) -> Result<Response> {
        let response = self.ask(Method::GET, url, headers, turn).await?;
        if response.status().is_success() {
            Ok(response)
        } else {
            Err(self.refusal(response).await)
        }
    }

    /// The last response, whatever its status.
    pub async fn ask(
        &self,
        method: Method,
        url: &Url,
        headers: &HeaderMap,
        turn: Turn,
    ) -> Result<Response> {
        let (mut retries, mut answered) = (Retries::new(turn), Vec::new());
        loop {
            let (response, shown) = match self.follow(&method, url.clone(), headers, turn).await {
                Ok(outcome) => outcome,
                Err(failure) if retries.after_failure(&failure).await => continue,
                Err(failure) => {
                    self.put_last();
                    return Err(transport::explain(failure));
                }
            };
            let is_worth_repeating = if response.status() == StatusCode::UNAUTHORIZED {
                let login = self.log_in(&response, shown, &mut answered, turn).await;
                // A token server that has failed once is likely to fail for each blob.
                login.inspect_err(|_| self.put_last())?
            } else {
                retries.after_answer(&response).await
            };
            if !is_worth_repeating {
                return Ok(response);
            }
        }
    }

    /// The error for a failed response, with the setting that might cure it.
    pub async fn refusal(&self, response: Response) -> anyhow::Error {
        let hint = match self
            .logins
            .lock()
            .await
            .get(&self.login_key(response.url()))
        {
            Some(login) => login.hint,
            None => self.hint_about_host(response.url()),
        };
        with_hint(transport::refusal(response).await, hint)
    }

    /// Redirects are followed here, so that each host gets only the secrets that are meant for it. Also returns the
    /// login that the last host was shown.
    async fn follow(
        &self,
        method: &Method,
        mut url: Url,
        headers: &HeaderMap,
        turn: Turn,
    ) -> Result<(Response, Option<HeaderValue>)> {
        for _ in 0..=MAX_REDIRECTS {
            let authorization = self.authorization_for(&url, turn).await?;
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
            match transport::redirection(&response)? {
                Some(next) => url = next,
                None => return Ok((response, authorization)),
            }
        }
        bail_with_code!(Unavailable, "more than {MAX_REDIRECTS} redirects")
    }

    fn is_own(&self, url: &Url) -> bool {
        transport::is_same_server(self.transport.root(), url)
            || url.origin() == self.host().url.origin()
    }

    /// The key of a host's login. Our own host has one, whichever scheme it is reached by.
    fn login_key(&self, url: &Url) -> String {
        if self.is_own(url) {
            String::new()
        } else {
            origin(url)
        }
    }

    /// Any of the operator's headers may be a secret, so by default they stay with the host that they were set for.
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

    /// The caller's credentials, if the host of `url` may have them.
    fn credentials_for(&self, url: &Url) -> Option<&Credentials> {
        let is_forwarded = self.host().forwards_credentials && self.credentials.server.is_empty();
        let is_allowed = is_forwarded || self.credentials.belong_to(url, &self.reference.registry);
        (is_allowed && !transport::loses_tls(self.transport.root(), url))
            .then_some(&self.credentials)
    }

    fn hint_about_host(&self, url: &Url) -> Option<&'static str> {
        let could_be_forwarded = !self.credentials.is_empty() && self.credentials.server.is_empty();
        let is_withheld = !self.host().forwards_credentials && self.credentials_for(url).is_none();
        (could_be_forwarded && is_withheld).then_some(WITHHELD_FROM_HOST)
    }

    /// What to show the host of `url`. A token that has run out is replaced first.
    async fn authorization_for(&self, url: &Url, turn: Turn) -> Result<Option<HeaderValue>> {
        let mut logins = self.logins.lock().await;
        let Some(login) = logins.get_mut(&self.login_key(url)) else {
            return Ok(None);
        };
        if let Some((expires_at, challenge)) = &login.renewal
            && *expires_at <= Instant::now()
        {
            *login = self.fetch_token(url, challenge, turn).await?;
        }
        Ok(Some(login.authorization.clone()))
    }

    /// Answers the challenge in `denial`. False if asking again would not help. `answered` has the hosts whose
    /// challenges were answered for this request.
    async fn log_in(
        &self,
        denial: &Response,
        shown: Option<HeaderValue>,
        answered: &mut Vec<String>,
        turn: Turn,
    ) -> Result<bool> {
        let (url, challenge) = (denial.url(), challenge::bearer(denial.headers()));
        let key = self.login_key(url);
        let is_final =
            answered.contains(&key) && challenge.as_ref().is_some_and(|it| !it.error.is_empty());
        if is_final || answered.len() == MAX_LOGINS {
            return Ok(false);
        }
        answered.push(key.clone());

        let mut logins = self.logins.lock().await;
        if logins
            .get(&key)
            .is_some_and(|login| Some(&login.authorization) != shown.as_ref())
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
        let lasting = |authorization| Login {
            authorization,
            renewal: None,
            hint: None,
        };
        let login = match (&credentials.registry_token, &challenge, &credentials.login) {
            (Some(token), _, _) => lasting(bearer_header(token)?),
            (None, Some(challenge), _) => self.fetch_token(url, challenge, turn).await?,
            (None, None, Some(login)) => lasting(basic_header(login)?),
            (None, None, None) => return Ok(false),
        };
        // A wrong password is not tried again, which could lock the account. A new token may just not be valid yet.
        let is_new_token = challenge.is_some() && credentials.registry_token.is_none();
        let may_help = is_new_token || Some(&login.authorization) != shown.as_ref();
        logins.insert(key, login);
        Ok(may_help)
    }

    /// `url` is on the host that made the challenge.
    async fn fetch_token(
        &self,
        url: &Url,
        challenge: &BearerChallenge,
        turn: Turn,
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
            turn,
        };
        let mut hint = self.hint_about_host(url);
        let is_exposed = transport::loses_tls(url, &realm)
            || transport::loses_tls(self.transport.root(), &realm);
        let has_secrets = request.user_and_secret.is_some() || !request.headers.is_empty();
        if is_exposed && has_secrets && !self.host().allows_plain_token_server {
            (request.user_and_secret, request.headers, hint) =
                (None, HeaderMap::new(), Some(WITHHELD_FROM_REALM));
        }

        let token = request.send().await.map_err(|error| with_hint(error, hint));
        let token = token.with_context(|| format!("get a token from {realm}"))?;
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

/// Adds the hint to an error that the lack of a login can explain.
fn with_hint(error: anyhow::Error, hint: Option<&str>) -> anyhow::Error {
    match (code_of(&error), hint) {
        (Code::Unauthenticated, Some(hint)) => {
            error_with_code!(Unauthenticated, "{error:#} ({hint})")
        }
        (Code::PermissionDenied, Some(hint)) => {
            error_with_code!(PermissionDenied, "{error:#} ({hint})")
        }
        _ => error,
    }
}
