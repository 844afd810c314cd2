//! Removes what the CNI plugins keep for the command line's network after its last pod.

use std::path::Path;

use anyhow::Result;
use linux::netlink::{Body, Netlink};
use nix::libc;

use crate::support::{disk, tree};

/// These follow from `dist/cli-network.conflist`.
const BRIDGE: &str = "nacelle0";
const LEASES: &str = "/var/lib/cni/networks/nacelle-cli";

/// Removes the bridge and the directory of leases, unless another daemon's pods have leases there.
pub fn remove() -> Result<()> {
    let is_lease = |path: &Path| disk::name(path).parse::<std::net::IpAddr>().is_ok();
    if disk::list(Path::new(LEASES))?
        .iter()
        .any(|path| is_lease(path))
    {
        return Ok(());
    }

    let host = Netlink::open()?;
    if let Some(bridge) = host.links()?.iter().find(|link| link.name == BRIDGE) {
        host.change(libc::RTM_DELLINK, Body::of_link(bridge.index, false))?;
    }
    tree::remove(Path::new(LEASES))
}
