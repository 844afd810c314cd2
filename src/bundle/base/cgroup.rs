//! Decides what an app sees of cgroups, and whether it may manage its own.

use anyhow::Result;
use protocol::bail_with_code;

use crate::bundle::Request;
use crate::flavour::Feature;

/// Refuses a choice of cgroup namespace and mount mode that cannot be honoured.
pub fn check(request: &Request<'_>) -> Result<()> {
    let security = &request.app.security;
    if security.own_cgroup_namespace == Some(false) && request.pod.namespaces.users.is_some() {
        bail_with_code!(
            InvalidArgument,
            "an app in a user namespace cannot use the host's cgroup namespace"
        );
    }

    match security.writable_cgroup {
        Some(false) if security.privileged => bail_with_code!(
            InvalidArgument,
            "a privileged app's cgroup cannot be read-only"
        ),
        Some(true) => check_writable(request),
        _ => Ok(()),
    }
}

/// Only a cgroup namespace, together with `nsdelegate`, keeps an app's processes in its cgroup.
fn check_writable(request: &Request<'_>) -> Result<()> {
    if is_delegated(request) && !has_own_namespace(request) && is_on_v2(request) {
        bail_with_code!(
            InvalidArgument,
            "an unprivileged app with a writable cgroup cannot use the host's cgroup namespace"
        );
    }
    // A guest always has the option.
    if request.uses_host_kernel() && !(is_on_v2(request) && linux::cgroup::has_nsdelegate()?) {
        bail_with_code!(
            FailedPrecondition,
            "a writable cgroup needs cgroup v2, mounted with the option nsdelegate"
        );
    }
    Ok(())
}

/// Returns whether the app is to manage what is below its cgroup. An app with the host's
/// privileges can do that anyway.
pub fn is_delegated(request: &Request<'_>) -> bool {
    let security = &request.app.security;
    let has_host_privileges = security.privileged && request.pod.namespaces.users.is_none();
    security.writable_cgroup == Some(true) && !has_host_privileges
}

/// Returns whether the app gets a cgroup namespace. On cgroup v1 it gets none unless it asks.
/// There, programs find their app's ID and their limits by the full paths in `/proc/self/cgroup`.
pub fn has_own_namespace(request: &Request<'_>) -> bool {
    let security = &request.app.security;
    if let Some(asked) = security.own_cgroup_namespace {
        return asked;
    }
    is_on_v2(request)
        && (!security.privileged || is_delegated(request))
        && request.flavour.has(Feature::OwnNamespaces)
}

fn is_on_v2(request: &Request<'_>) -> bool {
    request.has_unified_cgroups || !request.uses_host_kernel()
}
