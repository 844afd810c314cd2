//! Opens the paths of the host that an app mounts.

use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
use linux::mount_table;
use linux::mounts::{self, Options};
use linux::users::{UserNamespace, idmap};
use protocol::bail_with_code;
use protocol::error::{Code, ContextWithCode};
use rustix::fs::{AtFlags, Mode, OFlags, StatxFlags, statx};
use rustix::io::Errno;
use rustix::mount::MountPropagationFlags as Propagation;

/// Returns a detached copy of the mounts at `path`, with `options` applied.
pub fn open(
    path: &Path,
    options: &Options<'_>,
    users: Option<&UserNamespace>,
    step: impl Fn(&str),
) -> Result<OwnedFd> {
    let action = format!("open the volume {}", path.display());
    step(&action);
    let source =
        open_or_create(path).context_with_code(Code::InvalidArgument, || action.clone())?;
    let tree = copy(&source, options).context(action)?;

    if options.idmap
        && let Some(users) = users
    {
        idmap(&tree, users).context_with_code(Code::FailedPrecondition, || {
            format!(
                "map the IDs of the volume {}, whose filesystem may not support that",
                path.display()
            )
        })?;
    }
    Ok(tree)
}

/// Opens a handle on `path`. A missing path becomes a directory, as untyped hostPath volumes
/// expect.
fn open_or_create(path: &Path) -> std::io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    match rustix::fs::open(path, flags, Mode::empty()) {
        Err(Errno::NOENT) => {
            // Nothing may be created where the mount would then be refused.
            if let Some(existing) = path.ancestors().find(|above| above.exists()) {
                copy_tree(&linux::paths::open_dir(existing)?)?;
            }
            std::fs::create_dir_all(path)?;
            Ok(rustix::fs::open(path, flags, Mode::empty())?)
        }
        opened => Ok(opened?),
    }
}

fn copy_tree(source: &OwnedFd) -> std::io::Result<OwnedFd> {
    mounts::copy_tree(source).map_err(|error| match Errno::from_io_error(&error) {
        Some(Errno::INVAL) => {
            std::io::Error::other("it is in another mount namespace, or is unbindable")
        }
        _ => error,
    })
}

fn copy(source: &OwnedFd, options: &Options<'_>) -> Result<OwnedFd> {
    if let Some(word) = options.data.first() {
        bail_with_code!(InvalidArgument, "{word:?} is not an option of a bind mount");
    }
    check_propagation(source, options.propagation)?;
    let tree = copy_tree(source)?;
    options.apply(&tree)?;
    Ok(tree)
}

/// Fails if `source` is on a mount that cannot propagate as `wanted`. The kernel would accept such
/// a source, and then propagate nothing.
fn check_propagation(source: &OwnedFd, wanted: Propagation) -> Result<()> {
    let (tags, needed): (&[&str], _) = match wanted {
        Propagation::SHARED => (&["shared:"], "a shared"),
        Propagation::DOWNSTREAM => (&["shared:", "master:"], "a shared or slave"),
        _ => return Ok(()),
    };

    let id = statx(source, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?.stx_mnt_id;
    let mut fields = mount_table::read()?
        .into_iter()
        .filter(|mount| mount.id == id)
        .flat_map(|mount| mount.propagation);
    if !fields.any(|field| tags.iter().any(|tag| field.starts_with(tag))) {
        bail_with_code!(
            FailedPrecondition,
            "its propagation needs it to be on {needed} mount"
        );
    }
    Ok(())
}
