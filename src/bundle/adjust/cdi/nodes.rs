//! Adds a CDI device's nodes to an app's spec.

use std::fs::{self, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::{Linux, LinuxDevice, LinuxDeviceType, User};

use super::file::Node;
use crate::bundle::base::devices;

/// Adds a node in place of any with the same path, and a cgroup rule that allows its use.
pub fn add(linux: &mut Linux, requested: &Node, user: &User) -> Result<()> {
    let mut node = describe(requested)?;
    // The node belongs to the app's user, so that the app can use it, unless the vendor names an
    // owner.
    node.set_uid(Some(requested.uid.unwrap_or(user.uid())))
        .set_gid(Some(requested.gid.unwrap_or(user.gid())));

    let is_block_or_char = matches!(node.typ(), LinuxDeviceType::B | LinuxDeviceType::C);
    if is_block_or_char && requested.permissions != "none" {
        let rules = linux
            .resources_mut()
            .get_or_insert_default()
            .devices_mut()
            .get_or_insert_default();
        rules.push(devices::allow(&node, &requested.permissions));
    }

    let nodes = linux.devices_mut().get_or_insert_default();
    nodes.retain(|earlier| earlier.path() != node.path());
    nodes.push(node);
    Ok(())
}

/// Converts a node to the OCI form, and takes what the CDI spec leaves out from the host's node.
/// That node need not exist if the CDI spec gives a type and a number.
fn describe(requested: &Node) -> Result<LinuxDevice> {
    let host_path = if requested.host_path.is_empty() {
        &requested.path
    } else {
        &requested.host_path
    };
    let mut node = LinuxDevice::default();
    node.set_path(Path::new("/").join(&requested.path))
        .set_major(requested.major)
        .set_minor(requested.minor);

    let requested_kind = match requested.kind.as_str() {
        "b" => Some(LinuxDeviceType::B),
        "c" => Some(LinuxDeviceType::C),
        "u" => Some(LinuxDeviceType::U),
        "p" => Some(LinuxDeviceType::P),
        _ => None,
    };
    let host_metadata = if let Some(kind) = requested_kind
        && (requested.major != 0 || kind == LinuxDeviceType::P)
    {
        node.set_typ(kind);
        fs::symlink_metadata(host_path)
            .ok()
            .filter(|metadata| kind_of(metadata).is_some())
    } else {
        let metadata = fs::metadata(host_path).with_context(|| format!("find {host_path}"))?;
        let kind = kind_of(&metadata).with_context(|| format!("{host_path} is no device"))?;
        ensure!(
            requested_kind.is_none_or(|requested| requested == kind),
            "{host_path} is not of the type {}",
            requested.kind
        );
        node.set_typ(kind);
        if requested.major == 0 {
            node.set_major(rustix::fs::major(metadata.rdev()).into());
            node.set_minor(rustix::fs::minor(metadata.rdev()).into());
        }
        Some(metadata)
    };

    let host_mode = host_metadata.map(|metadata| metadata.mode());
    let mode = requested.file_mode.or(host_mode);
    node.set_file_mode(mode.map(|mode| mode & 0o777));
    Ok(node)
}

fn kind_of(metadata: &Metadata) -> Option<LinuxDeviceType> {
    match metadata.file_type() {
        kind if kind.is_block_device() => Some(LinuxDeviceType::B),
        kind if kind.is_char_device() => Some(LinuxDeviceType::C),
        kind if kind.is_fifo() => Some(LinuxDeviceType::P),
        _ => None,
    }
}
