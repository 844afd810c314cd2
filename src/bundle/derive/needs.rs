//! Lists the capabilities that a stage1 must have to start an app.
//!
//! An app that needs one is refused in a pod whose supervisor is older. So only what the caller has
//! been promised is listed, and an ordinary app needs nothing.

use linux::mounts::Options;
use oci_spec::runtime::{Mount, Spec};
use protocol::{App, capability, oci};

use crate::support::disk;

/// Returns the capabilities that the app with this spec and start message needs.
pub fn list(spec: &Spec, start: &App) -> Vec<String> {
    let mut needs = Vec::new();
    let uses_rdt = spec.linux().iter().any(|linux| linux.intel_rdt().is_some());
    let remounts = start.remounts_volumes && has_writable_host_volume(spec, start);
    let limits_pids = oci::resources(spec).is_some_and(|limits| limits.pids().is_some());

    for (name, is_needed) in [
        (capability::INTEL_RDT, uses_rdt),
        (capability::REMOUNT_VOLUMES, remounts),
        (capability::DELEGATE_CGROUP, start.delegates_cgroup),
        (capability::PIDS_LIMIT, limits_pids),
        (capability::SCHEDULING, sets_scheduling(spec)),
        (capability::APP_SYSCTLS, !start.sysctls.is_empty()),
        (capability::DISKS, !start.disks.is_empty()),
    ] {
        if is_needed {
            needs.push(name.into());
        }
    }
    needs
}

fn sets_scheduling(spec: &Spec) -> bool {
    let mut process = spec.process().iter();
    let mut linux = spec.linux().iter();
    process.any(|process| process.scheduler().is_some() || process.io_priority().is_some())
        || linux.any(|linux| linux.memory_policy().is_some())
}

fn has_writable_host_volume(spec: &Spec, start: &App) -> bool {
    oci::mounts(spec)
        .iter()
        .any(|mount| is_host_volume(mount, start) && Options::of(mount).is_writable())
}

/// Returns whether a mount binds a path of the host that somebody has asked for.
fn is_host_volume(mount: &Mount, start: &App) -> bool {
    let destination = disk::to_text(mount.destination());
    oci::is_bind(mount)
        && oci::described_source(start, mount).is_none()
        && !start.implied_mounts.contains(&destination)
}
