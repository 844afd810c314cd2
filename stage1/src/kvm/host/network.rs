//! Hands the pod's network to the guest.
//!
//! Each of CNI's links is paired with a tap device, and all that arrives on one leaves by the
//! other. From the outside, the guest then appears to be that link.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use linux::netlink::{Body, Link, Netlink, number_at};
use linux::sys::net::open_tap;
use protocol::{TAP_PREFIX, bail_with_code};

use crate::kvm::messages::{Interface, NetlinkMessage};

/// The types of link that carry Ethernet frames for one address.
const SUPPORTED_KINDS: [&str; 5] = ["veth", "macvlan", "ipvlan", "vlan", "dummy"];

/// What QEMU and the guest need to take over the pod's network.
pub struct Network {
    pub interfaces: Vec<Interface>,
    /// One tap device for each interface, in the same order.
    pub taps: Vec<OwnedFd>,
    /// The messages that recreate the addresses, routes and neighbours in the guest.
    pub messages: Vec<NetlinkMessage>,
}

/// Connects each of the pod's links to a new tap device. The caller must be in the pod's network
/// namespace.
pub fn connect_to_guest() -> Result<Network> {
    let netlink = Netlink::open()?;
    let mut links = netlink.links()?;
    links.retain(|link| link.has(libc::IFF_UP) && !link.has(libc::IFF_LOOPBACK));
    if let Some(Link { name, kind, .. }) = links
        .iter()
        .find(|link| !SUPPORTED_KINDS.contains(&link.kind.as_str()) || link.mac.len() != 6)
    {
        let kind = if kind.is_empty() { "hardware" } else { kind };
        bail_with_code!(
            FailedPrecondition,
            "the pod's link {name} is of the type {kind}, and a virtual machine takes only {}",
            SUPPORTED_KINDS.join(", ")
        );
    }

    let messages = describe(&netlink).context("read the addresses and routes")?;
    let mut taps = Vec::new();
    let mut interfaces = Vec::new();
    for link in links {
        let tap = connect_tap(&netlink, &link)
            .with_context(|| format!("connect {} to the guest", link.name))?;
        taps.push(tap);
        interfaces.push(Interface {
            index: link.index,
            name: link.name,
            mac: link.mac,
            mtu: link.mtu,
        });
    }
    Ok(Network {
        interfaces,
        taps,
        messages,
    })
}

/// Returns the messages that recreate this namespace's addresses, routes and permanent neighbours.
fn describe(netlink: &Netlink) -> Result<Vec<NetlinkMessage>> {
    let mut addresses = netlink.dump(libc::RTM_GETADDR)?;
    addresses.retain(|address| is_ip(address) && !is_loopback_address(address));

    let mut routes = netlink.dump(libc::RTM_GETROUTE)?;
    // Byte 4 of a route is its table.
    routes.retain(|route| is_ip(route) && route[4] != libc::RT_TABLE_LOCAL);
    // Routes without a gateway must exist first.
    routes.sort_by_key(|route| has_gateway(route));

    let mut neighbours = netlink.dump(libc::RTM_GETNEIGH)?;
    neighbours.retain(|neighbour| is_ip(neighbour) && is_permanent(neighbour));

    let mut messages = Vec::new();
    for (kind, bodies) in [
        (libc::RTM_NEWADDR, addresses),
        (libc::RTM_NEWROUTE, routes),
        (libc::RTM_NEWNEIGH, neighbours),
    ] {
        for body in bodies {
            messages.push(NetlinkMessage {
                kind: kind.into(),
                body,
            });
        }
    }
    Ok(messages)
}

fn is_ip(body: &[u8]) -> bool {
    body.len() >= 8 && matches!(body[0].into(), libc::AF_INET | libc::AF_INET6)
}

/// Returns whether an address is on link 1, which is loopback, and has the scope of the host.
fn is_loopback_address(address: &[u8]) -> bool {
    number_at(address, 4) == Some(1) && address[3] == libc::RT_SCOPE_HOST
}

fn has_gateway(route: &[u8]) -> bool {
    let after_head = &route[12.min(route.len())..];
    linux::netlink::attributes(after_head)
        .any(|(kind, _)| matches!(kind, libc::RTA_GATEWAY | libc::RTA_MULTIPATH))
}

fn is_permanent(neighbour: &[u8]) -> bool {
    neighbour.get(8..10) == Some(&libc::NUD_PERMANENT.to_ne_bytes()[..])
}

/// Creates a tap device, and redirects the traffic between it and `link` in both directions.
fn connect_tap(netlink: &Netlink, link: &Link) -> Result<OwnedFd> {
    let name = format!("{TAP_PREFIX}{}", link.index);
    let tap = open_tap(&name).context("create a tap device")?;
    let index = netlink
        .links()?
        .into_iter()
        .find(|candidate| candidate.name == name)
        .context("the tap device has gone")?
        .index;

    // Turn IPv6 off, or the host's kernel would send its own packets to the guest on the tap. A
    // failure is ignored, since the kernel may have no IPv6.
    let _ = std::fs::write(format!("/proc/sys/net/ipv6/conf/{name}/disable_ipv6"), "1");
    netlink.change(
        libc::RTM_SETLINK,
        Body::of_link(index, true).with(libc::IFLA_MTU, link.mtu.to_ne_bytes()),
    )?;
    netlink
        .redirect(link.index, index)
        .context("redirect its traffic")?;
    netlink
        .redirect(index, link.index)
        .context("redirect its traffic")?;
    Ok(tap)
}
