//! Takes finished mounts into a pod's user namespace.
//!
//! The kernel locks a mount's flags only when it copies the mount into a less privileged namespace.
//! So the mounts are attached first, and picked up again inside. Then not even CAP_SYS_ADMIN can
//! make a read-only volume writable.

use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
use linux::mounts::{self, Options};
use linux::paths::{self, Kind, open_dir};
use linux::users::UserNamespace;
use nix::sched::{CloneFlags, unshare};

use super::pod_mounts::{HANDOVER, ROOT};

/// Moves the caller into `users` and a new mount namespace, and replaces each descriptor with its
/// locked copy. `root` is attached and the others are detached, both before and afterwards.
pub fn enter<'a>(
    users: &UserNamespace,
    root: &mut OwnedFd,
    detached: impl Iterator<Item = &'a mut OwnedFd>,
) -> Result<()> {
    let mut trees: Vec<_> = detached.collect();
    let holding_dir = Options::parse([]).create("tmpfs")?;
    mounts::attach(&holding_dir, open_dir(HANDOVER)?)?;
    for (index, tree) in trees.iter().enumerate() {
        let name = index.to_string();
        let target = paths::ensure(&holding_dir, Path::new(&name), Kind::of(tree)?)?;
        mounts::attach(tree, target)?;
    }

    users.enter()?;
    unshare(CloneFlags::CLONE_NEWNS).context("create the app's mount namespace")?;

    let holding_dir = open_dir(HANDOVER)?;
    for (index, tree) in trees.iter_mut().enumerate() {
        let attached = paths::resolve(&holding_dir, Path::new(&index.to_string()))?;
        **tree = mounts::copy_tree(attached)?;
    }

    // The root is copied too. A mount that came with the namespace is locked in its place, and
    // could not become the root.
    *root = mounts::copy_tree(open_dir(ROOT)?)?;
    Ok(mounts::attach(&*root, open_dir(ROOT)?)?)
}
