//! Checks the admin API's requests, and turns them into configurations.

use std::net::IpAddr;

use anyhow::Result;
use protocol::{bail_with_code, error_with_code};

use super::api;
pub use super::app_request::app;
use crate::length_limits;
use crate::network::Shape;
use crate::request::{Dns, Namespaces, PodConfig, PodName, Port, Resources, Scope, SeLinuxOptions};

/// The namespace of all the CLI's pods.
const NAMESPACE: &str = "cli";
/// The period of a CPU quota, in microseconds.
const CPU_PERIOD: i64 = 100_000;

/// Returns the configuration of a new pod.
pub fn pod(asked: api::NewPod) -> Result<PodConfig> {
    let network = match asked.network.as_str() {
        "" | "own" | "cluster" | "none" => Scope::Pod,
        "host" if asked.ports.is_empty() => Scope::Node,
        "host" => bail_with_code!(
            InvalidArgument,
            "a pod on the host's network has the host's ports already"
        ),
        other => bail_with_code!(InvalidArgument, "there is no network {other:?}"),
    };
    let pid = match asked.processes.as_str() {
        "" | "app" => Scope::App,
        "pod" => Scope::Pod,
        "host" => Scope::Node,
        other => bail_with_code!(InvalidArgument, "there is no PID namespace {other:?}"),
    };
    let pod = PodConfig {
        hostname: hostname(&asked)?,
        extra_hosts: asked.hosts.iter().map(hosts_line).collect::<Result<_>>()?,
        dns: dns(&asked)?,
        is_isolated: asked.network == "none",
        labels: asked.labels,
        annotations: asked.annotations,
        sysctls: asked.sysctls,
        selinux: selinux(asked.selinux),
        name: PodName {
            namespace: NAMESPACE.into(),
            name: checked_name(asked.name)?,
            ..PodName::default()
        },
        handler: asked.flavour,
        ports: asked.ports.into_iter().map(port).collect::<Result<_>>()?,
        namespaces: Namespaces {
            network,
            pid,
            ipc: if asked.host_ipc {
                Scope::Node
            } else {
                Scope::Pod
            },
            ..Namespaces::default()
        },
        privileged: asked.privileged,
        resources: resources(asked.memory_limit, asked.millicpus)?,
        by_cli: true,
        on_cli_network: asked.network != "cluster",
        ..PodConfig::default()
    };
    length_limits::check_pod(&pod)?;
    Ok(pod)
}

fn hostname(asked: &api::NewPod) -> Result<String> {
    if asked.hostname.is_empty() {
        return checked_name(asked.name.clone());
    }
    if asked.network == "host" {
        bail_with_code!(
            InvalidArgument,
            "a pod on the host's network has the host's name"
        );
    }
    checked_name(asked.hostname.clone())
}

fn hosts_line(host: &api::Host) -> Result<String> {
    check_address(&host.address)?;
    if host.names.is_empty() {
        bail_with_code!(InvalidArgument, "the host {} has no name", host.address);
    }
    for name in &host.names {
        check_word("the host's name", name)?;
    }
    Ok(format!("{}\t{}", host.address, host.names.join(" ")))
}

fn dns(asked: &api::NewPod) -> Result<Option<Dns>> {
    for server in &asked.dns_servers {
        check_address(server)?;
    }
    for word in asked.dns_searches.iter().chain(&asked.dns_options) {
        check_word("the DNS setting", word)?;
    }
    let dns = Dns {
        servers: asked.dns_servers.clone(),
        searches: asked.dns_searches.clone(),
        options: asked.dns_options.clone(),
    };
    Ok(Some(dns).filter(|dns| *dns != Dns::default()))
}

fn check_address(text: &str) -> Result<()> {
    if text.parse::<IpAddr>().is_err() {
        bail_with_code!(InvalidArgument, "{text:?} is not an IP address");
    }
    Ok(())
}

/// Fails unless `word` stays one word in a line of `hosts` or `resolv.conf`.
fn check_word(what: &str, word: &str) -> Result<()> {
    let is_plain = |byte: u8| byte.is_ascii_graphic() && byte != b'#';
    if word.is_empty() || !word.bytes().all(is_plain) {
        bail_with_code!(InvalidArgument, "{what} {word:?} must be one word");
    }
    Ok(())
}

/// Returns the parts of an SELinux label that a request asks for.
pub fn selinux(asked: Option<api::SeLinux>) -> SeLinuxOptions {
    let api::SeLinux {
        user,
        role,
        kind,
        level,
    } = asked.unwrap_or_default();
    SeLinuxOptions {
        user,
        role,
        kind,
        level,
    }
}

/// Returns the traffic shaping that a request asks for.
pub fn shape(asked: &api::Shaping) -> Result<Shape> {
    let &api::Shaping {
        inward,
        outward,
        bits_per_second,
        delay_microseconds,
        loss_percent,
        ..
    } = asked;
    if !(0.0..=100.0).contains(&loss_percent) {
        bail_with_code!(InvalidArgument, "a loss of {loss_percent}% is out of range");
    }
    Ok(Shape {
        inward,
        outward,
        bits_per_second,
        delay_microseconds,
        loss_percent,
    })
}

/// Returns the name if it can serve as a hostname, as a file's name, and as a word in a table.
pub fn checked_name(name: String) -> Result<String> {
    let is_plain = name
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    let starts_well = name.starts_with(|first: char| first.is_ascii_alphanumeric());
    if !is_plain || !starts_well || name.len() > 63 {
        bail_with_code!(
            InvalidArgument,
            "the name {name:?} must be up to 63 letters, digits, dots, dashes and underscores"
        );
    }
    Ok(name)
}

fn port(asked: api::Port) -> Result<Port> {
    if !asked.host_address.is_empty() {
        check_address(&asked.host_address)?;
    }
    Ok(Port {
        host_port: port_number(asked.host_port)?,
        container_port: port_number(asked.pod_port)?,
        protocol: asked.protocol,
        host_ip: asked.host_address,
    })
}

fn port_number(port: u32) -> Result<u16> {
    match u16::try_from(port) {
        Ok(number) if number != 0 => Ok(number),
        _ => bail_with_code!(InvalidArgument, "{port} is not a port"),
    }
}

/// Returns limits in the units of a cgroup.
pub fn resources(memory: u64, millicpus: u64) -> Result<Resources> {
    let cpu_quota = signed_limit(millicpus)?.saturating_mul(CPU_PERIOD / 1000);
    Ok(Resources {
        memory: signed_limit(memory)?,
        cpu_quota,
        cpu_period: if cpu_quota == 0 { 0 } else { CPU_PERIOD },
        ..Resources::default()
    })
}

/// Returns a limit as the kernel takes it.
pub fn signed_limit(limit: u64) -> Result<i64> {
    i64::try_from(limit)
        .map_err(|_| error_with_code!(InvalidArgument, "the limit {limit} is too large"))
}
