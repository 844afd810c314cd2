//! Gets a token from the server that a bearer challenge names.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use protocol::bail_with_code;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Method, Request, Response, Url};
use serde::Deserialize;

use super::body::Body;
use super::challenge::BearerChallenge;
use super::credentials::basic_header;
use super::retry::{Fallback, Retries};
use super::stall::StallDetector;
use super::transport::{self, MAX_REDIRECTS, Transport};
use crate::support::go;

const MAX_ANSWER_SIZE: u64 = 1 << 20;

/// A bearer token, and when it expires if the server said so.
pub struct Token {
    pub text: String,
    pub expires_at: Option<Instant>,
}

/// All that is needed to ask for a token.
pub struct TokenRequest<'a> {
    pub transport: &'a Transport,
    /// The token server's URL.
    pub realm: &'a Url,
    pub challenge: &'a BearerChallenge,
    pub repository: &'a str,
    /// The operator's headers, from `hosts.toml`.
    pub headers: HeaderMap,
    /// If the user is empty, the secret is a refresh token.
    pub user_and_secret: Option<(&'a str, &'a str)>,
    pub fallback: Fallback,
}

impl TokenRequest<'_> {
    /// Gets a token. A secret is offered by OAuth's POST first. After any failure the older GET is
    /// tried, because servers that know only GET reject the POST in many different ways.
    pub async fn send(&self) -> Result<Token> {
        let Some((user, secret)) = self.user_and_secret else {
            return self.fetch(self.build_get(None), self.fallback).await;
        };
        let get = self.build_get(Some(basic_header(&format!("{user}:{secret}"))?));
        let post = self.build_post(user, secret).await?;

        if user.is_empty() {
            // POST is the proper way to use a refresh token, so its error is the one to report.
            return match self.fetch(post, self.fallback).await {
                Ok(token) => Ok(token),
                Err(post_error) => self
                    .fetch(get, Fallback::Available)
                    .await
                    .or(Err(post_error)),
            };
        }
        match self.fetch(post, Fallback::Available).await {
            Ok(token) => Ok(token),
            Err(_) => self.fetch(get, self.fallback).await,
        }
    }

    /// Returns the challenge's scopes, and the scope for pulling from the repository.
    fn scopes(&self) -> Vec<String> {
        let mut scopes = self.challenge.scopes.clone();
        scopes.push(format!("repository:{}:pull", self.repository));
        scopes.sort();
        scopes.dedup();
        scopes
    }

    fn build_get(&self, authorization: Option<HeaderValue>) -> Request {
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

    async fn build_post(&self, user: &str, secret: &str) -> Result<Request> {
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

        let client = self.transport.client_for(self.realm).await?;
        let mut request = client
            .post(self.realm.clone())
            .headers(self.headers.clone())
            .form(&form)
            .build()?;
        let content_type =
            HeaderValue::from_static("application/x-www-form-urlencoded; charset=utf-8");
        request.headers_mut().insert(CONTENT_TYPE, content_type);
        Ok(request)
    }

    /// Sends `request`, with retries, and reads the token from the response.
    async fn fetch(&self, request: Request, fallback: Fallback) -> Result<Token> {
        let mut retries = Retries::new(fallback);
        loop {
            match self.follow_redirects(copy(&request)?).await {
                Ok(response) => {
                    if response.status().is_success() {
                        return read_token(response).await;
                    }
                    if !retries.after_answer(&response).await {
                        return Err(transport::status_error(response).await);
                    }
                }
                Err(failure) => {
                    if !retries.after_failure(&failure).await {
                        return Err(transport::network_error(failure));
                    }
                }
            }
        }
    }

    /// Sends `request` and follows its redirects. Secrets are sent on only within the token server.
    async fn follow_redirects(&self, mut request: Request) -> Result<Response> {
        for _ in 0..=MAX_REDIRECTS {
            let response = self.transport.send(copy(&request)?).await?;
            let Some(next) = transport::redirect_target(&response)? else {
                return Ok(response);
            };

            let may_forward = self.transport.host.forwards_credentials;
            let is_trusted = transport::is_same_server(request.url(), &next)
                || (may_forward && transport::is_in_domain(request.url(), &next));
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

/// The body of a token server's response.
#[derive(Deserialize)]
struct Grant {
    token: String,
    access_token: String,
    /// The token's lifetime in seconds. Some servers send a string, which is ignored.
    expires_in: Option<serde_json::Value>,
}

async fn read_token(response: Response) -> Result<Token> {
    let answer = StallDetector::FOR_SMALL_BODY
        .read_at_most(Body::decoded(response)?, MAX_ANSWER_SIZE)
        .await?;
    let grant: Grant = go::Reader::new("the token server's answer").first_json(&answer)?;

    let text = if grant.access_token.is_empty() {
        grant.token
    } else {
        grant.access_token
    };
    anyhow::ensure!(!text.is_empty(), "its answer has no token");

    let expires_at = match grant.expires_in.and_then(|seconds| seconds.as_u64()) {
        None | Some(0) => None,
        Some(seconds) => Instant::now().checked_add(Duration::from_secs(seconds)),
    };
    Ok(Token { text, expires_at })
}
