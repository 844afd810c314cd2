//! Keeps the volumes that have names, and outlive the pods that use them.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use linux::inode::{self, Attributes};
use linux::paths::{self, open_subdir};
use parking_lot::Mutex;
use protocol::bail_with_code;
use rustix::fs::{
    AtFlags, CWD, FileType, Gid, Mode, OFlags, chmod, chownat, fstat, mkdirat, openat,
};

use super::{api, requests, volumes};
use crate::image::{Merged, Node};
use crate::services::Services;
use crate::support::{disk, tree};

const MAX_DEPTH: usize = 128;

/// A volume is filled under this name, which no volume can have, and then renamed.
const DRAFT: &str = ".draft";

/// This is held while a volume is made, filled or removed.
static CHANGING: Mutex<()> = Mutex::new(());

fn path_of(services: &Services, name: &str) -> Result<PathBuf> {
    let name = requests::checked_name(name.into())?;
    Ok(services.pods.named_volumes_dir().join(name))
}

/// Returns the directory of a named volume, which is made if need be. This blocks.
pub fn ensure(services: &Services, asked: &api::Volume, image: &str) -> Result<PathBuf> {
    let path = path_of(services, &asked.name)?;
    let _lock = CHANGING.lock();
    make(services, asked, image, &path)
        .with_context(|| format!("make the volume {}", asked.name))?;
    Ok(path)
}

fn make(services: &Services, asked: &api::Volume, image: &str, path: &Path) -> Result<()> {
    disk::create_private_dir(&services.pods.named_volumes_dir())?;
    // A volume that an app has must stay the same directory, so it is never replaced.
    let wants_files =
        asked.seed && disk::list(path)?.is_empty() && users(services, path)?.is_empty();
    if wants_files || !path.exists() {
        let draft = path.with_file_name(DRAFT);
        tree::remove(&draft)?;
        fs::create_dir(&draft)?;
        let opened = fs::File::open(&draft)?;
        let mode = if asked.seed { 0o755 } else { 0o777 };
        fs::set_permissions(&draft, Permissions::from_mode(mode))?;

        let has_files = asked.seed && seed(services, image, &asked.destination, &draft)?;
        if has_files || !path.exists() {
            tree::make_durable(&draft, &opened)?;
            fs::rename(&draft, path)?;
            disk::sync_parent(path)?;
        }
        tree::remove(&draft)?;
    }

    if let Some(group) = asked.group
        && path.metadata()?.gid() != group
    {
        give_to_group(&paths::open_dir(path)?, group, 0)?;
    }
    Ok(())
}

/// Copies the image's directory at `destination` into `draft`. Returns false if it has none.
fn seed(services: &Services, image: &str, destination: &str, draft: &Path) -> Result<bool> {
    let entry = services.images.get(image)?;
    services.images.check_trust(&entry, image)?;
    let root = Merged::root(entry.image.layer_dirs().into_iter())?;
    let Some((Node::Directory(dir), _)) = root.resolve(Path::new(destination))? else {
        return Ok(false);
    };
    copy(&dir, &open_subdir(CWD, draft)?, 0).context("copy the image's files")?;
    Ok(true)
}

/// Bounds a recursion over a tree that an app or an image has made, which could overflow the stack.
fn check_depth(depth: usize) -> io::Result<()> {
    if depth > MAX_DEPTH {
        return Err(io::Error::other(format!(
            "it has directories more than {MAX_DEPTH} deep"
        )));
    }
    Ok(())
}

fn copy(from: &Merged, to: &OwnedFd, depth: usize) -> io::Result<()> {
    check_depth(depth)?;
    for name in from.names()? {
        match from.child(&name)? {
            Some(Node::Directory(dir)) => {
                mkdirat(to, &name, Mode::RWXU)?;
                copy(&dir, &open_subdir(to, &name)?, depth + 1)?;
            }
            Some(Node::Leaf { parent, .. }) => inode::copy(&*parent, to, &name)?,
            None => {}
        }
    }
    match from.top() {
        Some(top) => Attributes::of(top)?.apply(to),
        None => Ok(()),
    }
}

/// Lets a group read and write `file` and all below it, as kubelet does for `fsGroup`. The top
/// comes last, so that it shows whether the work was finished.
fn give_to_group(file: &OwnedFd, group: u32, depth: usize) -> io::Result<()> {
    let mode = fstat(file)?.st_mode;
    let access = match FileType::from_raw_mode(mode) {
        FileType::Directory => {
            check_depth(depth)?;
            let dir = open_subdir(file, ".")?;
            for name in inode::list(&dir)? {
                let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                give_to_group(
                    &openat(&dir, &name, flags, Mode::empty())?,
                    group,
                    depth + 1,
                )?;
            }
            0o2770
        }
        FileType::RegularFile => 0o660,
        _ => return Ok(()),
    };
    chownat(
        file,
        "",
        None,
        Some(Gid::from_raw(group)),
        AtFlags::EMPTY_PATH,
    )?;
    // A program must not become set-group-ID for its new group.
    let mode = (mode & !0o2000) | access;
    Ok(chmod(paths::through_proc(file), Mode::from_raw_mode(mode))?)
}

/// Returns the names of the pods whose apps have the volume at `path`.
fn users(services: &Services, path: &Path) -> Result<Vec<String>> {
    let mut names = BTreeSet::new();
    for app in services.index.apps() {
        let sources = volumes::sources_of(&app)?;
        if sources.iter().any(|source| source.starts_with(path)) {
            names.insert(app.pod.config.name.to_string());
        }
    }
    Ok(names.into_iter().collect())
}

/// Lists and measures the volumes. This blocks.
pub fn list(services: &Services) -> Result<api::VolumeList> {
    let mut volumes = Vec::new();
    for path in disk::list(&services.pods.named_volumes_dir())? {
        if disk::name(&path) != DRAFT && path.is_dir() {
            volumes.push(api::NamedVolume {
                name: disk::name(&path).into(),
                path: disk::to_text(&path),
                size: tree::measure(&path)?.bytes,
                pods: users(services, &path)?,
            });
        }
    }
    Ok(api::VolumeList { volumes })
}

/// Deletes a volume that no app has. This blocks.
pub fn remove(services: &Services, name: &str) -> Result<()> {
    let path = path_of(services, name)?;
    let _lock = CHANGING.lock();
    if !path.exists() {
        bail_with_code!(NotFound, "there is no volume {name:?}");
    }
    let pods = users(services, &path)?;
    if !pods.is_empty() {
        bail_with_code!(
            FailedPrecondition,
            "remove the volume {name}: it is used by {}; remove that first",
            pods.join(", ")
        );
    }
    tree::remove(&path)
}
