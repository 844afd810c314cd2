//! A CDI device's nodes.

use std::fs::{self, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::{Linux, LinuxDevice, LinuxDeviceType, User};

use super::file::Node;
use crate::bundle::devices;

pub fn add(linux: &mut Linux, asked: &Node, user: &User) -> Result<()> {
    let mut node = describe(asked)?;
    // It is there to be used, so it is the app's user's unless the vendor says otherwise.
    node.set_uid(asked.uid.or(Some(user.uid())))
        .set_gid(asked.gid.or(Some(user.gid())));
    if matches!(node.typ(), LinuxDeviceType::B | LinuxDeviceType::C) && asked.permissions != "none"
    {
        let rules = linux
            .resources_mut()
            .get_or_insert_default()
            .devices_mut()
            .get_or_insert_default();
        rules.push(devices::allow(&node, &asked.permissions));
    }
    let nodes = linux.devices_mut().get_or_insert_default();
    nodes.retain(|earlier| earlier.path() != node.path());
    nodes.push(node);
    Ok(())
}

/// What the spec leaves out is as on the host's node. That need not exist if the spec gives a type and a number.
fn describe(asked: &Node) -> Result<LinuxDevice> {
    let host_path = if asked.host_path.is_empty() {
        &asked.path
    } else {
        &asked.host_path
    };
    let mut node = LinuxDevice::default();
    node.set_path(asked.path.as_str().into())
        .set_major(asked.major)
        .set_minor(asked.minor);

    let asked_kind = match asked.kind.as_str() {
        "b" => Some(LinuxDeviceType::B),
        "c" => Some(LinuxDeviceType::C),
        "u" => Some(LinuxDeviceType::U),
        "p" => Some(LinuxDeviceType::P),
        _ => None,
    };
    let on_host = if let Some(kind) =
        asked_kind.filter(|kind| asked.major != 0 || *kind == LinuxDeviceType::P)
    {
        node.set_typ(kind);
        fs::symlink_metadata(host_path)
            .ok()
            .filter(|metadata| kind_of(metadata).is_some())
    } else {
        let metadata = fs::metadata(host_path).with_context(|| format!("find {host_path}"))?;
        let kind = kind_of(&metadata).with_context(|| format!("{host_path} is no device"))?;
        ensure!(
            asked_kind.is_none_or(|asked| asked == kind),
            "{host_path} is not of the type {}",
            asked.kind
        );
        node.set_typ(kind);
        if asked.major == 0 {
            node.set_major(rustix::fs::major(metadata.rdev()).into());
            node.set_minor(rustix::fs::minor(metadata.rdev()).into());
        }
        Some(metadata)
    };
    let mode = asked.file_mode.or(on_host.map(|metadata| metadata.mode()));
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
