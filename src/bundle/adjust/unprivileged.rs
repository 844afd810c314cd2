//! Adapts a spec for an app whose root user is not the host's. That is so in a pod with a user
//! namespace, and under a rootless daemon.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use oci_spec::runtime::{LinuxDevice, LinuxNamespaceType, Mount, Spec};
use protocol::{bail_with_code, oci};

use crate::bundle::base::mounts::mount;
use crate::bundle::base::{devices, namespaces};
use crate::bundle::{Builder, Request};
use crate::request::{AppConfig, IdMap, PodConfig, Propagation, Scope};

/// The nodes in `/dev` that every app gets.
const STANDARD_DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];

/// Refuses a pod that has a user namespace and also uses a namespace of the host. A user namespace
/// has no power over such a namespace, not even to mount its filesystem.
pub fn check_pod(pod: &PodConfig) -> Result<()> {
    let namespaces = &pod.namespaces;
    if namespaces.users.is_none() {
        return Ok(());
    }

    for (kind, scope) in [
        ("network", &namespaces.network),
        ("PID", &namespaces.pid),
        ("IPC", &namespaces.ipc),
    ] {
        if *scope == Scope::Node {
            bail_with_code!(
                InvalidArgument,
                "a pod with a user namespace cannot use the host's {kind} namespace"
            );
        }
    }
    Ok(())
}

/// Changes the spec for the pod's user namespace, or for a rootless daemon. With neither, the spec
/// stays as it is.
pub fn adapt(builder: &Builder, request: &Request<'_>, spec: &mut Spec) -> Result<()> {
    let users = request.pod.namespaces.users;
    check_app(request.app, users)?;

    if let Some(users) = users {
        join_user_namespace(spec, request, users)?;
        bind_devices(spec)?;
    } else if builder.is_rootless {
        adapt_to_rootless(spec);
        bind_devices(spec)?;
    }
    Ok(())
}

/// Checks that an app and its volumes agree with `users`, the pod's user namespace.
fn check_app(app: &AppConfig, users: Option<IdMap>) -> Result<()> {
    if app.security.users != users {
        bail_with_code!(InvalidArgument, "its user namespace differs from its pod's");
    }
    for volume in &app.volumes {
        if volume.id_map.is_some() && volume.id_map != users {
            bail_with_code!(
                InvalidArgument,
                "mount {}: its ID mappings differ from the pod's",
                volume.destination
            );
        }
        if users.is_some() && volume.propagation == Propagation::Bidirectional {
            bail_with_code!(
                InvalidArgument,
                "mount {}: nothing propagates out of a user namespace",
                volume.destination
            );
        }
    }
    Ok(())
}

fn join_user_namespace(spec: &mut Spec, request: &Request<'_>, users: IdMap) -> Result<()> {
    let linux = spec.linux_mut().get_or_insert_default();
    linux
        .set_uid_mappings(Some(namespaces::id_mappings(users.uids)?))
        .set_gid_mappings(Some(namespaces::id_mappings(users.gids)?));

    let list = linux.namespaces_mut().get_or_insert_default();
    list.push(namespaces::user(request));
    Ok(())
}

fn adapt_to_rootless(spec: &mut Spec) {
    // The filesystem of one of the real host's namespaces cannot be mounted anew. So the host's
    // mount is bound, if there is one.
    let uses_host_pid = oci::shares_with_host(spec, LinuxNamespaceType::Pid);
    let uses_host_ipc = oci::shares_with_host(spec, LinuxNamespaceType::Ipc);
    let mounts = spec.mounts_mut().get_or_insert_default();
    for entry in std::mem::take(mounts) {
        let belongs_to_host = match entry.typ().as_deref() {
            Some("proc") => uses_host_pid,
            Some("mqueue") => uses_host_ipc,
            _ => false,
        };
        let path = entry.destination();
        if !belongs_to_host {
            mounts.push(entry);
        } else if path.exists() {
            mounts.push(mount(path, "bind", path, &["rbind"]));
        }
    }

    // Only root may filter devices. Without a filter, an app can still open no device that its user
    // could not.
    let resources = spec
        .linux_mut()
        .get_or_insert_default()
        .resources_mut()
        .get_or_insert_default();
    resources.set_devices(Some(vec![devices::allow_all()]));
}

/// Replaces the spec's device nodes with bind mounts of the host's, because nodes cannot be made in
/// a user namespace.
fn bind_devices(spec: &mut Spec) -> Result<()> {
    let requested = spec
        .linux_mut()
        .get_or_insert_default()
        .devices_mut()
        .take()
        .unwrap_or_default();
    let binds = device_binds(&requested)?;

    let mounts = spec.mounts_mut().get_or_insert_default();
    let has_own_dev = mounts.iter().any(is_dev_tmpfs);
    for (destination, source) in binds {
        if !has_own_dev && destination.starts_with("/dev") {
            continue;
        }
        if mounts
            .iter()
            .all(|mount| *mount.destination() != destination)
        {
            mounts.push(mount(destination, "bind", source, &["bind"]));
        }
    }
    Ok(())
}

fn is_dev_tmpfs(mount: &Mount) -> bool {
    mount.destination() == Path::new("/dev") && mount.typ().as_deref() == Some("tmpfs")
}

/// Returns the path in the app and the path on the host of each standard or requested device.
fn device_binds(requested: &[LinuxDevice]) -> Result<Vec<(PathBuf, PathBuf)>> {
    let mut binds = Vec::new();
    for name in STANDARD_DEVICES {
        let path = Path::new("/dev").join(name);
        binds.push((path.clone(), path));
    }
    if requested.is_empty() {
        return Ok(binds);
    }

    let host_nodes = devices::host_nodes();
    for node in requested {
        let host_node = host_nodes
            .iter()
            .find(|host_node| is_same_device(host_node, node))
            .with_context(|| format!("find the device for {} in /dev", node.path().display()))?;
        binds.push((node.path().clone(), host_node.path().clone()));
    }
    Ok(binds)
}

fn is_same_device(a: &LinuxDevice, b: &LinuxDevice) -> bool {
    a.typ() == b.typ() && a.major() == b.major() && a.minor() == b.minor()
}
