//! Checks a request against the pod's flavour, and adapts the request to it. An error names what
//! the flavour cannot do.

use std::os::unix::fs::FileTypeExt;

use anyhow::Result;
use protocol::bail_with_code;

use super::adjust::cdi;
use crate::flavour::{Feature, FlavourInfo};
use crate::request::{AppConfig, PodConfig, Profile, Propagation, Scope, SeLinuxOptions, Volume};

/// Checks that the flavour can give a pod its namespaces. If the flavour has no namespaces of its
/// own, the pod is changed to use the host's.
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
        // The pod must ask for the host's network, or kubelet would wait for an address. kubelet
        // does not mind about the other namespaces, and naming the flavour counts as asking for the
        // host's.
        if namespaces.network != Scope::Node {
            bail_with_code!(
                InvalidArgument,
                "the flavour {} has only the host's network; set hostNetwork",
                flavour.name
            );
        }
        namespaces.pid = Scope::Node;
        namespaces.ipc = Scope::Node;
    }
    Ok(())
}

/// Checks that the flavour can run an app, and returns the app's configuration with the flavour's
/// own mounts and PID namespace.
pub(super) fn app(requested: &AppConfig, flavour: &FlavourInfo) -> Result<AppConfig> {
    check_host_access(requested, flavour)?;
    flavour.require(
        Feature::OwnNamespaces,
        requested.security.own_cgroup_namespace == Some(true),
        "a cgroup namespace",
    )?;
    for volume in &requested.volumes {
        check_volume(volume, flavour)?;
    }

    let mut app = requested.clone();
    if !flavour.has(Feature::OwnNamespaces) {
        app.security.pid = Scope::Node;
    }
    for (destination, host_path) in &flavour.mounts {
        let is_taken = requested
            .volumes
            .iter()
            .any(|volume| volume.destination == *destination);
        if !is_taken {
            app.volumes.push(Volume {
                destination: destination.clone(),
                host_path: host_path.clone(),
                read_only: true,
                ..Volume::default()
            });
        }
    }
    Ok(app)
}

/// Checks the app's use of the host's processes, devices and security modules.
fn check_host_access(app: &AppConfig, flavour: &FlavourInfo) -> Result<()> {
    let security = &app.security;
    flavour.require(
        Feature::HostNamespaces,
        security.pid == Scope::Node,
        "the host's PID namespace",
    )?;

    flavour.require(
        Feature::HostNamespaces,
        security.own_cgroup_namespace == Some(false),
        "the host's cgroup namespace",
    )?;

    // A guest can get a block device as a disk, if its supervisor has the capability.
    let mut host_paths: Vec<_> = app
        .devices
        .iter()
        .map(|device| device.host_path.clone())
        .collect();
    if !flavour.has(Feature::HostKernel) {
        host_paths.retain(|path| !is_block_device(path));
    }
    for name in host_paths.into_iter().chain(cdi::device_names(app)) {
        flavour.require(
            Feature::HostKernel,
            true,
            &format!("the host's device {name}"),
        )?;
    }

    let wants_apparmor = !matches!(security.apparmor, None | Some(Profile::Unconfined));
    flavour.require(Feature::HostKernel, wants_apparmor, "an AppArmor profile")?;

    let wants_selinux = security.selinux != SeLinuxOptions::default();
    flavour.require(Feature::HostKernel, wants_selinux, "an SELinux label")
}

fn is_block_device(path: &str) -> bool {
    std::fs::metadata(path).is_ok_and(|metadata| metadata.file_type().is_block_device())
}

fn check_volume(volume: &Volume, flavour: &FlavourInfo) -> Result<()> {
    let destination = &volume.destination;
    flavour.require(
        Feature::MountPropagation,
        volume.propagation != Propagation::Private,
        &format!("mount propagation for {destination}"),
    )?;
    flavour.require(
        Feature::RecursiveReadOnly,
        volume.recursive_read_only,
        &format!("a recursive read-only mount at {destination}"),
    )
}
