//! The host's devices that an app gets, and the rules that deny it all others.

use std::fs::{self, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::Result;
use oci_spec::runtime::{LinuxDevice, LinuxDeviceCgroup, LinuxDeviceType};
use protocol::bail_with_code;
use protocol::error::{Code, ContextWithCode};

use super::Policy;
use crate::request::{AppConfig, Device, Security};

/// null, zero, full, random, urandom, tty, ptmx, the terminals of the app's own devpts, and tun. VPN images make their own
/// node for tun, which does nothing without NET_ADMIN.
const HARMLESS: [(i64, Option<i64>); 9] = [
    (1, Some(3)),
    (1, Some(5)),
    (1, Some(7)),
    (1, Some(8)),
    (1, Some(9)),
    (5, Some(0)),
    (5, Some(2)),
    (136, None),
    (10, Some(200)),
];

/// Each app has its own of the first six. The rest are other programs' private copies.
const NOT_THE_HOSTS: [&str; 9] = [
    "pts",
    "shm",
    "mqueue",
    "fd",
    "ptmx",
    "console",
    ".lxc",
    ".lxd-mounts",
    ".udev",
];

pub fn build(
    app: &AppConfig,
    on_host: bool,
    policy: &Policy,
) -> Result<(Vec<LinuxDevice>, Vec<LinuxDeviceCgroup>)> {
    let mut rules = vec![rule(false, None, None, None, "rwm")];
    // Making a node is harmless, as opening it is what is checked; package managers do it.
    rules.extend(
        [LinuxDeviceType::C, LinuxDeviceType::B]
            .map(|kind| rule(true, Some(kind), None, None, "m")),
    );
    rules.extend(
        HARMLESS
            .map(|(major, minor)| rule(true, Some(LinuxDeviceType::C), Some(major), minor, "rwm")),
    );

    let mut nodes = Vec::new();
    for device in &app.devices {
        let found = requested(device).context_with_code(Code::InvalidArgument, || {
            format!("add the device {}", device.host_path)
        })?;
        rules.extend(found.iter().map(|node| allow(node, &device.permissions)));
        nodes.extend(found);
    }
    if policy.devices_belong_to_app {
        nodes
            .iter_mut()
            .for_each(|node| give_to_app(node, &app.security));
    }
    if app.security.privileged {
        nodes.extend(on_host.then(of_host).into_iter().flatten());
        rules = vec![allow_all()];
    }
    Ok((nodes, rules))
}

/// Only numbers in the request count, and not root's: the host's group may be what lets the app in.
fn give_to_app(node: &mut LinuxDevice, security: &Security) {
    let uid = security
        .user
        .as_ref()
        .and_then(|user| user.parse::<u32>().ok());
    if let Some(uid @ 1..) = uid {
        node.set_uid(Some(uid));
    }
    if let Some(gid @ 1..) = security.group {
        node.set_gid(Some(gid));
    }
}

pub(super) fn of_host() -> Vec<LinuxDevice> {
    below(Path::new("/dev"), Path::new("/dev"))
}

pub(super) fn allow_all() -> LinuxDeviceCgroup {
    rule(true, None, None, None, "rwm")
}

fn requested(
    Device {
        destination,
        host_path,
        permissions,
    }: &Device,
) -> Result<Vec<LinuxDevice>> {
    if !permissions.chars().all(|letter| "rwm".contains(letter)) {
        bail_with_code!(
            InvalidArgument,
            "its permissions {permissions:?} must be some of r, w and m"
        );
    }
    let destination = Path::new("/").join(if destination.is_empty() {
        host_path
    } else {
        destination
    });
    let metadata = fs::metadata(host_path)?;
    if metadata.is_dir() {
        return Ok(below(Path::new(host_path), &destination));
    }
    match node(destination, &metadata) {
        Some(node) => Ok(vec![node]),
        None => bail_with_code!(InvalidArgument, "it is no device"),
    }
}

/// Devices come and go while we look, so what cannot be read is passed over.
fn below(host_dir: &Path, destination: &Path) -> Vec<LinuxDevice> {
    let mut found = Vec::new();
    for entry in fs::read_dir(host_dir).into_iter().flatten().flatten() {
        let (name, Ok(metadata)) = (entry.file_name(), entry.metadata()) else {
            continue;
        };
        if host_dir == Path::new("/dev") && NOT_THE_HOSTS.iter().any(|skipped| name == *skipped) {
            continue;
        }
        if metadata.is_dir() {
            found.extend(below(&entry.path(), &destination.join(name)));
        } else if name.to_str().is_some() {
            found.extend(node(destination.join(name), &metadata));
        }
    }
    found
}

pub(super) fn node(path: PathBuf, metadata: &Metadata) -> Option<LinuxDevice> {
    let kind = match metadata.file_type() {
        kind if kind.is_block_device() => LinuxDeviceType::B,
        kind if kind.is_char_device() => LinuxDeviceType::C,
        _ => return None,
    };
    let mut node = LinuxDevice::default();
    node.set_path(path)
        .set_typ(kind)
        .set_file_mode(Some(metadata.mode() & 0o777));
    node.set_major(rustix::fs::major(metadata.rdev()).into())
        .set_minor(rustix::fs::minor(metadata.rdev()).into());
    node.set_uid(Some(metadata.uid()))
        .set_gid(Some(metadata.gid()));
    Some(node)
}

pub(super) fn allow(node: &LinuxDevice, permissions: &str) -> LinuxDeviceCgroup {
    let access = if permissions.is_empty() {
        "rwm"
    } else {
        permissions
    };
    rule(
        true,
        Some(node.typ()),
        Some(node.major()),
        Some(node.minor()),
        access,
    )
}

fn rule(
    allow: bool,
    kind: Option<LinuxDeviceType>,
    major: Option<i64>,
    minor: Option<i64>,
    access: &str,
) -> LinuxDeviceCgroup {
    let mut rule = LinuxDeviceCgroup::default();
    rule.set_allow(allow)
        .set_typ(kind)
        .set_major(major)
        .set_minor(minor)
        .set_access(Some(access.into()));
    rule
}
