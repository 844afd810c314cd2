//! Restricts an app's root: applies its read-only paths, its masked paths and a read-only root.

use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
use linux::mounts::{self, Options};
use linux::paths::{self, Kind};
use linux::sys::mount::Change;
use oci_spec::runtime::{Linux, Root, Spec};
use protocol::error::OrAbsent;
use protocol::oci;

use super::devices;

/// Applies the spec's restrictions. This is the last step before the pivot, because nothing can be
/// created in the root afterwards.
pub fn apply(spec: &Spec, root: &OwnedFd) -> Result<()> {
    for path in oci::list(spec, Linux::readonly_paths) {
        make_read_only(root, path).with_context(|| format!("make {path} read-only"))?;
    }

    let mut masker = Masker {
        root,
        directory: None,
        file: None,
    };
    for path in oci::list(spec, Linux::masked_paths) {
        masker.mask(path).with_context(|| format!("mask {path}"))?;
    }

    if spec.root().as_ref().and_then(Root::readonly) == Some(true) {
        Change::read_only()
            .apply(root)
            .context("make the root read-only")?;
    }
    Ok(())
}

/// Makes `path` read-only, if it exists. A writable volume below it stays writable.
fn make_read_only(root: &OwnedFd, path: &str) -> Result<()> {
    let Some(target) = paths::resolve(root, Path::new(path)).or_absent()? else {
        return Ok(());
    };
    let copy = mounts::copy_tree(&target)?;
    Change::read_only().apply(&copy)?;
    Ok(mounts::attach(copy, target)?)
}

/// Hides paths by mounting copies of an empty directory or of `/dev/null` over them. Each of those
/// is made or opened when the first path needs it.
struct Masker<'a> {
    root: &'a OwnedFd,
    /// An empty, read-only directory.
    directory: Option<OwnedFd>,
    /// The app's `/dev/null`.
    file: Option<OwnedFd>,
}

impl Masker<'_> {
    fn mask(&mut self, path: &str) -> Result<()> {
        let Some(target) = paths::resolve(self.root, Path::new(path)).or_absent()? else {
            return Ok(());
        };
        match (Kind::of(&target)?, &self.directory) {
            (Kind::Directory, Some(empty)) => mounts::attach(mounts::copy_tree(empty)?, target)?,
            (Kind::Directory, None) => {
                let empty = Options::parse(["ro", "nosuid", "nodev", "noexec"]).create("tmpfs")?;
                mounts::attach(self.directory.insert(empty), target)?;
            }
            (Kind::File, _) => {
                let null = match self.file.take() {
                    Some(null) => null,
                    None => devices::open_null(self.root)?,
                };
                let cover = mounts::copy_tree(self.file.insert(null))?;
                Options::parse(["rprivate"]).apply(&cover)?;
                mounts::attach(cover, target)?;
            }
        }
        Ok(())
    }
}
