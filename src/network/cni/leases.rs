//! The one leak that DEL cannot mend. The host-local plugin creates a file for an address and then writes the owner
//! into it, unsynced. A power cut or a kill leaves that file empty, and the address taken for good.

use std::fs::File;
use std::net::IpAddr;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::config::NetworkList;
use crate::support::disk;

pub fn release_unowned(network: &NetworkList) -> Result<()> {
    for ipam in network
        .plugins
        .iter()
        .filter_map(|plugin| plugin.0.get("ipam"))
        .filter(|ipam| ipam["type"] == "host-local")
    {
        let dir = Path::new(ipam["dataDir"].as_str().unwrap_or("/var/lib/cni/networks"))
            .join(&network.name);
        let Ok(lock) = File::open(dir.join("lock")) else {
            continue;
        };
        // The plugin's own lock: while we have it, no lease is on its way to being written. One that hangs keeps it.
        let is_ours = (0..1000).any(|_| {
            lock.try_lock()
                .inspect_err(|_| sleep(Duration::from_millis(5)))
                .is_ok()
        });
        ensure!(is_ours, "the leases in {} stay locked", dir.display());
        for lease in disk::list(&dir)?
            .iter()
            .filter(|path| disk::name(path).parse::<IpAddr>().is_ok())
        {
            if lease.metadata().is_ok_and(|metadata| metadata.len() == 0) {
                disk::remove_file(lease)?;
            }
        }
    }
    Ok(())
}
