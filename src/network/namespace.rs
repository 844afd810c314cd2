//! Creates and removes the pods' network namespaces.
//!
//! Each is pinned by a bind mount where CNI agents look for it. The pin outlives the supervisor,
//! because CNI DEL needs the namespace.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use linux::sys::namespace::Placeholder;
use nix::sched::{CloneFlags, setns, unshare};
use rustix::mount::{UnmountFlags, mount_bind, unmount};

use crate::support::{disk, on_own_thread};

const PIN_DIR: &str = "/var/run/netns";

/// Returns the path at which a pod's network namespace is pinned.
pub fn pin_path(pod_id: &str) -> PathBuf {
    Path::new(PIN_DIR).join(format!("nacelle-{pod_id}"))
}

/// Creates a network namespace with its loopback interface up, and pins it at `pin`.
///
/// `id_maps` are the texts for `uid_map` and `gid_map`. With them, the namespace belongs to a new
/// user namespace, and keeps that alive.
pub fn create(pin: &Path, id_maps: Option<[String; 2]>) -> Result<()> {
    on_own_thread(|| enter_and_pin(pin, id_maps))
        .with_context(|| format!("create the network namespace {}", pin.display()))
}

/// Moves the calling thread into a new network namespace, and pins that.
fn enter_and_pin(pin: &Path, id_maps: Option<[String; 2]>) -> Result<()> {
    fs::create_dir_all(PIN_DIR)?;
    File::create_new(pin)?;

    match id_maps {
        Some(id_maps) => {
            let process = with_users(id_maps, CloneFlags::CLONE_NEWNET)?;
            let namespace = File::open(process.path("ns/net"))?;
            setns(namespace, CloneFlags::CLONE_NEWNET)?;
        }
        None => unshare(CloneFlags::CLONE_NEWNET)?,
    }

    linux::sys::net::bring_up_loopback().context("bring up lo")?;
    Ok(mount_bind("/proc/thread-self/ns/net", pin)?)
}

/// Starts a placeholder process in a new user namespace with these ID maps. The process also gets
/// new namespaces of the `others` kinds, which the user namespace owns.
pub fn with_users(id_maps: [String; 2], others: CloneFlags) -> Result<Placeholder> {
    let process = Placeholder::spawn(CloneFlags::CLONE_NEWUSER | others)
        .context("create a user namespace")?;
    for (file, map) in ["uid_map", "gid_map"].into_iter().zip(id_maps) {
        fs::write(process.path(file), &map)
            .with_context(|| format!("set its {file} to {map:?}"))?;
    }
    Ok(process)
}

/// Returns whether a namespace is pinned at `pin`. It is not after a reboot, or if only the file
/// under the mount is left.
pub fn exists(pin: &Path) -> bool {
    nix::sys::statfs::statfs(pin)
        .is_ok_and(|found| found.filesystem_type() == nix::sys::statfs::NSFS_MAGIC)
}

/// Removes a pin, if it is there. Unlinking the file also detaches the copies of the pin that other
/// mount namespaces have.
pub fn remove(pin: &Path) -> Result<()> {
    while unmount(pin, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {}
    disk::remove_file(pin)
}
