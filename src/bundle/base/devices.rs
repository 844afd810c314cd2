//! Lists the host's devices that an app gets, and the cgroup rules that deny it all others.

use std::fs::{self, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::Result;
use oci_spec::runtime::{LinuxDevice, LinuxDeviceCgroup, LinuxDeviceType};
use protocol::bail_with_code;
use protocol::error::{Code, ContextWithCode};

use crate::bundle::Policy;
use crate::request::{AppConfig, Device, Security};

/// The major and minor numbers of the character devices that every app may use.
const ALWAYS_ALLOWED: [(i64, Option<i64>); 9] = [
    (1, Some(3)),    // null
    (1, Some(5)),    // zero
    (1, Some(7)),    // full
    (1, Some(8)),    // random
    (1, Some(9)),    // urandom
    (5, Some(0)),    // tty
    (5, Some(2)),    // ptmx
    (136, None),     // the terminals of the app's own devpts
    (10, Some(200)), // tun: VPN images make their own node, which does nothing without NET_ADMIN
];

/// The entries of the host's `/dev` that no app gets. Each app has its own of the first six, and
/// the rest are other programs' private copies.
const SKIPPED_IN_DEV: [&str; 9] = [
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

/// Returns the app's device nodes and its cgroup rules. `on_host` says whether the app runs on the
/// host's kernel.
pub fn build(
    app: &AppConfig,
    on_host: bool,
    policy: &Policy,
) -> Result<(Vec<LinuxDevice>, Vec<LinuxDeviceCgroup>)> {
    let mut rules = default_rules();
    let mut nodes = Vec::new();
    for device in &app.devices {
        let found = requested_nodes(device).context_with_code(Code::InvalidArgument, || {
            format!("add the device {}", device.host_path)
        })?;
        rules.extend(found.iter().map(|node| allow(node, &device.permissions)));
        nodes.extend(found);
    }

    if policy.devices_belong_to_app {
        for node in &mut nodes {
            set_owner(node, &app.security);
        }
    }

    if app.security.privileged {
        if on_host {
            nodes.extend(host_nodes());
        }
        rules = vec![allow_all()];
    }
    Ok((nodes, rules))
}

fn default_rules() -> Vec<LinuxDeviceCgroup> {
    let deny_all = rule(false, None, None, None, "rwm");
    let mut rules = vec![deny_all];

    // An app may make any node, as package managers do. That is harmless, because opening the node
    // is checked.
    for kind in [LinuxDeviceType::C, LinuxDeviceType::B] {
        rules.push(rule(true, Some(kind), None, None, "m"));
    }
    for (major, minor) in ALWAYS_ALLOWED {
        rules.push(rule(
            true,
            Some(LinuxDeviceType::C),
            Some(major),
            minor,
            "rwm",
        ));
    }
    rules
}

/// Gives a node to the user and group that the request names by number. Root's IDs are not applied,
/// because the node's group on the host may be what gives the app access.
fn set_owner(node: &mut LinuxDevice, security: &Security) {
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

/// Returns the nodes in the host's `/dev`.
pub fn host_nodes() -> Vec<LinuxDevice> {
    nodes_below(Path::new("/dev"), Path::new("/dev"))
}

/// Returns a rule that allows any access to any device.
pub fn allow_all() -> LinuxDeviceCgroup {
    rule(true, None, None, None, "rwm")
}

/// Returns the node that a request names, or all nodes below it if it is a directory.
fn requested_nodes(device: &Device) -> Result<Vec<LinuxDevice>> {
    let Device {
        destination,
        host_path,
        permissions,
    } = device;
    if !permissions.chars().all(|letter| "rwm".contains(letter)) {
        bail_with_code!(
            InvalidArgument,
            "its permissions {permissions:?} must be some of r, w and m"
        );
    }

    let destination = if destination.is_empty() {
        host_path
    } else {
        destination
    };
    let destination = Path::new("/").join(destination);

    let metadata = fs::metadata(host_path)?;
    if metadata.is_dir() {
        return Ok(nodes_below(Path::new(host_path), &destination));
    }
    match node(destination, &metadata) {
        Some(node) => Ok(vec![node]),
        None => bail_with_code!(InvalidArgument, "it is no device"),
    }
}

/// Returns the nodes in a tree of the host, with their paths moved to `destination`. What cannot be
/// read is skipped, because devices may come and go meanwhile.
fn nodes_below(host_dir: &Path, destination: &Path) -> Vec<LinuxDevice> {
    let Ok(entries) = fs::read_dir(host_dir) else {
        return Vec::new();
    };

    let mut found = Vec::new();
    for entry in entries.flatten() {
        let name = entry.file_name();
        let Ok(metadata) = entry.metadata() else {
            continue;
        };
        if host_dir == Path::new("/dev") && SKIPPED_IN_DEV.iter().any(|skipped| name == *skipped) {
            continue;
        }
        if metadata.is_dir() {
            found.extend(nodes_below(&entry.path(), &destination.join(name)));
        } else if name.to_str().is_some() {
            found.extend(node(destination.join(name), &metadata));
        }
    }
    found
}

/// Describes a node at `path` that is like the host's, or returns `None` if that is no device.
pub fn node(path: PathBuf, metadata: &Metadata) -> Option<LinuxDevice> {
    let kind = match metadata.file_type() {
        kind if kind.is_block_device() => LinuxDeviceType::B,
        kind if kind.is_char_device() => LinuxDeviceType::C,
        _ => return None,
    };

    let mut node = LinuxDevice::default();
    node.set_path(path)
        .set_typ(kind)
        .set_file_mode(Some(metadata.mode() & 0o777))
        .set_major(rustix::fs::major(metadata.rdev()).into())
        .set_minor(rustix::fs::minor(metadata.rdev()).into())
        .set_uid(Some(metadata.uid()))
        .set_gid(Some(metadata.gid()));
    Some(node)
}

/// Returns a rule that allows access to one node. Empty `permissions` allow any access.
pub fn allow(node: &LinuxDevice, permissions: &str) -> LinuxDeviceCgroup {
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
