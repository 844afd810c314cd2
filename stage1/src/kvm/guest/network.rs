//! Recreates in the guest the network that CNI has set up. The host sends its kernel's own netlink
//! messages, and only the links' indexes differ here.

use anyhow::{Context, Result};
use linux::netlink::{Body, Link, Netlink, attributes, number_at};

use crate::kvm::messages::{Interface, NetlinkMessage};

/// Turns off duplicate address detection. The host has done it already, and would answer for the
/// address itself.
const NO_DAD: u32 = 2;
/// The kernel's `RTNH_F_ONLINK`.
const ON_LINK: u32 = 4;

/// Gives the guest's links the names of `interfaces`, and then replays `messages` on them.
pub fn configure(interfaces: &[Interface], messages: Vec<NetlinkMessage>) -> Result<()> {
    linux::sys::net::bring_up_loopback().context("bring up lo")?;
    let netlink = Netlink::open()?;
    let mut links = netlink.links()?;
    links.retain(|link| !link.has(libc::IFF_LOOPBACK) && link.kind.is_empty());

    // The links are in the order in which QEMU was given the interfaces.
    let pairs: Vec<_> = interfaces.iter().zip(&links).collect();
    anyhow::ensure!(
        pairs.len() == interfaces.len(),
        "the kernel has found {} of {} interfaces",
        pairs.len(),
        interfaces.len()
    );
    name_and_bring_up(&netlink, &pairs)?;

    // An index that is not listed stays as it is: loopback is 1 everywhere, and 0 means no link.
    let renumber = |index| {
        pairs
            .iter()
            .find(|(theirs, _)| theirs.index == index)
            .map_or(index, |(_, ours)| ours.index)
    };
    for NetlinkMessage { kind, body } in messages {
        let kind = u16::try_from(kind)?;
        let translated = translate(kind, &body, renumber).context("a message is cut short")?;
        match netlink.create(kind, translated) {
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {}
            created => {
                created.with_context(|| format!("repeat the netlink message {kind} {body:02x?}"))?
            }
        }
    }
    Ok(())
}

/// Gives each link the name and MTU of its interface, and brings it up.
fn name_and_bring_up(netlink: &Netlink, pairs: &[(&Interface, &Link)]) -> Result<()> {
    // A link that is to be renamed first gets a temporary name, as another may need its old one.
    for (interface, link) in pairs {
        if interface.name != link.name {
            let temporary = format!("unnamed{}", link.index);
            let change = Body::of_link(link.index, false).with_text(libc::IFLA_IFNAME, &temporary);
            netlink.change(libc::RTM_SETLINK, change)?;
        }
    }

    for (Interface { name, mtu, .. }, link) in pairs {
        let change = Body::of_link(link.index, true)
            .with_text(libc::IFLA_IFNAME, name)
            .with(libc::IFLA_MTU, mtu.to_ne_bytes());
        netlink
            .change(libc::RTM_SETLINK, change)
            .with_context(|| format!("bring up {name}"))?;
    }
    Ok(())
}

/// Rewrites one of the host's messages for the guest's links. Returns `None` if it is cut short.
fn translate(kind: u16, body: &[u8], renumber: impl Fn(u32) -> u32) -> Option<Body> {
    // These are the words of the message's fixed head. In an address or a neighbour, the second is
    // the link's index. In a route, the third has the flags.
    let [first, second, third] = [0, 4, 8].map(|offset| number_at(body, offset).unwrap_or(0));
    let (mut translated, head_size) = match kind {
        libc::RTM_NEWADDR => (Body::of(&[first, renumber(second)]), 8),
        libc::RTM_NEWNEIGH => (Body::of(&[first, renumber(second), third]), 12),
        // A route's other flags report its state, and the kernel refuses a request that sets them.
        _ => (Body::of(&[first, second, third & ON_LINK]), 12),
    };

    for (attribute, value) in attributes(body.get(head_size..)?) {
        translated = match (kind, attribute) {
            (libc::RTM_NEWADDR, libc::IFA_FLAGS) => {
                translated.with(attribute, (number_at(value, 0)? | NO_DAD).to_ne_bytes())
            }
            (libc::RTM_NEWROUTE, libc::RTA_OIF) => {
                translated.with(attribute, renumber(number_at(value, 0)?).to_ne_bytes())
            }
            (libc::RTM_NEWROUTE, libc::RTA_MULTIPATH) => {
                translated.with(attribute, renumber_hops(value, &renumber)?)
            }
            _ => translated.with(attribute, value),
        };
    }
    Some(translated)
}

/// Renumbers the links of a multipath route. Each hop has a two-byte length, two more bytes, a
/// link's index, and attributes.
fn renumber_hops(hops: &[u8], renumber: impl Fn(u32) -> u32) -> Option<Vec<u8>> {
    let mut hops = hops.to_vec();
    let mut offset = 0;
    while let Some(index) = number_at(&hops, offset + 4) {
        hops[offset + 4..offset + 8].copy_from_slice(&renumber(index).to_ne_bytes());
        let length = usize::from(u16::from_ne_bytes(*hops[offset..].first_chunk()?));
        offset += length.max(8).next_multiple_of(4);
    }
    Some(hops)
}
