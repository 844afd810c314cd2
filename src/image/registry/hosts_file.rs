//! The keys of a `hosts.toml`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use reqwest::Url;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use serde::Deserialize;

use super::hosts::{ClientPair, Host};
use crate::support::go::{self, Ordered};

/// The top of a `hosts.toml`, and each of its `[host."…"]` tables.
#[derive(Default, Deserialize)]
pub struct Section {
    pub server: String,
    pub host: Ordered<Section>,
    pub capabilities: Vec<String>,
    pub skip_verify: Option<bool>,
    pub override_path: bool,
    ca: Option<Several<String>>,
    client: Option<Several<Several<String>>>,
    header: BTreeMap<String, Several<String>>,
    dial_timeout: String,
    // The rest are our own. containerd ignores them, so one file serves both.
    forward_credentials: bool,
    allow_plain_token_server: bool,
    foreign_layers: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of them")]
enum Several<T> {
    Many(Vec<T>),
    One(T),
}

impl<T> Several<T> {
    fn into_vec(self) -> Vec<T> {
        match self {
            Self::Many(many) => many,
            Self::One(one) => vec![one],
        }
    }
}

/// An unknown key is ignored with a warning.
pub fn parse(path: &Path, content: &[u8]) -> Result<Section> {
    go::Reader::new(path.display())
        .warn_of_unknown_keys()
        .toml(content)
}

impl Section {
    /// `server` is a URL, whose scheme may be left out. Relative paths start from `dir`.
    pub fn into_host(self, server: &str, dir: &Path) -> Result<Host> {
        let (scheme, rest) = server.split_once("://").unwrap_or(("https", server));
        let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
        let address = authority.rsplit('@').next().unwrap_or_default();
        let mut url = api_root(scheme, rest, self.override_path)?;
        let mut plain_url = None;
        // TLS settings on an `http` host leave it open which of the two the operator meant.
        let has_tls_settings =
            self.skip_verify.is_some() || self.ca.is_some() || self.client.is_some();
        if url.scheme() == "http" && has_tls_settings && !address.ends_with(":80") {
            plain_url = Some(url);
            url = api_root("https", rest, self.override_path)?;
        }

        let capabilities: Vec<_> = self
            .capabilities
            .iter()
            .map(|name| name.to_lowercase())
            .collect();
        let is_known = |name: &str| ["pull", "resolve", "push", "referrers"].contains(&name);
        if let Some(unknown) = capabilities.iter().find(|name| !is_known(name)) {
            bail!("the capability {unknown:?} is not one of pull, resolve, push and referrers");
        }
        let can = |wanted: &str| {
            capabilities.is_empty() || capabilities.iter().any(|name| name == wanted)
        };
        Ok(Host {
            address: address.into(),
            url,
            plain_url,
            resolves: can("resolve"),
            pulls: can("pull"),
            authorities: self.ca.map(|files| paths(files, dir)).unwrap_or_default(),
            client_pairs: client_pairs(
                self.client.map(Several::into_vec).unwrap_or_default(),
                dir,
            )?,
            skip_verify: self.skip_verify == Some(true),
            verifies_remote_hosts: false,
            headers: headers(self.header)?,
            dial_timeout: dial_timeout(&self.dial_timeout)?,
            forwards_credentials: self.forward_credentials,
            allows_plain_token_server: self.allow_plain_token_server,
            fetches_foreign_layers: self.foreign_layers,
        })
    }
}

fn api_root(scheme: &str, rest: &str, override_path: bool) -> Result<Url> {
    let mut url: Url = format!("{scheme}://{rest}")
        .parse()
        .context("read the address")?;
    let mut parts: Vec<_> = url
        .path()
        .split('/')
        .filter(|part| !part.is_empty())
        .collect();
    if !override_path && parts.last() != Some(&"v2") {
        parts.push("v2");
    }
    let path = parts.join("/");
    url.set_path(&path);
    url.set_query(None);
    url.set_fragment(None);
    Ok(url)
}

fn paths(files: Several<String>, dir: &Path) -> Vec<PathBuf> {
    files
        .into_vec()
        .iter()
        .filter(|file| !file.is_empty())
        .map(|file| dir.join(file))
        .collect()
}

fn client_pairs(entries: Vec<Several<String>>, dir: &Path) -> Result<Vec<ClientPair>> {
    let mut pairs = Vec::new();
    for entry in entries {
        match paths(entry, dir).as_slice() {
            [] => {}
            [both] => pairs.push(ClientPair {
                certificate: both.clone(),
                key: both.clone(),
            }),
            [certificate, key] => pairs.push(ClientPair {
                certificate: certificate.clone(),
                key: key.clone(),
            }),
            _ => bail!("an entry of client must be one file, or a certificate and its key"),
        }
    }
    Ok(pairs)
}

fn headers(table: BTreeMap<String, Several<String>>) -> Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    for (name, values) in table {
        let action = || format!("read the header {name}");
        for value in values.into_vec() {
            let value = HeaderValue::from_bytes(value.trim().as_bytes()).with_context(action)?;
            headers.append(name.parse::<HeaderName>().with_context(action)?, value);
        }
    }
    Ok(headers)
}

/// `None` if it is not set, or zero.
fn dial_timeout(text: &str) -> Result<Option<Duration>> {
    if text.is_empty() {
        return Ok(None);
    }
    let duration = go_duration(text)
        .with_context(|| format!("dial_timeout must be like 500ms, 3s or 1m30s, not {text:?}"))?;
    Ok(Some(duration).filter(|duration| !duration.is_zero()))
}

/// As Go's `time.ParseDuration`: one or more numbers, each with a unit.
fn go_duration(text: &str) -> Option<Duration> {
    let mut rest = text.strip_prefix('+').unwrap_or(text);
    if rest == "0" {
        return Some(Duration::ZERO);
    }
    let is_of_number = |letter: char| letter.is_ascii_digit() || letter == '.';
    let mut seconds = 0.0;
    while !rest.is_empty() {
        let (number, after) = rest.split_at(rest.find(|letter| !is_of_number(letter))?);
        let (unit, after) = after.split_at(after.find(is_of_number).unwrap_or(after.len()));
        let unit_seconds = match unit {
            "ns" => 1e-9,
            "us" | "\u{b5}s" | "\u{3bc}s" => 1e-6,
            "ms" => 1e-3,
            "s" => 1.0,
            "m" => 60.0,
            "h" => 3600.0,
            _ => return None,
        };
        seconds += number.parse::<f64>().ok()? * unit_seconds;
        rest = after;
    }
    Duration::try_from_secs_f64(seconds).ok()
}
