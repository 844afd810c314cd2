//! Parses a `hosts.toml`, and turns its sections into hosts.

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
    /// The URL that replaces the registry's own. It counts only at the top of the file.
    pub server: String,
    /// The mirrors by address. They count only at the top of the file.
    pub host: Ordered<Section>,
    /// What the host may be asked for. An empty list allows everything.
    pub capabilities: Vec<String>,
    /// Whether any server certificate is accepted.
    pub skip_verify: Option<bool>,
    /// Whether the URL is the root of the API as it stands, so that `/v2` is not added.
    pub override_path: bool,
    ca: Option<OneOrMany<String>>,
    client: Option<OneOrMany<OneOrMany<String>>>,
    header: BTreeMap<String, OneOrMany<String>>,
    dial_timeout: String,
    // The remaining keys are nacelle's own. containerd ignores them, so one file serves both.
    forward_credentials: bool,
    allow_plain_token_server: bool,
    foreign_layers: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of them")]
enum OneOrMany<T> {
    Many(Vec<T>),
    One(T),
}

impl<T> OneOrMany<T> {
    fn into_vec(self) -> Vec<T> {
        match self {
            Self::Many(many) => many,
            Self::One(one) => vec![one],
        }
    }
}

/// Parses the content of the file at `path`. An unknown key is ignored with a warning.
pub fn parse(path: &Path, content: &[u8]) -> Result<Section> {
    go::Reader::new(path.display())
        .warn_of_unknown_keys()
        .toml(content)
}

impl Section {
    /// Returns the host at `server` with this section's settings. `server` is a URL, whose scheme
    /// may be left out. Relative paths start from `dir`.
    pub fn into_host(self, server: &str, dir: &Path) -> Result<Host> {
        let (scheme, rest) = server.split_once("://").unwrap_or(("https", server));
        let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
        let address = authority.rsplit('@').next().unwrap_or_default();

        let mut url = api_root(scheme, rest, self.override_path)?;
        let mut plain_url = None;
        // An `http` host with TLS settings is ambiguous, so TLS is tried first and then plain HTTP.
        let has_tls_settings =
            self.skip_verify.is_some() || self.ca.is_some() || self.client.is_some();
        if url.scheme() == "http" && has_tls_settings && !address.ends_with(":80") {
            plain_url = Some(url);
            url = api_root("https", rest, self.override_path)?;
        }

        let capabilities = parse_capabilities(&self.capabilities)?;
        let can = |wanted: &str| {
            capabilities.is_empty() || capabilities.iter().any(|name| name == wanted)
        };
        let client_entries = self.client.map(OneOrMany::into_vec).unwrap_or_default();
        Ok(Host {
            address: address.into(),
            url,
            plain_url,
            resolves: can("resolve"),
            pulls: can("pull"),
            authorities: self.ca.map(|files| paths(files, dir)).unwrap_or_default(),
            client_pairs: client_pairs(client_entries, dir)?,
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

/// Returns the names in lower case, and fails if one is unknown.
fn parse_capabilities(names: &[String]) -> Result<Vec<String>> {
    let mut capabilities = Vec::new();
    for name in names {
        let name = name.to_lowercase();
        if !["pull", "resolve", "push", "referrers"].contains(&name.as_str()) {
            bail!("the capability {name:?} is not one of pull, resolve, push and referrers");
        }
        capabilities.push(name);
    }
    Ok(capabilities)
}

/// Returns the root of a host's API. `rest` is the part of its URL after `://`.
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

fn paths(files: OneOrMany<String>, dir: &Path) -> Vec<PathBuf> {
    files
        .into_vec()
        .iter()
        .filter(|file| !file.is_empty())
        .map(|file| dir.join(file))
        .collect()
}

fn client_pairs(entries: Vec<OneOrMany<String>>, dir: &Path) -> Result<Vec<ClientPair>> {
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

fn headers(table: BTreeMap<String, OneOrMany<String>>) -> Result<HeaderMap> {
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

/// Parses `dial_timeout`. Returns `None` if it is not set, or is zero.
fn dial_timeout(text: &str) -> Result<Option<Duration>> {
    if text.is_empty() {
        return Ok(None);
    }
    let duration = go_duration(text)
        .with_context(|| format!("dial_timeout must be like 500ms, 3s or 1m30s, not {text:?}"))?;
    if duration.is_zero() {
        return Ok(None);
    }
    Ok(Some(duration))
}

/// Parses one or more numbers, each with a unit, as Go's `time.ParseDuration` does.
fn go_duration(text: &str) -> Option<Duration> {
    let mut rest = text.strip_prefix('+').unwrap_or(text);
    if rest == "0" {
        return Some(Duration::ZERO);
    }

    let is_numeric = |letter: char| letter.is_ascii_digit() || letter == '.';
    let mut seconds = 0.0;
    while !rest.is_empty() {
        let number_end = rest.find(|letter| !is_numeric(letter))?;
        let (number, after) = rest.split_at(number_end);
        let unit_end = after.find(is_numeric).unwrap_or(after.len());
        let (unit, after) = after.split_at(unit_end);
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
