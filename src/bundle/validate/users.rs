//! Checks an app's user and groups, and what cannot work in a user namespace.

use anyhow::Result;
use oci_spec::runtime::{Linux, LinuxIdMapping, LinuxNamespaceType, Spec};
use protocol::{bail_with_code, oci};

/// Fails if the app could not take on its IDs, or could not run in its user namespace.
pub fn check(spec: &Spec) -> Result<()> {
    let user = oci::process(spec)?.user();
    let gid_mappings = oci::list(spec, Linux::gid_mappings);
    check_id("group", user.gid(), gid_mappings)?;
    for gid in user.additional_gids().iter().flatten() {
        check_id("group", *gid, gid_mappings)?;
    }
    check_id("user", user.uid(), oci::list(spec, Linux::uid_mappings))?;

    if oci::joins(spec, LinuxNamespaceType::User) {
        check_user_namespace(spec)?;
    }
    Ok(())
}

/// Checks one ID. `mappings` is empty, or has the one range of the pod, which begins at 0.
fn check_id(kind: &str, id: u32, mappings: &[LinuxIdMapping]) -> Result<()> {
    if let Some(range) = mappings.first()
        && id >= range.size()
    {
        bail_with_code!(
            InvalidArgument,
            "the {kind} {id} is not among the {} IDs of the pod's user namespace",
            range.size()
        );
    }
    // To the kernel the highest ID means "do not change", so the app would stay root.
    if id == u32::MAX {
        bail_with_code!(InvalidArgument, "{id} is out of range for a {kind} ID");
    }
    Ok(())
}

fn check_user_namespace(spec: &Spec) -> Result<()> {
    if spec.hooks().is_some() {
        bail_with_code!(
            Unimplemented,
            "an app in a user namespace cannot have hooks, whether of a CDI device, a hook file \
             or an NRI plugin"
        );
    }
    if oci::shares_with_host(spec, LinuxNamespaceType::Pid) {
        bail_with_code!(
            InvalidArgument,
            "an app in a user namespace cannot use the host's PID namespace"
        );
    }
    Ok(())
}
