//! Compares the requests that registries get. Each step pulls an image of its own, so that no part
//! of it is on the node yet.

mod hosts;
mod logins;
mod store;
mod tls;
mod transfers;

use lab::api::AuthConfig;
use lab::image::{Image, Layer, digest};
use lab::registry::{Registry, Request, Response};
use lab::runtime::CERTS_DIR;
use lab::shell::write;
use lab::twin::Side;
use lab::{Code, Status};
use serde_json::Value;

/// The requests of a first pull, from a registry that wants no login.
const WHOLE_PULL: &str = "HEAD tag, GET manifest, GET config, GET layer";
/// The `Authorization` header for the user `ada` with the password `secret`.
const ADAS_LOGIN: &str = "Basic YWRhOnNlY3JldA==";

/// An image of one layer, in the repository `team/app`.
#[derive(Clone)]
struct Sample {
    tag: String,
    image: Image,
    manifest: Value,
}

impl Sample {
    /// Pushes a new image to each of the registries, and clears their lists of requests.
    fn push(tag: &str, registries: &[&Registry]) -> Self {
        let image = Image::empty().layer(Layer::default().file("file", tag.repeat(1000)));
        let mut manifest = Value::Null;
        for registry in registries {
            manifest = registry.push(&format!("team/app:{tag}"), &image);
            registry.take_requests();
        }

        Self {
            tag: tag.into(),
            image,
            manifest,
        }
    }

    /// Returns the digest of the image's manifest.
    fn digest(&self) -> &str {
        self.manifest["digest"].as_str().unwrap()
    }

    /// Pulls the image from the registry `host`, and returns the [`outcome`].
    fn pull(&self, side: &Side, host: &str, auth: Option<AuthConfig>) -> &'static str {
        outcome(side.try_pull(&format!("{host}/team/app:{}", self.tag), auth))
    }

    /// Returns what a request asks for: `tag`, `manifest`, `config`, `layer`, or else the last
    /// component of its path.
    fn subject(&self, request: &Request) -> String {
        let path = request.path.split('?').next().unwrap();
        let last = path.rsplit('/').next().unwrap();
        let known = [
            (self.tag.clone(), "tag"),
            (self.digest().into(), "manifest"),
            (self.image.id(), "config"),
            (digest(&self.image.layers[0].1), "layer"),
        ];
        for (name, word) in known {
            if name == last {
                return word.into();
            }
        }
        last.into()
    }

    /// Describes the registry's requests since the last call, each with its `Authorization` header.
    fn requests(&self, registry: &Registry) -> String {
        let describe = |request: &Request| {
            let line = format!("{} {}", request.method, self.subject(request));
            match request.headers.get("authorization") {
                Some(login) if login == ADAS_LOGIN => format!("{line} as ada"),
                Some(other) => format!("{line} with {other}"),
                None => line,
            }
        };

        registry
            .take_requests()
            .iter()
            .map(describe)
            .collect::<Vec<_>>()
            .join(", ")
    }
}

/// Returns the methods of a token server's requests. containerd asks twice in each pull, so repeats
/// are left out.
fn token_methods(server: &Registry) -> String {
    let mut methods: Vec<_> = server
        .take_requests()
        .into_iter()
        .map(|request| request.method)
        .collect();
    methods.dedup();
    methods.join(", ")
}

/// Describes the result of a pull as `pulled`, `not found` or `failed`.
fn outcome(pulled: Result<String, Status>) -> &'static str {
    match pulled {
        Ok(_) => "pulled",
        Err(status) if status.code() == Code::NotFound => "not found",
        Err(status) => {
            eprintln!("{}", status.message());
            "failed"
        }
    }
}

/// Returns the login of the user `ada`.
fn ada() -> Option<AuthConfig> {
    Some(AuthConfig {
        username: "ada".into(),
        password: "secret".into(),
        ..AuthConfig::default()
    })
}

/// Writes the `hosts.toml` of a registry.
fn set_hosts(registry: &str, content: impl AsRef<[u8]>) {
    write(format!("{CERTS_DIR}/{registry}/hosts.toml"), content);
}

/// Removes the mirror that stands in for every registry, so that a pull goes to the host that it
/// names.
fn remove_default_mirror() {
    std::fs::remove_dir_all(format!("{CERTS_DIR}/_default")).unwrap();
}

/// Returns a 401 response with this challenge.
fn challenge(text: impl Into<String>) -> Response {
    Response::new(401, "").header("WWW-Authenticate", text)
}

/// Returns whether the request's `Authorization` header is `login`.
fn has_login(request: &Request, login: &str) -> bool {
    request
        .headers
        .get("authorization")
        .is_some_and(|given| given == login)
}

/// Makes `registry` want the token `t`, which `realm` hands out.
fn demand_token(registry: &Registry, realm: &str) {
    let text = format!(r#"Bearer realm="{realm}",service="lab""#);
    registry.filter_responses(move |request, response| {
        if has_login(request, "Bearer t") {
            response
        } else {
            challenge(&text)
        }
    });
}

/// Returns a token server's response that hands out the token `t`.
fn grant() -> Response {
    Response::new(200, r#"{"access_token": "t"}"#)
}
