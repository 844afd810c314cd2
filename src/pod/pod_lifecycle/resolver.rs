//! Chooses the DNS settings of the command line's pods.

use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result};
use protocol::error::OrAbsent;

use crate::request::{Dns, PodConfig};

const HOST_FILE: &str = "/etc/resolv.conf";
/// Where the programs that serve DNS on the host's loopback list the servers that they ask.
const UPSTREAM_FILES: [&str; 3] = [
    "/run/systemd/resolve/resolv.conf",
    "/run/NetworkManager/no-stub-resolv.conf",
    "/run/dnsmasq/resolv.conf",
];

/// Returns a pod's own settings if it names servers. Otherwise they are added to those in
/// `default_file`, or else to the host's.
pub fn for_pod(config: &PodConfig, default_file: Option<&str>) -> Result<Dns> {
    let asked = config.dns.clone().unwrap_or_default();
    if !asked.servers.is_empty() {
        return Ok(asked);
    }

    let mut dns = match default_file {
        Some(text) => parse(text),
        None if config.has_own_network() => reachable_from_pods()?,
        None => read(HOST_FILE)?,
    };
    dns.searches.extend(asked.searches);
    dns.options.extend(asked.options);
    Ok(dns)
}

/// Returns the host's settings without the servers on its loopback, which in a pod is the pod's.
fn reachable_from_pods() -> Result<Dns> {
    let mut dns = read(HOST_FILE)?;
    dns.servers.retain(|server| !is_local(server));
    for file in UPSTREAM_FILES {
        if dns.servers.is_empty() {
            dns.servers = read(file)?.servers;
            dns.servers.retain(|server| !is_local(server));
        }
    }
    Ok(dns)
}

fn is_local(server: &str) -> bool {
    match server.parse::<IpAddr>() {
        Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
        // An address such as `fe80::1%eth0` is on one of the host's links.
        Err(_) => true,
    }
}

fn read(path: &str) -> Result<Dns> {
    let content = std::fs::read(Path::new(path))
        .or_absent()
        .with_context(|| format!("read {path}"))?;
    Ok(parse(&String::from_utf8_lossy(
        &content.unwrap_or_default(),
    )))
}

fn parse(text: &str) -> Dns {
    let mut dns = Dns::default();
    for line in text.lines() {
        let setting = line.split(['#', ';']).next().unwrap_or_default();
        let mut words = setting.split_whitespace().map(String::from);
        match words.next().as_deref() {
            Some("nameserver") => dns.servers.extend(words.next()),
            Some("search" | "domain") => dns.searches = words.collect(),
            Some("options") => dns.options.extend(words),
            _ => {}
        }
    }
    dns
}
