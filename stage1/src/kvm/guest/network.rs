//! Taking over what CNI has set up. The host sends its kernel's own descriptions, and only link numbers differ here.

use anyhow::{Context, Result};
use linux::netlink::{Body, Netlink, attributes, number_at};

use crate::kvm::messages::{Interface, NetlinkMessage};

/// The host has done duplicate address detection, and would answer for the address itself.
const NO_DAD: u32 = 2;
const ON_LINK: u32 = 4;

pub fn configure(interfaces: &[Interface], messages: Vec<NetlinkMessage>) -> Result<()> {
    linux::sys::net::bring_up_loopback().context("bring up lo")?;
    let netlink = Netlink::open()?;
    let mut links = netlink.links()?;
    links.retain(|link| !link.has(libc::IFF_LOOPBACK) && link.kind.is_empty());
    // QEMU was given them in this order. One that is to be renamed first gets a name that none of them is to have.
    let pairs: Vec<_> = interfaces.iter().zip(&links).collect();
    anyhow::ensure!(
        pairs.len() == interfaces.len(),
        "the kernel has found {} of {} interfaces",
        pairs.len(),
        interfaces.len()
    );
    for (_, link) in pairs
        .iter()
        .filter(|(interface, link)| interface.name != link.name)
    {
        netlink.change(
            libc::RTM_SETLINK,
            Body::of_link(link.index, false)
                .with_text(libc::IFLA_IFNAME, &format!("unnamed{}", link.index)),
        )?;
    }
    for (Interface { name, mtu, .. }, link) in &pairs {
        let change = Body::of_link(link.index, true)
            .with_text(libc::IFLA_IFNAME, name)
            .with(libc::IFLA_MTU, mtu.to_ne_bytes());
        netlink
            .change(libc::RTM_SETLINK, change)
            .with_context(|| format!("bring up {name}"))?;
    }

    // Loopback is 1 everywhere, and 0 is none.
    let renumber = |index| {
        pairs
            .iter()
            .find(|(theirs, _)| theirs.index == index)
            .map_or(index, |(_, ours)| ours.index)
    };
    for NetlinkMessage { kind, body } in messages {
        let kind = u16::try_from(kind)?;
        match netlink.create(
            kind,
            translate(kind, &body, renumber).context("a message is cut short")?,
        ) {
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {}
            created => {
                created.with_context(|| format!("repeat the netlink message {kind} {body:02x?}"))?
            }
        }
    }
    Ok(())
}

fn translate(kind: u16, body: &[u8], renumber: impl Fn(u32) -> u32) -> Option<Body> {
    let [first, second, third] = [0, 4, 8].map(|offset| number_at(body, offset).unwrap_or(0));
    let (mut translated, head) = match kind {
        libc::RTM_NEWADDR => (Body::of(&[first, renumber(second)]), 8),
        libc::RTM_NEWNEIGH => (Body::of(&[first, renumber(second), third]), 12),
        // A route's other flags are states, which the kernel refuses to be told.
        _ => (Body::of(&[first, second, third & ON_LINK]), 12),
    };
    for (attribute, value) in attributes(body.get(head..)?) {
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

/// Each hop is its length, two bytes more, a link, and attributes.
fn renumber_hops(hops: &[u8], renumber: impl Fn(u32) -> u32) -> Option<Vec<u8>> {
    let (mut hops, mut at) = (hops.to_vec(), 0);
    while let Some(index) = number_at(&hops, at + 4) {
        hops[at + 4..at + 8].copy_from_slice(&renumber(index).to_ne_bytes());
        at += usize::from(u16::from_ne_bytes(*hops[at..].first_chunk()?))
            .max(8)
            .next_multiple_of(4);
    }
    Some(hops)
}
