//! Paths of the host that an app mounts.

use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
use linux::mount_table;
use linux::mounts::{self, Options};
use linux::users::{UserNamespace, idmap};
use oci_spec::runtime::Mount;
use protocol::bail_with_code;
use protocol::error::{Code, ContextWithCode};
use rustix::fs::{AtFlags, Mode, OFlags, StatxFlags, statx};
use rustix::io::Errno;
use rustix::mount::MountPropagationFlags as Propagation;

pub fn is_bind(mount: &Mount) -> bool {
    mount.typ().as_deref() == Some("bind")
        || mount
            .options()
            .iter()
            .flatten()
            .any(|word| word == "bind" || word == "rbind")
}

/// A detached copy of the mounts at `path`. A missing path becomes a directory, as untyped hostPath volumes expect.
pub fn open(
    path: &Path,
    options: &Options<'_>,
    users: Option<&UserNamespace>,
    step: impl Fn(&str),
) -> Result<OwnedFd> {
    let action = format!("open the volume {}", path.display());
    step(&action);
    let find = || rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    let source = match find() {
        Err(Errno::NOENT) => std::fs::create_dir_all(path).and_then(|()| Ok(find()?)),
        found => found.map_err(Into::into),
    };
    let source = source.context_with_code(Code::InvalidArgument, || action.clone())?;
    let tree = copy(&source, options).context(action)?;
    let mapped = users
        .filter(|_| options.idmap)
        .map(|users| idmap(&tree, users))
        .transpose();
    mapped.context_with_code(Code::FailedPrecondition, || {
        format!(
            "map the IDs of the volume {}, whose filesystem may not support that",
            path.display()
        )
    })?;
    Ok(tree)
}

fn copy(source: &OwnedFd, options: &Options<'_>) -> Result<OwnedFd> {
    if let Some(word) = options.data.first() {
        bail_with_code!(InvalidArgument, "{word:?} is not an option of a bind mount");
    }
    check_propagation(source, options.propagation)?;
    let tree = mounts::copy_tree(source)?;
    options.apply(&tree)?;
    Ok(tree)
}

/// The kernel would accept a source that cannot propagate, and then nothing would.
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
