//! What changes in a spec where the app's root is not the host's: in a pod's user namespace, or under a rootless daemon.

use std::path::Path;

use anyhow::{Context, Result};
use oci_spec::runtime::{LinuxIdMappingBuilder, LinuxNamespaceBuilder, LinuxNamespaceType, Spec};
use protocol::{bail_with_code, oci};

use super::mounts::mount;
use super::{Identity, Request, devices};
use crate::request::{IdMap, IdRange, PodConfig, Propagation, Scope};

/// A user namespace has no power over a namespace of the host's, not even to mount its filesystem.
pub fn check_pod(pod: &PodConfig) -> Result<()> {
    let namespaces = &pod.namespaces;
    let shared = [
        ("network", &namespaces.network),
        ("PID", &namespaces.pid),
        ("IPC", &namespaces.ipc),
    ];
    match shared
        .iter()
        .find(|(_, scope)| **scope == Scope::Node && namespaces.users.is_some())
    {
        Some((kind, _)) => {
            bail_with_code!(
                InvalidArgument,
                "a pod with a user namespace cannot use the host's {kind} namespace"
            )
        }
        None => Ok(()),
    }
}

pub(super) fn adapt(
    spec: &mut Spec,
    Request { app, pod, .. }: &Request<'_>,
    identity: &Identity,
) -> Result<()> {
    let users = pod.namespaces.users;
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
    if let Some(users) = users {
        enter_user_namespace(spec, users, identity)?;
    } else if linux::users::is_rootless() {
        do_without_root(spec);
    } else {
        return Ok(());
    }
    bind_devices(spec)
}

fn enter_user_namespace(
    spec: &mut Spec,
    IdMap { uids, gids }: IdMap,
    identity: &Identity,
) -> Result<()> {
    let mut ids = identity
        .groups
        .iter()
        .map(|gid| ("group", *gid, gids))
        .chain([("user", identity.uid, uids)]);
    if let Some((kind, id, range)) = ids.find(|(_, id, range)| *id >= range.length) {
        bail_with_code!(
            InvalidArgument,
            "the {kind} {id} is not among the {} IDs of the pod's user namespace",
            range.length
        );
    }
    if spec.hooks().is_some() {
        bail_with_code!(
            Unimplemented,
            "a CDI device that has hooks cannot be used in a user namespace"
        );
    }
    if !oci::makes(spec, LinuxNamespaceType::Pid) && !oci::joins(spec, LinuxNamespaceType::Pid) {
        bail_with_code!(
            InvalidArgument,
            "an app in a user namespace cannot use the host's PID namespace"
        );
    }
    let mapping = |range: IdRange| {
        LinuxIdMappingBuilder::default()
            .host_id(range.host)
            .size(range.length)
            .build()
            .map(|it| Some(vec![it]))
    };
    let linux = spec.linux_mut().get_or_insert_default();
    linux
        .set_uid_mappings(mapping(uids)?)
        .set_gid_mappings(mapping(gids)?);
    let namespace = LinuxNamespaceBuilder::default()
        .typ(LinuxNamespaceType::User)
        .path("pod")
        .build()?;
    linux
        .namespaces_mut()
        .get_or_insert_default()
        .push(namespace);
    Ok(())
}

fn do_without_root(spec: &mut Spec) {
    // The filesystem of a namespace that is the real host's cannot be mounted anew.
    let is_hosts = |kind| !oci::makes(spec, kind) && !oci::joins(spec, kind);
    let borrowed = [
        ("proc", is_hosts(LinuxNamespaceType::Pid)),
        ("mqueue", is_hosts(LinuxNamespaceType::Ipc)),
    ];
    spec.mounts_mut().get_or_insert_default().retain_mut(|it| {
        let is_borrowed = borrowed.contains(&(it.typ().as_deref().unwrap_or_default(), true));
        if is_borrowed {
            *it = mount(it.destination(), "bind", it.destination(), &["rbind"]);
        }
        !is_borrowed || it.destination().exists()
    });
    // Only root may filter devices. An app can open none that its user could not.
    let resources = spec
        .linux_mut()
        .get_or_insert_default()
        .resources_mut()
        .get_or_insert_default();
    resources.set_devices(Some(vec![devices::allow_all()]));
}

/// Nodes cannot be made in a user namespace, so the host's are bound.
fn bind_devices(spec: &mut Spec) -> Result<()> {
    let standard = ["null", "zero", "full", "random", "urandom", "tty"]
        .map(|name| Path::new("/dev").join(name));
    let mut pairs = Vec::from(standard.map(|path| (path.clone(), path)));
    let asked = spec
        .linux_mut()
        .get_or_insert_default()
        .devices_mut()
        .take()
        .unwrap_or_default();
    let hosts = if asked.is_empty() {
        Vec::new()
    } else {
        devices::of_host()
    };
    for node in asked {
        let twin = hosts.iter().find(|it| {
            (it.typ(), it.major(), it.minor()) == (node.typ(), node.major(), node.minor())
        });
        let twin =
            twin.with_context(|| format!("find the device for {} in /dev", node.path().display()))?;
        pairs.push((node.path().clone(), twin.path().clone()));
    }
    let mounts = spec.mounts_mut().get_or_insert_default();
    let has_own_dev = mounts
        .iter()
        .any(|it| it.destination() == Path::new("/dev") && it.typ().as_deref() == Some("tmpfs"));
    for (destination, source) in pairs
        .into_iter()
        .filter(|(destination, _)| has_own_dev || !destination.starts_with("/dev"))
    {
        if mounts.iter().all(|it| *it.destination() != destination) {
            mounts.push(mount(destination, "bind", source, &["bind"]));
        }
    }
    Ok(())
}
