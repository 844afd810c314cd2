//! Sets up the holder's mount namespace. It shows the host's files, but is writable where CNI
//! plugins and iptables insist on writing.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use linux::mounts::{self, Options};
use linux::paths::{self, Kind};
use rustix::mount::{MountPropagationFlags as Propagation, mount_bind, mount_change};

use crate::support::disk;

/// A file that exists once the namespace is fully set up.
const READY_MARKER: &str = "/run/.nacelle-rootless";
const CNI_STATE: &str = "/var/lib/cni";

/// Sets up the current mount namespace, unless an earlier daemon has done so.
pub fn prepare(root: &Path) -> Result<()> {
    if Path::new(READY_MARKER).exists() {
        return Ok(());
    }

    // The host's new mounts keep arriving here.
    mount_change("/", Propagation::DOWNSTREAM | Propagation::REC)?;
    if !Path::new(CNI_STATE).is_dir() {
        make_writable("/var/lib", &[])?;
        fs::create_dir(CNI_STATE)?;
    }

    let leases = root.join("cni");
    disk::create_private_dir(&leases)?;
    mount_bind(&leases, CNI_STATE).with_context(|| format!("mount {CNI_STATE}"))?;
    make_writable("/run", &["netns", "cni", "xtables.lock"])?;

    // Mounts made here reach the pods that ask for them.
    mount_change("/", Propagation::SHARED | Propagation::REC)?;
    Ok(fs::write(READY_MARKER, "")?)
}

/// Covers `dir` with a tmpfs that has all of its entries, except those named in `left_out`.
fn make_writable(dir: &str, left_out: &[&str]) -> Result<()> {
    cover_with_tmpfs(dir, left_out).with_context(|| format!("make {dir} writable"))
}

fn cover_with_tmpfs(dir: &str, left_out: &[&str]) -> Result<()> {
    let mut entries = disk::list(Path::new(dir))?;
    entries.retain(|path| !left_out.contains(&disk::name(path)));
    let saved: Vec<_> = entries.iter().map(|path| save_entry(path)).collect();

    let tmpfs = Options::parse(["mode=755"]).create("tmpfs")?;
    mounts::attach(&tmpfs, paths::open_dir(dir)?)?;

    for (path, saved) in entries.iter().zip(saved) {
        match saved {
            Ok(SavedEntry::Symlink(target)) => std::os::unix::fs::symlink(target, path)?,
            Ok(SavedEntry::Tree(tree)) => {
                let mount_point = paths::ensure(&tmpfs, path.strip_prefix(dir)?, Kind::of(&tree)?)?;
                mounts::attach(&tree, mount_point)?;
            }
            // The entry has just been removed, or this user may not open it.
            Err(_) => {}
        }
    }
    Ok(())
}

/// What is needed to put a directory's entry back after the directory has been covered.
enum SavedEntry {
    /// The target of a symlink.
    Symlink(PathBuf),
    /// A detached copy of the mounts at the entry.
    Tree(OwnedFd),
}

fn save_entry(path: &Path) -> std::io::Result<SavedEntry> {
    if let Ok(target) = fs::read_link(path) {
        return Ok(SavedEntry::Symlink(target));
    }
    let source = paths::resolve(paths::open_dir("/")?, path)?;
    Ok(SavedEntry::Tree(mounts::copy_tree(source)?))
}
