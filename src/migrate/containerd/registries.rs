//! Translates containerd's registry settings. Its older keys for mirrors and TLS become
//! `hosts.toml` files.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use toml::{Table, Value};

use crate::migrate::plan::{Effect, Plan};
use crate::migrate::source::{Setting, Source, read_table};
use crate::support::disk;

/// Where containerd looks if it has neither `config_path` nor mirrors.
const DEFAULT_DIRS: [&str; 2] = ["/etc/containerd/certs.d", "/etc/docker/certs.d"];
/// The name under `mirrors` that stands for every other registry.
const ANY_REGISTRY: &str = "*";

const DOCKER_HUB: &str = "docker.io";
const DOCKER_HUB_HOST: &str = "registry-1.docker.io";

const NO_PULL_SECRETS: &str =
    "A mirror gets a pod's pull secret only if you add forward_credentials = true for it.";

/// The keys of `hosts.toml` for each host's TLS.
type TlsByHost = BTreeMap<String, Table>;

/// Takes `config_path`, or else the mirrors and their TLS settings.
pub fn translate(source: &mut Source, plan: &mut Plan) -> Result<()> {
    if let Some(dirs) = source.take_value::<String>("cri.registry.config_path")? {
        remark_on_hosts_files(dirs.split(':'), plan);
        plan.set("registry-config-dir", dirs);
        if let Some(mirror) = source.take_under(&["cri", "registry", "mirrors"]).first() {
            let explanation = "config_path is used in its place.";
            plan.remark(mirror.name_at_depth(3), Effect::Unneeded, explanation);
        }
        return Ok(());
    }

    let mut mirrors = take_mirrors(source, plan)?;
    let mut tls = TlsByHost::new();
    if super::may_be_containerd_1(source) {
        tls = take_tls(source)?;
    }
    // A registry's own directory hides `_default`, so it must repeat the mirrors there.
    let for_any = mirrors.get(ANY_REGISTRY).cloned().unwrap_or_default();
    for host in tls.keys() {
        let registry = if host == DOCKER_HUB_HOST {
            DOCKER_HUB
        } else {
            host
        };
        mirrors.entry(registry.into()).or_insert(for_any.clone());
    }
    if mirrors.is_empty() {
        if DEFAULT_DIRS.iter().any(|dir| Path::new(dir).is_dir()) {
            remark_on_hosts_files(DEFAULT_DIRS.into_iter(), plan);
            plan.set("registry-config-dir", DEFAULT_DIRS.join(":"));
        }
        return Ok(());
    }

    let dir = plan.config_file.with_file_name("certs.d");
    for (registry, endpoints) in &mirrors {
        let name = match registry.as_str() {
            ANY_REGISTRY => "_default",
            other => other,
        };
        let content = toml::to_string(&hosts_file(registry, endpoints, &tls))?;
        let file = dir.join(name).join("hosts.toml");
        plan.registry_files.insert(file, content);
    }
    plan.set("registry-config-dir", dir.to_string_lossy().as_ref());
    Ok(())
}

/// Remarks on the mirrors in the `hosts.toml` files that both runtimes will read. A file that cannot
/// be read is ignored by both.
fn remark_on_hosts_files<'a>(dirs: impl Iterator<Item = &'a str>, plan: &mut Plan) {
    for dir in dirs.flat_map(|dir| disk::list(Path::new(dir)).unwrap_or_default()) {
        let file = dir.join("hosts.toml");
        let table = read_table(&file).unwrap_or_default();
        let Some(Value::Table(mirrors)) = table.get("host") else {
            continue;
        };
        for mirror in mirrors.values() {
            if mirror.get("forward_credentials").is_none() {
                plan.remark(disk::to_text(&file), Effect::Lost, NO_PULL_SECRETS);
            }
            // Only the containerd of k3s and RKE2 has this key.
            if mirror.get("rewrite").is_some() {
                let explanation =
                    "A mirror's rewrite is ignored, so it is asked for the original name.";
                plan.remark(disk::to_text(&file), Effect::Lost, explanation);
            }
        }
    }
}

/// Returns the URLs of each registry's mirrors.
fn take_mirrors(source: &mut Source, plan: &mut Plan) -> Result<BTreeMap<String, Vec<String>>> {
    let mut mirrors = BTreeMap::new();
    for setting in source.take_under(&["cri", "registry", "mirrors", "*", "endpoint"]) {
        let endpoints: Vec<String> = setting.parse()?;
        if endpoints.iter().any(|endpoint| endpoint.contains('@')) {
            return Err(setting.error("an endpoint has a login in it"));
        }
        let registry = host_in_key(&setting)?;
        let urls: Vec<_> = endpoints.into_iter().map(with_scheme).collect();
        if !urls.iter().all(|url| is_web_address(url)) {
            return Err(setting.error("an endpoint is no http:// or https:// address"));
        }
        if !urls.iter().all(|url| is_own_url(&registry, url)) {
            plan.remark(setting.name_at_depth(3), Effect::Lost, NO_PULL_SECRETS);
        }
        mirrors.insert(registry, urls);
    }
    Ok(mirrors)
}

fn take_tls(source: &mut Source) -> Result<TlsByHost> {
    let mut by_host = TlsByHost::new();
    let mut take = |name| {
        let mut settings = source.take_under(&["cri", "registry", "configs", "*", "tls", name]);
        settings.retain(|setting| !setting.is_empty());
        settings
    };
    let mut keys = take("key_file");
    for certificate in take("cert_file") {
        let host = host_in_key(&certificate)?;
        let Some(key) = keys.extract_if(.., |key| key.key[3] == host).next() else {
            return Err(certificate.error("it has no key_file"));
        };
        let pair: Vec<String> = vec![certificate.parse()?, key.parse()?];
        let table = by_host.entry(host).or_default();
        table.insert("client".into(), vec![pair].into());
    }
    if let Some(key) = keys.first() {
        return Err(key.error("it has no cert_file"));
    }
    for authority in take("ca_file") {
        let table = by_host.entry(host_in_key(&authority)?).or_default();
        table.insert("ca".into(), authority.parse::<String>()?.into());
    }
    for skip in take("insecure_skip_verify") {
        let table = by_host.entry(host_in_key(&skip)?).or_default();
        table.insert("skip_verify".into(), skip.parse::<bool>()?.into());
    }
    Ok(by_host)
}

/// Returns the host that a key under `mirrors` or `configs` is for. It becomes a directory's name.
fn host_in_key(setting: &Setting) -> Result<String> {
    let host = &setting.key[3];
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.:[]".contains(letter);
    let is_host = host.chars().all(is_allowed) && !host.is_empty() && !host.starts_with('.');
    if !is_host && host != ANY_REGISTRY {
        return Err(setting.error("its table is not named after a registry's host"));
    }
    Ok(host.clone())
}

fn with_scheme(endpoint: String) -> String {
    if endpoint.contains("://") {
        return endpoint;
    }
    let (host, _) = host_and_path(&endpoint);
    let is_local = host.split(':').next() == Some("localhost")
        || host.starts_with("127.")
        || host.starts_with("[::1]");
    let scheme = if is_local { "http" } else { "https" };
    format!("{scheme}://{endpoint}")
}

fn is_web_address(url: &str) -> bool {
    reqwest::Url::parse(url).is_ok_and(|url| ["http", "https"].contains(&url.scheme()))
}

fn host_and_path(url: &str) -> (&str, &str) {
    let rest = url.split_once("://").map_or(url, |(_, rest)| rest);
    rest.split_once('/').unwrap_or((rest, ""))
}

fn is_own_url(registry: &str, url: &str) -> bool {
    let (host, _) = host_and_path(url);
    host == registry || (registry, host) == (DOCKER_HUB, DOCKER_HUB_HOST)
}

fn hosts_file(registry: &str, endpoints: &[String], tls: &TlsByHost) -> Table {
    let keys_for = |url: &str| {
        let (host, path) = host_and_path(url);
        let mut keys = tls.get(host).cloned().unwrap_or_default();
        // Under `mirrors`, a path takes the place of /v2.
        if !path.is_empty() {
            keys.insert("override_path".into(), true.into());
        }
        keys
    };

    let mut mirrors = endpoints;
    let mut file = keys_for(if registry == DOCKER_HUB {
        DOCKER_HUB_HOST
    } else {
        registry
    });
    // The list may have the registry itself, often to reach it without TLS.
    if let Some(own) = endpoints.iter().find(|url| is_own_url(registry, url)) {
        file = keys_for(own);
        file.insert("server".into(), own.as_str().into());
        // The server is tried last in any case.
        mirrors = endpoints
            .strip_suffix(std::slice::from_ref(own))
            .unwrap_or(endpoints);
    }
    if !mirrors.is_empty() {
        let tables = mirrors
            .iter()
            .map(|url| (url.clone(), Value::Table(keys_for(url))));
        file.insert("host".into(), Table::from_iter(tables).into());
    }
    file
}
