//! Getting a token from the server that a bearer challenge names.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use protocol::bail_with_code;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Method, Request, Response, Url};
use serde::Deserialize;

use super::body::Body;
use super::challenge::BearerChallenge;
use super::credentials::basic_header;
use super::pace::Pace;
use super::retry::{Retries, Turn};
use super::transport::{self, MAX_REDIRECTS, Transport};
use crate::support::go;

const MAX_ANSWER_SIZE: u64 = 1 << 20;

pub struct Token {
    pub text: String,
    pub expires_at: Option<Instant>,
}

/// All that is needed to ask for a token.
pub struct TokenRequest<'a> {
    pub transport: &'a Transport,
    pub realm: &'a Url,
    pub challenge: &'a BearerChallenge,
    pub repository: &'a str,
    /// The operator's, from `hosts.toml`.
    pub headers: HeaderMap,
    /// With no user, the secret is a refresh token.
    pub user_and_secret: Option<(&'a str, &'a str)>,
    pub turn: Turn,
}

impl TokenRequest<'_> {
    /// A secret is offered by OAuth's POST first. Servers that know only the older GET refuse that in many ways.
    pub async fn send(&self) -> Result<Token> {
        let Some((user, secret)) = self.user_and_secret else {
            return self.ask(self.get(None), self.turn).await;
        };
        let get = self.get(Some(basic_header(&format!("{user}:{secret}"))?));
        let post = self.post(user, secret).await?;
        if user.is_empty() {
            // POST is the proper way for a refresh token, so its error is the one that helps.
            return match self.ask(post, self.turn).await {
                Ok(token) => Ok(token),
                Err(error) => self.ask(get, Turn::OthersFollow).await.or(Err(error)),
            };
        }
        match self.ask(post, Turn::OthersFollow).await {
            Ok(token) => Ok(token),
            Err(_) => self.ask(get, self.turn).await,
        }
    }

    /// The challenge's scopes and our own.
    fn scopes(&self) -> Vec<String> {
        let mut scopes = self.challenge.scopes.clone();
        scopes.push(format!("repository:{}:pull", self.repository));
        scopes.sort();
        scopes.dedup();
        scopes
    }

    fn get(&self, authorization: Option<HeaderValue>) -> Request {
        let mut url = self.realm.clone();
        for scope in self.scopes() {
            url.query_pairs_mut().append_pair("scope", &scope);
        }
        if !self.challenge.service.is_empty() {
            url.query_pairs_mut()
                .append_pair("service", &self.challenge.service);
        }
        let mut request = Request::new(Method::GET, url);
        *request.headers_mut() = self.headers.clone();
        if let Some(authorization) = authorization {
            request.headers_mut().insert(AUTHORIZATION, authorization);
        }
        request
    }

    async fn post(&self, user: &str, secret: &str) -> Result<Request> {
        let scope = self.scopes().join(" ");
        let mut form = vec![
            ("client_id", "nacelle"),
            ("scope", &scope),
            ("service", &self.challenge.service),
        ];
        if user.is_empty() {
            form.extend([("grant_type", "refresh_token"), ("refresh_token", secret)]);
        } else {
            form.extend([
                ("grant_type", "password"),
                ("username", user),
                ("password", secret),
            ]);
        }
        form.sort_unstable();
        let builder = self
            .transport
            .client_for(self.realm)
            .await?
            .post(self.realm.clone())
            .headers(self.headers.clone());
        let mut request = builder.form(&form).build()?;
        let content_type =
            HeaderValue::from_static("application/x-www-form-urlencoded; charset=utf-8");
        request.headers_mut().insert(CONTENT_TYPE, content_type);
        Ok(request)
    }

    async fn ask(&self, request: Request, turn: Turn) -> Result<Token> {
        let mut retries = Retries::new(turn);
        loop {
            match self.follow(copy(&request)?).await {
                Ok(response) if response.status().is_success() => {
                    return read_token(response).await;
                }
                Ok(response) if retries.after_answer(&response).await => {}
                Ok(response) => return Err(transport::refusal(response).await),
                Err(failure) if retries.after_failure(&failure).await => {}
                Err(failure) => return Err(transport::explain(failure)),
            }
        }
    }

    /// Secrets follow a redirect only within the token server.
    async fn follow(&self, mut request: Request) -> Result<Response> {
        for _ in 0..=MAX_REDIRECTS {
            let response = self.transport.send(copy(&request)?).await?;
            let Some(next) = transport::redirection(&response)? else {
                return Ok(response);
            };
            let is_trusted = transport::is_same_server(request.url(), &next)
                || self.transport.host.forwards_credentials
                    && transport::is_in_domain(request.url(), &next);
            if is_trusted {
                *request.url_mut() = next;
            } else if request.method() == Method::GET {
                request = Request::new(Method::GET, next);
            } else {
                return Ok(response);
            }
        }
        bail_with_code!(Unavailable, "more than {MAX_REDIRECTS} redirects")
    }
}

fn copy(request: &Request) -> Result<Request> {
    request.try_clone().context("repeat the request")
}

async fn read_token(response: Response) -> Result<Token> {
    #[derive(Deserialize)]
    struct Grant {
        token: String,
        access_token: String,
        /// Seconds. Some servers send a string, which is ignored.
        expires_in: Option<serde_json::Value>,
    }
    let answer = Pace::BRISK
        .read_at_most(Body::decoded(response)?, MAX_ANSWER_SIZE)
        .await?;
    let grant: Grant = go::Reader::new("the token server's answer").first_json(&answer)?;
    let text = if grant.access_token.is_empty() {
        grant.token
    } else {
        grant.access_token
    };
    anyhow::ensure!(!text.is_empty(), "its answer has no token");
    let lifetime = grant
        .expires_in
        .and_then(|seconds| seconds.as_u64())
        .filter(|seconds| *seconds > 0);
    let expires_at =
        lifetime.and_then(|seconds| Instant::now().checked_add(Duration::from_secs(seconds)));
    Ok(Token { text, expires_at })
}
