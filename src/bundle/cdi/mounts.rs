//! A CDI device's mounts, and their place among the app's others.

use std::path::Path;

use anyhow::{Context, Result};
use oci_spec::runtime::Mount;

use super::file;

pub fn add(mounts: &mut Vec<Mount>, asked: &file::Mount, has_user_namespace: bool) -> Result<()> {
    let mut mount = Mount::default();
    mount.set_destination(
        Path::new("/").join(linux::paths::clean(Path::new(&asked.container_path))),
    );
    mount
        .set_source(Some(asked.host_path.as_str().into()))
        .set_options(Some(asked.options.clone()));
    mount.set_typ(Some(
        if asked.kind.is_empty() {
            "bind"
        } else {
            &asked.kind
        }
        .into(),
    ));
    if is_bind(&mount) {
        // As a volume, a missing one would become an empty directory.
        std::fs::metadata(&asked.host_path).with_context(|| format!("find {}", asked.host_path))?;
        if has_user_namespace {
            mount
                .options_mut()
                .get_or_insert_default()
                .push("idmap".into());
        }
    }
    mounts.retain(|earlier| earlier.destination() != mount.destination());
    mounts.push(mount);
    Ok(())
}

/// The CDI library sorts all of an app's mounts by depth. We do too, but a kernel filesystem stays before a volume that
/// covers it. Otherwise it would be mounted inside that volume, and from there it could propagate to the host.
pub fn sort(mounts: &mut Vec<Mount>) {
    let mut ranked = Vec::new();
    for (place, mount) in mounts.iter().enumerate() {
        let mut rank = depth(mount);
        if !is_bind(mount) {
            let volumes = mounts[place..].iter().filter(|later| is_bind(later));
            for covering in
                volumes.filter(|volume| mount.destination().starts_with(volume.destination()))
            {
                rank = rank.min(depth(covering));
            }
        }
        ranked.push((rank, mount.clone()));
    }
    ranked.sort_by_key(|(rank, _)| *rank);
    *mounts = ranked.into_iter().map(|(_, mount)| mount).collect();
}

/// The number of slashes in the destination, so `/` counts as much as `/dev`.
fn depth(mount: &Mount) -> usize {
    mount.destination().iter().skip(1).count().max(1)
}

fn is_bind(mount: &Mount) -> bool {
    mount.typ().as_deref() == Some("bind")
        || mount
            .options()
            .iter()
            .flatten()
            .any(|word| word == "bind" || word == "rbind")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bundle::mounts::mount;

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
