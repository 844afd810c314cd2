//! Network namespaces, pinned where CNI agents look for them. The pin outlives the supervisor, because DEL needs it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use linux::sys::namespace::Placeholder;
use nix::sched::{CloneFlags, setns, unshare};
use rustix::mount::{UnmountFlags, mount_bind, unmount};

use crate::support::{disk, on_own_thread};

const PIN_DIR: &str = "/var/run/netns";

pub fn pin_path(pod_id: &str) -> PathBuf {
    Path::new(PIN_DIR).join(format!("nacelle-{pod_id}"))
}

/// With `id_maps`, the texts for `uid_map` and `gid_map`, it belongs to a new user namespace, and keeps that alive.
pub fn create(pin: &Path, id_maps: Option<[String; 2]>) -> Result<()> {
    let make = || -> Result<()> {
        fs::create_dir_all(PIN_DIR)?;
        File::create_new(pin)?;
        match id_maps {
            Some(id_maps) => setns(
                File::open(with_users(id_maps, CloneFlags::CLONE_NEWNET)?.path("ns/net"))?,
                CloneFlags::CLONE_NEWNET,
            )?,
            None => unshare(CloneFlags::CLONE_NEWNET)?,
        }
        linux::sys::net::bring_up_loopback().context("bring up lo")?;
        Ok(mount_bind("/proc/thread-self/ns/net", pin)?)
    };
    on_own_thread(make).with_context(|| format!("create the network namespace {}", pin.display()))
}

/// A process in a new user namespace, and in the `others` that it owns.
pub fn with_users(id_maps: [String; 2], others: CloneFlags) -> Result<Placeholder> {
    let process = Placeholder::spawn(CloneFlags::CLONE_NEWUSER | others)
        .context("create a user namespace")?;
    for (file, map) in ["uid_map", "gid_map"].into_iter().zip(id_maps) {
        fs::write(process.path(file), &map)
            .with_context(|| format!("set its {file} to {map:?}"))?;
    }
    Ok(process)
}

/// False after a reboot, and if only the file under the pin is left.
pub fn exists(pin: &Path) -> bool {
    nix::sys::statfs::statfs(pin)
        .is_ok_and(|found| found.filesystem_type() == nix::sys::statfs::NSFS_MAGIC)
}

/// Unlinking the file also detaches the copies of the pin that other mount namespaces have.
pub fn remove(pin: &Path) -> Result<()> {
    while unmount(pin, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {}
    disk::remove_file(pin)
}
