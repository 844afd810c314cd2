//! Where a registry's images come from, by containerd's `certs.d` layout. It is read anew for each pull.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use reqwest::Url;
use reqwest::header::{HeaderMap, HeaderName};
use serde::Deserialize;
use stage1::error::{Blame, Code, OrAbsent};

use crate::image::reference::DOCKER_HUB;
use crate::support::{disk, text};

const DIAL_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub struct Host {
    /// The root of the API, which normally ends in `/v2`.
    pub url: Url,
    pub resolves: bool,
    pub pulls: bool,
    pub authorities: Vec<PathBuf>,
    /// The files that hold a client certificate and its key.
    pub identity: Vec<PathBuf>,
    pub skip_verify: bool,
    pub headers: HeaderMap,
    pub dial_timeout: Duration,
}

/// The top of a `hosts.toml`, and each of its `[host."…"]` tables.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Section {
    server: Option<String>,
    /// Kept as a table for its order.
    host: toml::Table,
    capabilities: Option<Vec<Capability>>,
    ca: Several<PathBuf>,
    client: Several<Several<PathBuf>>,
    skip_verify: bool,
    header: BTreeMap<String, Several<String>>,
    override_path: bool,
    dial_timeout: Option<String>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Capability {
    Pull,
    Resolve,
    Push,
    Referrers,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a string or a list of them")]
enum Several<T> {
    Many(Vec<T>),
    One(T),
}

impl<T> Default for Several<T> {
    fn default() -> Self {
        Self::Many(Vec::new())
    }
}

impl<T> Several<T> {
    fn into_vec(self) -> Vec<T> {
        match self {
            Self::Many(many) => many,
            Self::One(one) => vec![one],
        }
    }
}

/// In the order in which they are tried: the mirrors, then the registry itself.
pub fn load(config_dir: &Path, registry: &str) -> Result<Vec<Host>> {
    let without_colon = registry.rsplit_once(':').map(|(host, port)| format!("{host}_{port}_"));
    let names = without_colon.as_deref().into_iter().chain([registry, "_default"]);
    let Some(dir) = names.map(|name| config_dir.join(name)).find(|dir| dir.is_dir()) else {
        return unconfigured(registry);
    };
    let path = dir.join("hosts.toml");
    let hosts = || match text::read(&path).or_absent().with_context(|| format!("read {}", path.display()))? {
        Some(text) => {
            configured(text::parse_toml(&path, &text)?, &dir, registry).with_context(|| path.display().to_string())
        }
        None => configured(from_certificate_files(&dir)?, &dir, registry),
    };
    hosts().blame(Code::FailedPrecondition, || "read the registry configuration".into())
}

/// A registry on this machine needs no TLS.
fn unconfigured(registry: &str) -> Result<Vec<Host>> {
    let mut hosts = configured(Section::default(), Path::new(""), registry)?;
    if is_loopback(&hosts[0].url) {
        hosts.push(to_host(Section::default(), &format!("http://{registry}"), Path::new(""))?);
    }
    Ok(hosts)
}

pub fn is_loopback(url: &Url) -> bool {
    let name = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    name == "localhost" || name.parse::<std::net::IpAddr>().is_ok_and(|address| address.is_loopback())
}

fn configured(mut top: Section, dir: &Path, registry: &str) -> Result<Vec<Host>> {
    let mut hosts = Vec::new();
    for (address, table) in std::mem::take(&mut top.host) {
        let section = table.try_into().map_err(|error: toml::de::Error| anyhow::anyhow!("{}", error.message()));
        hosts.push(
            section.and_then(|section| to_host(section, &address, dir)).with_context(|| format!("host {address:?}"))?,
        );
    }
    let own_address = if registry == DOCKER_HUB { "registry-1.docker.io" } else { registry };
    let server = top.server.take().filter(|server| !server.is_empty()).unwrap_or_else(|| own_address.into());
    hosts.push(to_host(top, &server, dir)?);
    Ok(hosts)
}

fn to_host(section: Section, address: &str, dir: &Path) -> Result<Host> {
    let scheme = if address.contains("://") { "" } else { "https://" };
    let mut url: Url = format!("{scheme}{address}").parse().with_context(|| format!("read the address {address:?}"))?;
    let path = url.path().trim_end_matches('/').to_owned();
    if !section.override_path && !path.ends_with("/v2") {
        url.set_path(&format!("{path}/v2"));
    }
    let mut headers = HeaderMap::new();
    for (name, values) in section.header {
        for value in values.into_vec() {
            let header = || Ok::<_, anyhow::Error>((name.parse::<HeaderName>()?, value.parse()?));
            let (name, value) = header().with_context(|| format!("read the header {name}"))?;
            headers.append(name, value);
        }
    }
    let in_dir =
        |paths: Vec<PathBuf>| paths.iter().filter(|it| !it.as_os_str().is_empty()).map(|it| dir.join(it)).collect();
    let can = |capability| section.capabilities.as_ref().is_none_or(|listed| listed.contains(&capability));
    Ok(Host {
        url,
        resolves: can(Capability::Resolve),
        pulls: can(Capability::Pull),
        authorities: in_dir(section.ca.into_vec()),
        identity: in_dir(section.client.into_vec().into_iter().next().unwrap_or_default().into_vec()),
        skip_verify: section.skip_verify,
        headers,
        dial_timeout: section.dial_timeout.as_deref().map_or(Ok(DIAL_TIMEOUT), parse_duration)?,
    })
}

/// Docker's layout: `*.crt` are authorities, and `NAME.cert` with `NAME.key` is a client certificate.
fn from_certificate_files(dir: &Path) -> Result<Section> {
    let files = disk::list(dir)?;
    let with =
        |extension: &'static str| files.iter().filter(move |file| file.extension().is_some_and(|it| it == extension));
    let pair = |certificate: &PathBuf| Several::Many(vec![certificate.clone(), certificate.with_extension("key")]);
    let (ca, client) = (Several::Many(with("crt").cloned().collect()), Several::Many(with("cert").map(pair).collect()));
    Ok(Section { ca, client, ..Section::default() })
}

fn parse_duration(text: &str) -> Result<Duration> {
    for (unit, seconds) in [("ms", 0.001), ("s", 1.0), ("m", 60.0)] {
        if let Some(number) = text.strip_suffix(unit).and_then(|number| number.parse::<f64>().ok()) {
            return Duration::try_from_secs_f64(number * seconds).context("read dial_timeout");
        }
    }
    bail!("dial_timeout must be like 500ms, 3s or 1m, not {text:?}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts(dir_name: &str, file: &str, registry: &str) -> Result<Vec<Host>> {
        let top = tempfile::tempdir().unwrap();
        std::fs::create_dir(top.path().join(dir_name)).unwrap();
        std::fs::write(top.path().join(dir_name).join("hosts.toml"), file).unwrap();
        load(top.path(), registry)
    }

    fn urls(hosts: &[Host]) -> Vec<&str> {
        hosts.iter().map(|host| host.url.as_str()).collect()
    }

    #[test]
    fn mirrors_keep_their_order_and_come_before_the_registry() {
        let file = "\u{feff}[host.'z.example']\r\ncapabilities = ['pull']\r\nclient = [['c.pem', 'k.pem']]\r\n\
                    [host.\"http://a.example/v2/cache\"]\r\noverride_path = true\r\ndial_timeout = '1.5s'\r\n";
        let found = hosts("_default", file, DOCKER_HUB).unwrap();
        assert_eq!(
            urls(&found),
            ["https://z.example/v2", "http://a.example/v2/cache", "https://registry-1.docker.io/v2"]
        );
        assert_eq!((found[0].resolves, found[0].pulls, found[0].identity.len()), (false, true, 2));
        assert_eq!(found[1].dial_timeout, Duration::from_millis(1500));
    }

    #[test]
    fn a_port_may_be_spelled_either_way() {
        for dir in ["reg:5000", "reg_5000_"] {
            assert_eq!(urls(&hosts(dir, "server = 'http://b'", "reg:5000").unwrap()), ["http://b/v2"]);
        }
    }

    #[test]
    fn only_loopback_falls_back_to_plain_http() {
        assert_eq!(
            urls(&unconfigured("127.0.0.1:5000").unwrap()),
            ["https://127.0.0.1:5000/v2", "http://127.0.0.1:5000/v2"]
        );
        assert_eq!(urls(&unconfigured("a.example").unwrap()), ["https://a.example/v2"]);
    }

    #[test]
    fn a_mistake_is_named() {
        let error = format!("{:#}", hosts("_default", "\nskip_verfy = true", "a.io").unwrap_err());
        assert!(error.contains("hosts.toml:2: skip_verfy: unknown field"), "{error}");
    }
}
