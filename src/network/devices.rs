//! Hands one of the host's network interfaces to a pod, as a CDI device's `netDevices` asks.
//!
//! Nothing is undone. When the pod's namespace goes, the kernel gives hardware back to the host,
//! down, without addresses, and under the name that it had in the pod.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;

use anyhow::{Context, Result};
use linux::netlink::{Body, Link, Netlink, attributes, number_at};
use nix::libc;
use nix::sched::{CloneFlags, setns};
use protocol::bail_with_code;

use crate::support::on_own_thread;

/// The size of struct ifaddrmsg.
const ADDRESS_HEADER_SIZE: usize = 8;

/// Moves the interface `host_name` into the namespace at `pin`, renames it to `name`, and brings it
/// up with its permanent addresses. The calling thread must be in the host's network namespace.
pub fn move_into(pin: &Path, host_name: &str, name: &str) -> Result<()> {
    let namespace = File::open(pin).with_context(|| format!("open {}", pin.display()))?;
    let host = Netlink::open()?;
    let pod = on_own_thread(|| {
        setns(&namespace, CloneFlags::CLONE_NEWNET).context("enter the pod's network")?;
        Ok(Netlink::open()?)
    })?;

    let link = match (find_link(&host, host_name)?, find_link(&pod, name)?) {
        (Some(link), None) => link,
        // Another app of the pod, or an earlier run of this one, has already moved it.
        (None, Some(_)) => return Ok(()),
        (Some(_), Some(_)) => bail_with_code!(
            FailedPrecondition,
            "the pod has an interface named {name} already"
        ),
        (None, None) => bail_with_code!(FailedPrecondition, "the host has no such interface"),
    };

    // The kernel drops an interface's addresses when it moves.
    let mut addresses = host.dump(libc::RTM_GETADDR).context("list its addresses")?;
    addresses.retain(|address| is_permanent_address_of(address, link.index));

    let request = Body::of_link(link.index, false)
        .with(libc::IFLA_NET_NS_FD, namespace.as_raw_fd().to_ne_bytes())
        .with_text(libc::IFLA_IFNAME, name);
    host.change(libc::RTM_NEWLINK, request)?;

    let moved = find_link(&pod, name)?.context("it has not arrived in the pod")?;
    for address in &addresses {
        pod.create(libc::RTM_NEWADDR, address_for_link(address, moved.index))
            .context("give it its address")?;
    }
    pod.change(libc::RTM_NEWLINK, Body::of_link(moved.index, true))
        .context("bring it up")
}

fn find_link(namespace: &Netlink, name: &str) -> Result<Option<Link>> {
    let links = namespace.links().context("list the interfaces")?;
    Ok(links.into_iter().find(|link| link.name == name))
}

/// Returns whether the address belongs to the link, is global, and has no lease that would run out.
fn is_permanent_address_of(address: &[u8], index: u32) -> bool {
    let &[_family, _prefix_length, flags, scope, ..] = address else {
        return false;
    };
    number_at(address, 4) == Some(index)
        && u32::from(flags) & libc::IFA_F_PERMANENT != 0
        && scope == libc::RT_SCOPE_UNIVERSE
}

/// Returns a request for the same address on another link. The address's label is left out, because
/// it contains the link's old name.
fn address_for_link(address: &[u8], index: u32) -> Body {
    let mut body = Body([&address[..4], &index.to_ne_bytes()].concat());
    for (kind, value) in attributes(&address[ADDRESS_HEADER_SIZE..]) {
        if [libc::IFA_ADDRESS, libc::IFA_LOCAL, libc::IFA_BROADCAST].contains(&kind) {
            body = body.with(kind, value);
        }
    }
    body
}
