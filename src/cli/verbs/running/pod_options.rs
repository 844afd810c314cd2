//! The flags of `nacelle run` that describe the pod.

use std::net::IpAddr;

use anyhow::{Context, Result};

use crate::admin::api::{self, NewPod};
use crate::cli::verbs::app_options::parse_label;

/// The flags that describe a pod. They replace, or add to, what a manifest says.
#[derive(clap::Args)]
pub struct PodOptions {
    /// The pod's name [default: the manifest's, or the image's with a random ending]
    #[arg(long)]
    name: Option<String>,
    /// The flavour [default: ns]
    #[arg(long, value_name = "NAME")]
    stage1: Option<String>,
    /// The CLI's own bridge, the node's CNI configuration, the host's, or only loopback [default: own]
    #[arg(long, value_parser = ["own", "cluster", "host", "none"])]
    network: Option<String>,
    /// Forward a port of the host to the pod; may be repeated
    #[arg(short, long, value_name = "[ADDRESS:]HOST:POD[/udp]", value_parser = parse_port)]
    publish: Vec<api::Port>,
    /// In place of the pod's name
    #[arg(long, value_name = "NAME")]
    hostname: Option<String>,
    /// Add a line to /etc/hosts; may be repeated
    #[arg(long, value_name = "NAME:ADDRESS", value_parser = parse_host)]
    add_host: Vec<api::Host>,
    /// A DNS server, in place of the host's; may be repeated
    #[arg(long, value_name = "ADDRESS")]
    dns: Vec<IpAddr>,
    /// A domain in which names are looked up; may be repeated
    #[arg(long, value_name = "DOMAIN")]
    dns_search: Vec<String>,
    /// Label the pod; may be repeated
    #[arg(short, long, value_name = "KEY[=VALUE]", value_parser = parse_label)]
    label: Vec<(String, String)>,
}

impl PodOptions {
    /// Returns `pod` with what the flags say.
    pub fn apply(self, mut pod: NewPod) -> NewPod {
        pod.name = self.name.unwrap_or(pod.name);
        pod.flavour = self.stage1.unwrap_or(pod.flavour);
        if pod.flavour.is_empty() {
            pod.flavour = "ns".into();
        }
        pod.network = self.network.unwrap_or(pod.network);
        pod.hostname = self.hostname.unwrap_or(pod.hostname);
        pod.ports.extend(self.publish);
        pod.hosts.extend(self.add_host);
        pod.dns_servers
            .extend(self.dns.iter().map(IpAddr::to_string));
        pod.dns_searches.extend(self.dns_search);
        pod.labels.extend(self.label);
        pod
    }
}

fn parse_host(text: &str) -> Result<api::Host> {
    const HINT: &str = "write it like db:10.0.0.5";

    let (name, address) = text.split_once(['=', ':']).context(HINT)?;
    let address: IpAddr = address
        .trim_matches(['[', ']'])
        .parse()
        .ok()
        .context(HINT)?;
    Ok(api::Host {
        address: address.to_string(),
        names: vec![name.into()],
    })
}

fn parse_port(text: &str) -> Result<api::Port> {
    try_parse_port(text).context("write it like 8080:80 or 127.0.0.1:53:53/udp")
}

fn try_parse_port(text: &str) -> Option<api::Port> {
    let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
    if !matches!(protocol, "tcp" | "udp" | "sctp") {
        return None;
    }

    let (host, pod_port) = ports.rsplit_once(':')?;
    let (address, host_port) = host.rsplit_once(':').unwrap_or(("", host));
    Some(api::Port {
        host_address: address.trim_matches(['[', ']']).into(),
        host_port: host_port.parse().ok()?,
        pod_port: pod_port.parse().ok()?,
        protocol: protocol.into(),
    })
}
