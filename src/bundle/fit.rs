//! Fitting a request to the pod's flavour. What the flavour cannot do is refused by name.

use anyhow::Result;
use protocol::bail_with_code;

use super::cdi;
use crate::flavour::{Feature, FlavourInfo};
use crate::request::{AppConfig, PodConfig, Profile, Propagation, Scope, SeLinuxOptions, Volume};

pub fn pod(pod: &mut PodConfig, flavour: &FlavourInfo) -> Result<()> {
    let namespaces = &mut pod.namespaces;
    for (kind, scope) in [
        ("network", &namespaces.network),
        ("PID", &namespaces.pid),
        ("IPC", &namespaces.ipc),
    ] {
        flavour.require(
            Feature::HostNamespaces,
            *scope == Scope::Node,
            &format!("the host's {kind} namespace"),
        )?;
    }
    flavour.require(
        Feature::UserNamespaces,
        namespaces.users.is_some(),
        "a user namespace",
    )?;
    if !flavour.has(Feature::OwnNamespaces) {
        // kubelet would wait for an address. It does not mind about the others, which the flavour's name has asked for.
        if namespaces.network != Scope::Node {
            bail_with_code!(
                InvalidArgument,
                "the flavour {} has only the host's network; set hostNetwork",
                flavour.name
            );
        }
        (namespaces.pid, namespaces.ipc) = (Scope::Node, Scope::Node);
    }
    Ok(())
}

pub(super) fn app(asked: &AppConfig, flavour: &FlavourInfo) -> Result<AppConfig> {
    let security = &asked.security;
    flavour.require(
        Feature::HostNamespaces,
        security.pid == Scope::Node,
        "the host's PID namespace",
    )?;
    for name in asked
        .devices
        .iter()
        .map(|device| device.host_path.clone())
        .chain(cdi::names(asked))
    {
        flavour.require(
            Feature::HostKernel,
            true,
            &format!("the host's device {name}"),
        )?;
    }
    flavour.require(
        Feature::HostKernel,
        security
            .apparmor
            .as_ref()
            .is_some_and(|it| *it != Profile::Unconfined),
        "an AppArmor profile",
    )?;
    flavour.require(
        Feature::HostKernel,
        security.selinux != SeLinuxOptions::default(),
        "an SELinux label",
    )?;
    for Volume {
        destination,
        propagation,
        recursive_read_only,
        ..
    } in &asked.volumes
    {
        flavour.require(
            Feature::MountPropagation,
            *propagation != Propagation::Private,
            &format!("mount propagation for {destination}"),
        )?;
        flavour.require(
            Feature::RecursiveReadOnly,
            *recursive_read_only,
            &format!("a recursive read-only mount at {destination}"),
        )?;
    }

    let mut app = asked.clone();
    if !flavour.has(Feature::OwnNamespaces) {
        app.security.pid = Scope::Node;
    }
    let free = flavour.mounts.iter().filter(|(destination, _)| {
        asked
            .volumes
            .iter()
            .all(|volume| volume.destination != **destination)
    });
    app.volumes
        .extend(free.map(|(destination, host_path)| Volume {
            destination: destination.clone(),
            host_path: host_path.clone(),
            read_only: true,
            ..Volume::default()
        }));
    Ok(app)
}
