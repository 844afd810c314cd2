//! Frees the leaked addresses that DEL cannot.
//!
//! The host-local plugin creates a file for an address and then writes the owner into it, without
//! syncing. A power cut or a kill can leave that file empty, and the address taken for good.

use std::fs::File;
use std::net::IpAddr;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::config::NetworkList;
use crate::support::disk;

/// Removes the network's host-local leases that name no owner. This blocks.
pub fn release_unowned(network: &NetworkList) -> Result<()> {
    for plugin in &network.plugins {
        if let Some(ipam) = plugin.0.get("ipam")
            && ipam["type"] == "host-local"
        {
            let data_dir = ipam["dataDir"].as_str().unwrap_or("/var/lib/cni/networks");
            remove_empty_leases(&Path::new(data_dir).join(&network.name))?;
        }
    }
    Ok(())
}

fn remove_empty_leases(dir: &Path) -> Result<()> {
    // This is the plugin's own lock. While we hold it, no lease is about to be written.
    let Ok(lock) = File::open(dir.join("lock")) else {
        return Ok(());
    };
    ensure!(
        wait_for_lock(&lock),
        "the leases in {} stay locked",
        dir.display()
    );

    for path in disk::list(dir)? {
        let is_lease = disk::name(&path).parse::<IpAddr>().is_ok();
        if is_lease && path.metadata().is_ok_and(|metadata| metadata.len() == 0) {
            disk::remove_file(&path)?;
        }
    }
    Ok(())
}

/// Takes the lock, or returns false after about five seconds. A plugin that hangs keeps the lock.
fn wait_for_lock(lock: &File) -> bool {
    for _ in 0..1000 {
        if lock.try_lock().is_ok() {
            return true;
        }
        sleep(Duration::from_millis(5));
    }
    false
}
