//! Finds out whether this node can give pods user namespaces.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::sched::CloneFlags;

use crate::network::namespace;
use crate::request::{IdMap, IdRange};
use crate::support::number;

/// Returns the texts to write to `uid_map` and `gid_map`, in that order.
pub fn id_maps(map: IdMap) -> [String; 2] {
    [map.uids, map.gids].map(|IdRange { host, length }| format!("0 {host} {length}"))
}

/// Tries out what a pod will need, which is a user namespace and an ID-mapped mount of the layers.
/// An error says why pods cannot have them.
pub fn probe(layer_dir: &Path) -> Result<()> {
    ensure!(
        !linux::users::is_rootless(),
        "the daemon is in a user namespace itself, where mounts cannot be mapped"
    );

    let kernel = rustix::system::uname();
    ensure!(
        number::version(&kernel.release().to_string_lossy())[..] >= [5, 19][..],
        "overlayfs takes mapped layers from Linux 5.19"
    );

    let range = IdRange {
        host: 1 << 16,
        length: 1 << 16,
    };
    let maps = id_maps(IdMap {
        uids: range,
        gids: range,
    });
    let process = namespace::with_users(maps, CloneFlags::empty())?;
    let mapped = linux::mounts::copy_private(layer_dir)
        .and_then(|view| linux::users::idmap(&view, File::open(process.path("ns/user"))?));
    mapped.with_context(|| format!("map the IDs of {}", layer_dir.display()))
}
