//! Adds a CDI device's mounts, and sorts them among the app's other mounts.

use std::path::Path;

use anyhow::{Context, Result};
use oci_spec::runtime::Mount;
use protocol::oci::is_bind;

use super::file;

/// Appends a mount, and removes any earlier one with the same destination.
pub fn add(
    mounts: &mut Vec<Mount>,
    requested: &file::Mount,
    has_user_namespace: bool,
) -> Result<()> {
    let destination = linux::paths::clean(Path::new(&requested.container_path));
    let kind = if requested.kind.is_empty() {
        "bind"
    } else {
        &requested.kind
    };
    let mut mount = Mount::default();
    mount
        .set_destination(Path::new("/").join(destination))
        .set_source(Some(requested.host_path.as_str().into()))
        .set_options(Some(requested.options.clone()))
        .set_typ(Some(kind.into()));

    if is_bind(&mount) {
        // The source must exist. A missing one would be made as an empty directory, as for a
        // volume.
        std::fs::metadata(&requested.host_path)
            .with_context(|| format!("find {}", requested.host_path))?;
        // A stage1 looks for a relative source from the root directory.
        mount.set_source(Some(Path::new("/").join(&requested.host_path)));
        if has_user_namespace {
            let options = mount.options_mut().get_or_insert_default();
            options.push("idmap".into());
        }
    }

    mounts.retain(|earlier| earlier.destination() != mount.destination());
    mounts.push(mount);
    Ok(())
}

/// Sorts all of an app's mounts by depth, as the CDI library does.
///
/// The exception is that a kernel filesystem stays before a volume that covers it. Otherwise it
/// would be mounted inside that volume, and from there it could propagate to the host.
pub fn sort(mounts: &mut Vec<Mount>) {
    let mut ranked = Vec::new();
    for (index, mount) in mounts.iter().enumerate() {
        let mut rank = depth(mount);
        if is_kernel_filesystem(mount) {
            for later in &mounts[index..] {
                if is_bind(later) && mount.destination().starts_with(later.destination()) {
                    rank = rank.min(depth(later));
                }
            }
        }
        ranked.push((rank, mount.clone()));
    }

    ranked.sort_by_key(|(rank, _)| *rank);
    *mounts = ranked.into_iter().map(|(_, mount)| mount).collect();
}

/// Returns whether this is one of the filesystems that every app has, rather than a tmpfs for data.
fn is_kernel_filesystem(mount: &Mount) -> bool {
    let is_below = |top| mount.destination().starts_with(top);
    !is_bind(mount) && ["/proc", "/dev", "/sys"].into_iter().any(is_below)
}

/// Returns the number of slashes in the destination, so `/` is as deep as `/dev`.
fn depth(mount: &Mount) -> usize {
    mount.destination().iter().skip(1).count().max(1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bundle::base::mounts::mount;

    fn sorted(volumes: &[&str]) -> String {
        let kernels = ["/proc", "/dev", "/dev/pts", "/sys", "/sys/fs/cgroup"]
            .map(|path| mount(path, "tmpfs", "", &[]));
        let mut mounts = Vec::from(kernels);
        mounts.extend(volumes.iter().map(|path| mount(path, "bind", "", &[])));
        sort(&mut mounts);
        mounts
            .iter()
            .map(|mount| mount.destination().display().to_string())
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[test]
    fn a_tmpfs_for_data_goes_inside_a_later_volume() {
        let mut mounts = vec![
            mount("/data/tmp", "tmpfs", "", &[]),
            mount("/data", "bind", "", &[]),
        ];
        sort(&mut mounts);
        assert_eq!(mounts[0].destination(), Path::new("/data"));
    }

    #[test]
    fn a_kernel_filesystem_never_moves_into_a_volume() {
        assert_eq!(
            sorted(&["/a/b", "/a"]),
            "/proc /dev /sys /a /dev/pts /a/b /sys/fs/cgroup"
        );
        assert_eq!(
            sorted(&["/sys/fs", "/a"]),
            "/proc /dev /sys /a /dev/pts /sys/fs/cgroup /sys/fs"
        );
        assert_eq!(sorted(&["/"]), "/proc /dev /dev/pts /sys /sys/fs/cgroup /");
    }
}
