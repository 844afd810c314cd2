//! Keeps a pod from taking a host port that is in use. CNI forwards a port with a firewall rule, so
//! the kernel would not object, and one of the two would lose its traffic.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, TcpListener, UdpSocket};

use anyhow::Result;
use protocol::bail_with_code;
use tokio::sync::MutexGuard;

use super::PodLifecycle;
use crate::request::{PodConfig, Port};

impl PodLifecycle {
    /// Makes the command line's pods that have host ports start one at a time, so that each sees
    /// the ports of the others.
    pub(super) async fn lock_ports(&self, config: &PodConfig) -> Option<MutexGuard<'_, ()>> {
        if config.by_cli && !config.ports.is_empty() {
            Some(self.taking_ports.lock().await)
        } else {
            None
        }
    }

    /// Fails if one of a new pod's host ports is in use. kubelet keeps its own pods apart, so those
    /// are only compared with the command line's.
    pub(super) fn check_ports(&self, config: &PodConfig) -> Result<()> {
        for (index, port) in config.ports.iter().enumerate() {
            let name = format!("the host port {}/{}", port.host_port, protocol_of(port));
            for pod in self.deps.index.pods() {
                if (config.by_cli || pod.config.by_cli)
                    && pod.config.ports.iter().any(|other| overlap(port, other))
                    && pod.network().is_some()
                {
                    bail_with_code!(FailedPrecondition, "{name} is taken by {pod}");
                }
            }

            if !config.by_cli {
                continue;
            }
            if config.ports[..index]
                .iter()
                .any(|other| overlap(port, other))
            {
                bail_with_code!(InvalidArgument, "{name} is given twice");
            }
            if has_server(port) {
                bail_with_code!(
                    FailedPrecondition,
                    "{name} is taken by a program on the host"
                );
            }
        }
        Ok(())
    }
}

fn overlap(one: &Port, other: &Port) -> bool {
    let share_address = match (address_of(one), address_of(other)) {
        (Some(one), Some(other)) if one.is_ipv4() != other.is_ipv4() => false,
        (Some(one), Some(other)) => one == other || one.is_unspecified() || other.is_unspecified(),
        _ => true,
    };
    share_address && one.host_port == other.host_port && protocol_of(one) == protocol_of(other)
}

/// Returns `None` for a port on all of the host's addresses.
fn address_of(port: &Port) -> Option<IpAddr> {
    port.host_ip.parse().ok()
}

fn protocol_of(port: &Port) -> String {
    match port.protocol.as_str() {
        "" => "tcp".into(),
        name => name.to_ascii_lowercase(),
    }
}

fn has_server(port: &Port) -> bool {
    let address = address_of(port).unwrap_or(Ipv4Addr::UNSPECIFIED.into());
    let error = match protocol_of(port).as_str() {
        "tcp" => TcpListener::bind((address, port.host_port)).err(),
        "udp" => UdpSocket::bind((address, port.host_port)).err(),
        _ => None,
    };
    error.is_some_and(|error| error.kind() == ErrorKind::AddrInUse)
}
