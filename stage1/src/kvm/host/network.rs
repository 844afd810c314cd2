//! Handing the pod's network to the guest. Each of CNI's links gets a tap device as its twin, and all that arrives on
//! one leaves by the other, so to the outside the guest is that link.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use linux::netlink::{Body, Link, Netlink, number_at};
use linux::sys::net::open_tap;
use protocol::{TAP_PREFIX, bail_with_code};

use crate::kvm::messages::{Interface, NetlinkMessage};

/// Those that carry Ethernet frames for one address.
const KINDS: [&str; 5] = ["veth", "macvlan", "ipvlan", "vlan", "dummy"];

pub struct Network {
    pub interfaces: Vec<Interface>,
    /// One for each interface.
    pub taps: Vec<OwnedFd>,
    pub messages: Vec<NetlinkMessage>,
}

/// The caller is in the pod's network namespace.
pub fn hand_over() -> Result<Network> {
    let netlink = Netlink::open()?;
    let mut links = netlink.links()?;
    links.retain(|link| link.has(libc::IFF_UP) && !link.has(libc::IFF_LOOPBACK));
    if let Some(Link { name, kind, .. }) = links
        .iter()
        .find(|link| !KINDS.contains(&link.kind.as_str()) || link.mac.len() != 6)
    {
        let kind = if kind.is_empty() { "hardware" } else { kind };
        bail_with_code!(
            FailedPrecondition,
            "the pod's link {name} is of the type {kind}, and a virtual machine takes only {}",
            KINDS.join(", ")
        );
    }
    let messages = describe(&netlink).context("read the addresses and routes")?;
    let taps = links.iter().map(|link| {
        twin(&netlink, link).with_context(|| format!("connect {} to the guest", link.name))
    });
    let taps = taps.collect::<Result<_>>()?;
    let interfaces = links
        .into_iter()
        .map(
            |Link {
                 index,
                 name,
                 mac,
                 mtu,
                 ..
             }| Interface {
                index,
                name,
                mac,
                mtu,
            },
        )
        .collect();
    Ok(Network {
        interfaces,
        taps,
        messages,
    })
}

fn describe(netlink: &Netlink) -> Result<Vec<NetlinkMessage>> {
    let is_ip = |body: &&Vec<u8>| {
        body.len() >= 8 && matches!(body[0].into(), libc::AF_INET | libc::AF_INET6)
    };
    let (addresses, mut routes) = (
        netlink.dump(libc::RTM_GETADDR)?,
        netlink.dump(libc::RTM_GETROUTE)?,
    );
    // The head of a route has its table, origin and scope at 4, 5 and 6. Those with no gateway must exist first.
    routes.retain(|route| is_ip(&route) && route[4] != libc::RT_TABLE_LOCAL);
    routes.sort_by_key(|route| {
        linux::netlink::attributes(&route[12.min(route.len())..])
            .any(|(kind, _)| matches!(kind, libc::RTA_GATEWAY | libc::RTA_MULTIPATH))
    });
    let neighbours = netlink.dump(libc::RTM_GETNEIGH)?;
    let is_permanent =
        |body: &&Vec<u8>| body.get(8..10) == Some(&libc::NUD_PERMANENT.to_ne_bytes()[..]);

    let message = |kind: u16| {
        move |body: &Vec<u8>| NetlinkMessage {
            kind: kind.into(),
            body: body.clone(),
        }
    };
    let addresses = addresses
        .iter()
        .filter(is_ip)
        .filter(|body| number_at(body, 4) != Some(1) || body[3] != libc::RT_SCOPE_HOST);
    let neighbours = neighbours
        .iter()
        .filter(is_ip)
        .filter(is_permanent)
        .map(message(libc::RTM_NEWNEIGH));
    Ok(addresses
        .map(message(libc::RTM_NEWADDR))
        .chain(routes.iter().map(message(libc::RTM_NEWROUTE)))
        .chain(neighbours)
        .collect())
}

fn twin(netlink: &Netlink, link: &Link) -> Result<OwnedFd> {
    let name = format!("{TAP_PREFIX}{}", link.index);
    let tap = open_tap(&name).context("create a tap device")?;
    let index = netlink
        .links()?
        .into_iter()
        .find(|it| it.name == name)
        .context("the tap device has gone")?
        .index;
    // Or this kernel would greet the guest on it. It may have no IPv6.
    let _ = std::fs::write(format!("/proc/sys/net/ipv6/conf/{name}/disable_ipv6"), "1");
    netlink.change(
        libc::RTM_SETLINK,
        Body::of_link(index, true).with(libc::IFLA_MTU, link.mtu.to_ne_bytes()),
    )?;
    netlink
        .redirect(link.index, index)
        .and_then(|()| netlink.redirect(index, link.index))
        .context("redirect its traffic")?;
    Ok(tap)
}
