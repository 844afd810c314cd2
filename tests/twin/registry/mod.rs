//! The requests that registries get. Each step pulls an image of its own, so that nothing of it is on the node yet.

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

/// Every request of a first pull, from a registry that wants no login.
const WHOLE_PULL: &str = "HEAD tag, GET manifest, GET config, GET layer";
/// `ada:secret`, as a header.
const ADAS_LOGIN: &str = "Basic YWRhOnNlY3JldA==";

/// An image of one layer, in the repository `team/app`.
#[derive(Clone)]
struct Sample {
    tag: String,
    image: Image,
    manifest: Value,
}

impl Sample {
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

    fn digest(&self) -> &str {
        self.manifest["digest"].as_str().unwrap()
    }

    /// Pulls it from the registry `host`, and says how that went.
    fn pull(&self, side: &Side, host: &str, auth: Option<AuthConfig>) -> &'static str {
        outcome(side.try_pull(&format!("{host}/team/app:{}", self.tag), auth))
    }

    /// What a request is for, in a word.
    fn subject(&self, request: &Request) -> String {
        let last = request
            .path
            .split('?')
            .next()
            .unwrap()
            .rsplit('/')
            .next()
            .unwrap();
        let known = [
            (self.tag.clone(), "tag"),
            (self.digest().into(), "manifest"),
            (self.image.id(), "config"),
            (digest(&self.image.layers[0].1), "layer"),
        ];
        known
            .iter()
            .find(|(name, _)| name == last)
            .map_or(last, |(_, word)| word)
            .into()
    }

    /// The requests since the last call, each with the `Authorization` that it had.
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

/// The methods that a token server was asked with. containerd asks twice in each pull, so repeats are left out.
fn token_methods(server: &Registry) -> String {
    let mut methods: Vec<_> = server
        .take_requests()
        .into_iter()
        .map(|request| request.method)
        .collect();
    methods.dedup();
    methods.join(", ")
}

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

fn ada() -> Option<AuthConfig> {
    Some(AuthConfig {
        username: "ada".into(),
        password: "secret".into(),
        ..AuthConfig::default()
    })
}

fn set_hosts(registry: &str, content: impl AsRef<[u8]>) {
    write(format!("{CERTS_DIR}/{registry}/hosts.toml"), content);
}

/// From now on a registry's name is its address.
fn remove_default_mirror() {
    std::fs::remove_dir_all(format!("{CERTS_DIR}/_default")).unwrap();
}

fn challenge(text: impl Into<String>) -> Response {
    Response::new(401, "").header("WWW-Authenticate", text)
}

fn has_login(request: &Request, login: &str) -> bool {
    request
        .headers
        .get("authorization")
        .is_some_and(|given| given == login)
}

/// Makes `registry` want the token `t`, which `realm` hands out.
fn demand_token(registry: &Registry, realm: &str) {
    let text = format!(r#"Bearer realm="{realm}",service="lab""#);
    registry.meddle(move |request, response| {
        if has_login(request, "Bearer t") {
            response
        } else {
            challenge(&text)
        }
    });
}

fn grant() -> Response {
    Response::new(200, r#"{"access_token": "t"}"#)
}
