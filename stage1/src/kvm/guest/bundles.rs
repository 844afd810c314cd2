//! Completes an app's bundle with what the guest itself provides, and lets go of it afterwards.
//!
//! The host's bundle is read-only, so such an app gets a second one with a spec of its own.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use linux::mounts::{self, Options};
use linux::paths::{self, Kind};
use oci_spec::runtime::Spec;
use protocol::error::warn;
use protocol::{App, bundle, oci};
use rustix::mount::{UnmountFlags, unmount};

use super::disks::Disks;
use super::{SHARE, memory_volumes};
use crate::kvm::messages::{MemoryVolume, Start};

const OWN_BUNDLES: &str = "/bundles";

/// Returns the app to give the engine. Call [`release`] even if this fails.
pub fn complete(start: Start, disks: &mut Disks) -> Result<App> {
    let mut app = start.app.unwrap_or_default();
    if start.memory_volumes.is_empty() && start.disks.is_empty() {
        return Ok(app);
    }

    let mut spec = oci::load(&app)?;
    let dir = create_own_bundle(&app).context("create the app's bundle in the guest")?;
    for volume in &start.memory_volumes {
        add_memory_volume(&mut spec, volume, &dir)?;
    }
    disks.add(&app.id, &start.disks, &mut spec, &dir)?;
    fs::write(dir.join(bundle::CONFIG), serde_json::to_vec(&spec)?)
        .context("write the app's spec in the guest")?;
    app.bundle = dir.to_string_lossy().into_owned();
    Ok(app)
}

/// Creates a tmpfs, so that one unmount removes the bundle and cannot harm a volume in it.
fn create_own_bundle(app: &App) -> std::io::Result<PathBuf> {
    let dir = Path::new(OWN_BUNDLES).join(&app.id);
    fs::create_dir_all(&dir)?;
    mounts::attach(
        Options::parse(["mode=755"]).create("tmpfs")?,
        paths::open_dir(&dir)?,
    )?;
    let root = paths::open_dir(Path::new(&app.bundle).join(bundle::ROOTFS))?;
    fs::create_dir(dir.join(bundle::ROOTFS))?;
    mounts::attach(
        mounts::copy_tree(root)?,
        paths::open_dir(dir.join(bundle::ROOTFS))?,
    )?;
    Ok(dir)
}

/// Mounts a volume in the bundle `dir`, and has the spec take it from there.
fn add_memory_volume(spec: &mut Spec, volume: &MemoryVolume, dir: &Path) -> Result<()> {
    let mut spec_mounts = spec.mounts_mut().iter_mut().flatten();
    let mount = spec_mounts
        .nth(volume.mount_index.try_into()?)
        .context("the app's spec lacks a volume")?;
    let name = PathBuf::from(format!("volume-{}", volume.mount_index));

    let action = || format!("prepare the volume for {}", mount.destination().display());
    let tree = memory_volumes::open(volume).with_context(action)?;
    let target = paths::ensure(paths::open_dir(dir)?, &name, Kind::of(&tree)?)?;
    mounts::attach(tree, target).with_context(action)?;
    mount.set_source(Some(dir.join(name)));
    Ok(())
}

/// Lets go of an app's disks and bundles, and drops the cached names. The host's file server keeps a
/// volume busy for as long as the guest has any of its names cached.
pub fn release(app_id: &str, disks: &mut Disks) {
    disks.release(app_id);

    // Most apps have no bundle of the guest's own.
    let own = Path::new(OWN_BUNDLES).join(app_id);
    let _ = unmount(&own, UnmountFlags::DETACH);
    let _ = fs::remove_dir(own);

    let _ = unmount(Path::new(SHARE).join(app_id), UnmountFlags::DETACH);
    // Writing 2 drops names and inodes. Writing 4 first keeps the kernel from logging that.
    for command in ["4", "2"] {
        let written = fs::write("/proc/sys/vm/drop_caches", command);
        if let Err(error) = written.context("drop the caches") {
            warn(&error);
        }
    }
}
