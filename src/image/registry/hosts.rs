//! Finds the hosts that serve a registry's images, from containerd's `certs.d` layout. The files
//! are read again for each pull.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use protocol::error::{Code, ContextWithCode, OrAbsent};
use reqwest::Url;
use reqwest::header::HeaderMap;

use super::hosts_file::{self, Section};
use crate::image::reference::DOCKER_HUB;
use crate::support::{disk, go, text};

/// A registry or one of its mirrors.
#[derive(Clone, Debug)]
pub struct Host {
    /// The host's name and port, as they were written.
    pub address: String,
    /// The root of the API, which normally ends in `/v2`.
    pub url: Url,
    /// `url` without TLS, for a host that may turn out not to speak TLS.
    pub plain_url: Option<Url>,
    /// Whether the host is trusted to resolve tags.
    pub resolves: bool,
    /// Whether content may be fetched from the host.
    pub pulls: bool,
    /// The files of the certificate authorities that are trusted besides the system's.
    pub authorities: Vec<PathBuf>,
    /// The client certificates that may be shown to the host.
    pub client_pairs: Vec<ClientPair>,
    /// Whether any server certificate is accepted.
    pub skip_verify: bool,
    /// Whether `skip_verify` was only implied by a loopback address. It then does not apply to
    /// hosts elsewhere.
    pub verifies_remote_hosts: bool,
    /// The operator's extra headers for each request.
    pub headers: HeaderMap,
    /// The time limit for making a TCP connection.
    pub dial_timeout: Option<Duration>,
    /// Whether credentials that name no host are sent to this host and to those it redirects to.
    pub forwards_credentials: bool,
    /// Whether secrets may be sent to a token server without TLS, although the host uses TLS.
    pub allows_plain_token_server: bool,
    /// Whether a blob may be fetched from the `urls` in its descriptor.
    pub fetches_foreign_layers: bool,
}

/// The files of a client certificate and its key. Both may be the same file.
#[derive(Clone, Debug, PartialEq)]
pub struct ClientPair {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// The configuration of one registry.
pub struct Config {
    /// The hosts in the order in which they are tried: the mirrors, then the registry itself.
    pub hosts: Vec<Host>,
    /// Why `hosts.toml` was ignored, if it was.
    pub error: Option<String>,
}

/// Reads the configuration of `registry`. `config_dir` may be several directories, separated by
/// colons.
pub fn load(config_dir: &Path, registry: &str) -> Result<Config> {
    find_and_load(config_dir, registry).context_with_code(Code::FailedPrecondition, || {
        "read the registry configuration".into()
    })
}

/// Returns whether `registry` has a directory of its own, and not only `_default`.
pub fn has_own_directory(config_dir: &Path, registry: &str) -> Result<bool> {
    Ok(find_directory(config_dir, registry)?.is_some_and(|dir| !dir.ends_with("_default")))
}

fn find_and_load(config_dir: &Path, registry: &str) -> Result<Config> {
    match find_directory(config_dir, registry)? {
        Some(dir) => load_directory(&dir, registry),
        None => Ok(Config {
            hosts: vec![own_host(Section::default(), registry, Path::new(""))?],
            error: None,
        }),
    }
}

/// Returns the registry's directory, or else `_default`, from the first root that has either.
fn find_directory(config_dir: &Path, registry: &str) -> Result<Option<PathBuf>> {
    let roots = if config_dir.is_dir() {
        vec![config_dir.into()]
    } else {
        std::env::split_paths(config_dir).collect()
    };

    let mut names = Vec::new();
    if let Some((host, port)) = registry.rsplit_once(':') {
        names.push(format!("{host}_{port}_"));
    }
    names.push(registry.to_owned());
    names.push("_default".to_owned());

    for root in roots.iter().filter(|root: &&PathBuf| root.is_absolute()) {
        for name in &names {
            let dir = root.join(name);
            let found = std::fs::metadata(&dir)
                .or_absent()
                .with_context(|| format!("look for {}", dir.display()))?;
            if found.is_some_and(|metadata| metadata.is_dir()) {
                return Ok(Some(dir));
            }
        }
    }
    Ok(None)
}

/// Reads `hosts.toml`. If that is missing, empty or invalid, Docker's certificate files are used.
fn load_directory(dir: &Path, registry: &str) -> Result<Config> {
    let path = dir.join("hosts.toml");
    let content = std::fs::read(&path)
        .or_absent()
        .with_context(|| format!("read {}", path.display()))?;

    let mut error = None;
    if let Some(content) = content
        && !content.is_empty()
    {
        match hosts_of_file(&path, &content, dir, registry) {
            Ok(hosts) => return Ok(Config { hosts, error: None }),
            Err(cause) => {
                let message = text::printable(&format!("all of hosts.toml is ignored: {cause:#}"));
                tracing::error!("{message}");
                error = Some(message);
            }
        }
    }

    let mut host = own_host(Section::default(), registry, dir)?;
    add_certificate_files(&mut host, dir)?;
    warn_of_unused_authorities(&host, &dir.join("*.crt").display().to_string());
    Ok(Config {
        hosts: vec![host],
        error,
    })
}

/// Returns the mirrors in a `hosts.toml`, followed by its `server` or the registry itself.
fn hosts_of_file(path: &Path, content: &[u8], dir: &Path, registry: &str) -> Result<Vec<Host>> {
    let mut top = hosts_file::parse(path, content)?;

    let mut hosts = Vec::new();
    for (address, section) in std::mem::take(&mut top.host.0) {
        if !section.server.is_empty() || !section.host.0.is_empty() {
            go::warn_once(&format!(
                "{}: server and host are ignored below the top of the file",
                path.display()
            ));
        }
        let host = section
            .into_host(&address, dir)
            .with_context(|| format!("read {}: mirror {}", path.display(), hosts.len() + 1))?;
        hosts.push(host);
    }

    let server = std::mem::take(&mut top.server);
    if server.is_empty() && (!top.capabilities.is_empty() || top.override_path) {
        go::warn_once(&format!(
            "{}: capabilities and override_path are ignored without a server",
            path.display()
        ));
    }
    let last = if server.is_empty() {
        own_host(top, registry, dir)
    } else {
        top.into_host(&server, dir)
    };
    let last = last.with_context(|| format!("read {}", path.display()))?;
    warn_of_unused_authorities(&last, &format!("{}: ca", path.display()));
    hosts.push(last);
    Ok(hosts)
}

/// Returns the host for the registry in the image's name. A registry on this machine needs no valid
/// certificate, and need not use TLS at all.
fn own_host(mut section: Section, registry: &str, dir: &Path) -> Result<Host> {
    section.capabilities = Vec::new();
    section.override_path = false;
    if registry == DOCKER_HUB {
        return section.into_host("registry-1.docker.io", dir);
    }

    let plain = format!("http://{registry}");
    let is_local = plain.parse().is_ok_and(|url| is_loopback(&url));
    if !is_local || section.skip_verify == Some(false) {
        return section.into_host(registry, dir);
    }

    let verifies_remote_hosts = section.skip_verify.is_none();
    section.skip_verify = Some(true);
    let server = if registry.ends_with(":443") {
        registry
    } else {
        &plain
    };
    let host = section.into_host(server, dir)?;
    Ok(Host {
        verifies_remote_hosts,
        ..host
    })
}

/// Warns that a registry on loopback is not verified against its configured authorities. Using them
/// could reject a registry that containerd accepts. `setting` says where they were set.
fn warn_of_unused_authorities(host: &Host, setting: &str) {
    if host.verifies_remote_hosts && !host.authorities.is_empty() {
        go::warn_once(&format!(
            "{setting} is not used for {}, which is on loopback; \
             `skip_verify = false` in hosts.toml has it verified",
            host.address
        ));
    }
}

/// Returns whether the host of `url` is `localhost` or a loopback address.
pub fn is_loopback(url: &Url) -> bool {
    let name = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    name == "localhost"
        || name
            .parse::<IpAddr>()
            .is_ok_and(|address| address.to_canonical().is_loopback())
}

/// Adds the files of Docker's layout to `host`. `*.crt` are authorities, and `NAME.cert` is a
/// client certificate, whose key is in `NAME.key` or else in the same file.
fn add_certificate_files(host: &mut Host, dir: &Path) -> Result<()> {
    for file in disk::list(dir)?.into_iter().filter(|file| !file.is_dir()) {
        let name = disk::name(&file).to_owned();
        if name.ends_with(".crt") {
            host.authorities.push(file);
        } else if let Some(stem) = name.strip_suffix(".cert") {
            let key = dir.join(format!("{stem}.key"));
            let key = if key.exists() { key } else { file.clone() };
            host.client_pairs.push(ClientPair {
                certificate: file,
                key,
            });
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(files: &[(&str, &str)], registry: &str) -> Config {
        let top = tempfile::tempdir().unwrap();
        for (name, content) in files {
            let path = top.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, content).unwrap();
        }
        let roots = format!("{0}/first:{0}", top.path().display());
        load(Path::new(&roots), registry).unwrap()
    }

    fn hosts(file: &str, registry: &str) -> Vec<Host> {
        let config = config(&[("_default/hosts.toml", file)], registry);
        assert_eq!(config.error, None);
        config.hosts
    }

    fn urls(hosts: &[Host]) -> Vec<&str> {
        hosts
            .iter()
            .flat_map(|host| [Some(&host.url), host.plain_url.as_ref()])
            .flatten()
            .map(Url::as_str)
            .collect()
    }

    #[test]
    fn mirrors_keep_their_order_and_come_before_the_registry() {
        let file = "\u{feff}[host.'z.example']\r\ncapabilities = ['Pull']\r\n\
                    client = [['c.pem', 'k.pem'], 'b.pem']\r\n\
                    [host.\"http://a.example//v2/cache/\"]\r\n\
                    override_path = true\r\ndial_timeout = '1m30.5s'\r\n\
                    capabilities = []\r\nplain-http = true";
        let found = hosts(file, DOCKER_HUB);
        assert_eq!(
            urls(&found),
            [
                "https://z.example/v2",
                "http://a.example/v2/cache",
                "https://registry-1.docker.io/v2"
            ]
        );
        assert_eq!(
            (
                found[0].resolves,
                found[0].pulls,
                found[0].client_pairs.len()
            ),
            (false, true, 2)
        );
        assert_eq!(
            (found[1].resolves, found[1].dial_timeout),
            (true, Some(Duration::from_millis(90_500)))
        );
    }

    #[test]
    fn a_port_may_be_spelled_either_way() {
        for file in ["reg:5000/hosts.toml", "reg_5000_/hosts.toml"] {
            assert_eq!(
                urls(&config(&[(file, "server = 'http://b'")], "reg:5000").hosts),
                ["http://b/v2"]
            );
        }
    }

    #[test]
    fn the_first_root_with_a_match_decides() {
        let files = [
            ("first/_default/hosts.toml", "server = 'a'"),
            ("reg/hosts.toml", "server = 'b'"),
        ];
        assert_eq!(urls(&config(&files, "reg").hosts), ["https://a/v2"]);
        assert_eq!(urls(&config(&files[1..], "reg").hosts), ["https://b/v2"]);
    }

    #[test]
    fn only_loopback_goes_without_tls_unasked() {
        for (file, registry, expected, skip_verify) in [
            (
                "#",
                "127.0.0.1:5000",
                &["https://127.0.0.1:5000/v2", "http://127.0.0.1:5000/v2"][..],
                true,
            ),
            ("#", "localhost:80", &["http://localhost/v2"], true),
            ("#", "localhost:443", &["https://localhost/v2"], true),
            (
                "skip_verify = false",
                "localhost:5000",
                &["https://localhost:5000/v2"],
                false,
            ),
            ("#", "a.example", &["https://a.example/v2"], false),
        ] {
            let found = hosts(file, registry);
            assert_eq!(
                (urls(&found).as_slice(), found[0].skip_verify),
                (expected, skip_verify)
            );
        }
    }

    #[test]
    fn an_http_host_with_tls_settings_tries_tls_first() {
        for (server, expected) in [
            ("http://a:443", &["https://a/v2", "http://a:443/v2"][..]),
            ("http://a", &["https://a/v2", "http://a/v2"]),
            ("http://a:80", &["http://a/v2"]),
        ] {
            assert_eq!(
                urls(&hosts(
                    &format!("server = '{server}'\nskip_verify = false"),
                    "reg"
                )),
                expected
            );
        }
    }

    #[test]
    fn an_invalid_file_is_named_and_gives_way_to_certificate_files() {
        for (file, phrase) in [
            ("\nserver = http://b", "hosts.toml:2: server:"),
            (
                "skip_verify = 'true'",
                "hosts.toml: skip_verify: expected a boolean",
            ),
            (
                "[host.b]\ncapabilities = ['pul']",
                "hosts.toml: mirror 1: the capability \"pul\"",
            ),
            ("dial_timeout = '3'", "dial_timeout must be like"),
        ] {
            let Config { hosts, error } =
                config(&[("a.io/hosts.toml", file), ("a.io/ca.crt", "")], "a.io");
            assert!(error.as_ref().unwrap().contains(phrase), "{error:?}");
            assert_eq!(
                (urls(&hosts), hosts[0].authorities.len()),
                (vec!["https://a.io/v2"], 1)
            );
        }
    }
}
