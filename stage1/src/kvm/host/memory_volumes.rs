//! Recognises the volumes that are an emptyDir with `medium: Memory`, which the guest provides
//! itself. CRI does not say what kind a volume is, so this goes by where kubelet has mounted it.
//!
//! Secrets and projected volumes are tmpfs too, but kubelet writes their files, and mounts them
//! under other names.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use linux::mount_table::Entry;
use oci_spec::runtime::Mount;
use protocol::oci;

use crate::kvm::messages::MemoryVolume;

/// The directory in which kubelet keeps a pod's emptyDirs.
const EMPTY_DIRS: &str = "volumes/kubernetes.io~empty-dir";

/// Describes the mount at `index` in a spec, if it is of a memory emptyDir or of a part of one.
pub fn describe(index: usize, mount: &Mount, table: &[Entry]) -> Result<Option<MemoryVolume>> {
    let Some(source) = mount.source().as_ref().filter(|_| oci::is_bind(mount)) else {
        return Ok(None);
    };
    // kubelet's directory is often a link. A `subPath` is a bind mount of its own.
    let source = source.canonicalize().unwrap_or_else(|_| source.clone());
    let Some(part) = table.iter().rfind(|entry| entry.point == source) else {
        return Ok(None);
    };
    let Some(whole) = table
        .iter()
        .find(|entry| entry.device == part.device && is_memory_empty_dir(entry))
    else {
        return Ok(None);
    };

    let options = options_like(&whole.point)
        .with_context(|| format!("inspect the volume {}", whole.point.display()))?;
    Ok(Some(MemoryVolume {
        mount_index: index.try_into()?,
        name: whole.device.clone(),
        options,
        sub_path: part.root.as_os_str().as_bytes().into(),
    }))
}

fn is_memory_empty_dir(entry: &Entry) -> bool {
    let parent = entry.point.parent();
    entry.filesystem == "tmpfs" && parent.is_some_and(|dir| dir.ends_with(EMPTY_DIRS))
}

/// Returns the options for a tmpfs like that at `path`. Its size is the volume's `sizeLimit`, and
/// its group and mode come from the pod's `fsGroup`.
fn options_like(path: &Path) -> std::io::Result<String> {
    let top = std::fs::metadata(path)?;
    let space = rustix::fs::statvfs(path)?;
    Ok(format!(
        "size={},mode={:o},uid={},gid={}",
        space.f_blocks * space.f_frsize,
        top.mode() & 0o7777,
        top.uid(),
        top.gid()
    ))
}
