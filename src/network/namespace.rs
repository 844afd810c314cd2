//! Network namespaces, pinned where CNI agents look for them. The pin outlives the supervisor, because DEL needs it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use nix::sched::{CloneFlags, unshare};
use rustix::mount::{UnmountFlags, mount_bind, unmount};

use crate::support::disk;

const PIN_DIR: &str = "/var/run/netns";

pub fn pin_path(pod_id: &str) -> PathBuf {
    Path::new(PIN_DIR).join(format!("nacelle-{pod_id}"))
}

pub fn create(pin: &Path) -> Result<()> {
    let make = || -> Result<()> {
        fs::create_dir_all(PIN_DIR)?;
        File::create_new(pin)?;
        unshare(CloneFlags::CLONE_NEWNET)?;
        stage1::sys::net::bring_up_loopback().context("bring up lo")?;
        Ok(mount_bind("/proc/thread-self/ns/net", pin)?)
    };
    // The thread ends in the new namespace, so it must not be one that is used again.
    let made = std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, make)?.join().map_err(|_| anyhow!("its thread panicked"))?
    });
    made.with_context(|| format!("create the network namespace {}", pin.display()))
}

/// False after a reboot, and if only the file under the pin is left.
pub fn exists(pin: &Path) -> bool {
    nix::sys::statfs::statfs(pin).is_ok_and(|found| found.filesystem_type() == nix::sys::statfs::NSFS_MAGIC)
}

/// Unlinking the file also detaches the copies of the pin that other mount namespaces have.
pub fn remove(pin: &Path) -> Result<()> {
    while unmount(pin, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {}
    disk::remove_file(pin)
}
