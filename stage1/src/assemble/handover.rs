//! Taking finished mounts into a pod's user namespace.
//!
//! The kernel locks the flags of mounts that are copied into a less privileged namespace, and of no others. So they are
//! attached first and picked up again inside, where not even CAP_SYS_ADMIN then makes a read-only volume writable.

use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
use linux::mounts::{self, Options};
use linux::paths::{self, Kind, open_dir};
use linux::users::UserNamespace;
use nix::sched::{CloneFlags, unshare};

use super::stage::{HANDOVER, ROOT};

/// `root` is attached and `detached` are not, afterwards too. The caller ends up in the user namespace.
pub fn enter<'a>(
    users: &UserNamespace,
    root: &mut OwnedFd,
    detached: impl Iterator<Item = &'a mut OwnedFd>,
) -> Result<()> {
    let mut trees: Vec<_> = detached.collect();
    let shelf = Options::parse([]).create("tmpfs")?;
    mounts::attach(&shelf, open_dir(HANDOVER)?)?;
    for (place, tree) in trees.iter().enumerate() {
        mounts::attach(
            tree,
            paths::ensure(&shelf, Path::new(&place.to_string()), Kind::of(tree)?)?,
        )?;
    }

    users.enter()?;
    unshare(CloneFlags::CLONE_NEWNS).context("create the app's mount namespace")?;
    let shelf = open_dir(HANDOVER)?;
    for (place, tree) in trees.iter_mut().enumerate() {
        **tree = mounts::copy_tree(paths::resolve(&shelf, Path::new(&place.to_string()))?)?;
    }
    // A mount that came with the namespace is locked in its place, and could not become the root.
    *root = mounts::copy_tree(open_dir(ROOT)?)?;
    Ok(mounts::attach(&*root, open_dir(ROOT)?)?)
}
