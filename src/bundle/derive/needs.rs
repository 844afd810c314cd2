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
    if let Some(linux) = spec.linux()
        && linux.intel_rdt().is_some()
    {
        needs.push(capability::INTEL_RDT.into());
    }
    if start.remounts_volumes && has_writable_host_volume(spec, start) {
        needs.push(capability::REMOUNT_VOLUMES.into());
    }
    needs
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
