//! Names what a stage1 may honour beyond version 1 of the protocol.
//!
//! A pod keeps its supervisor for life, so after an upgrade the daemon talks to older ones. Those
//! would silently ignore a field that they do not know. So each stage1 lists its capabilities in
//! its `Hello`, and a request that needs another one is refused.
//!
//! A field needs a capability only if ignoring it would break a promise to the caller.

use anyhow::Result;

use crate::bail_with_code;

/// The stage1 honours `Exec.await_output`.
pub const AWAIT_OUTPUT: &str = "await-output";
/// The stage1 honours `Exec.user`.
pub const EXEC_USER: &str = "exec-user";
/// The stage1 honours `linux.intelRdt` in an app's spec.
pub const INTEL_RDT: &str = "intel-rdt";
/// The stage1 honours `App.remounts_volumes`.
pub const REMOUNT_VOLUMES: &str = "remount-volumes";
/// The stage1 honours `Pod.supervisor_cgroup` and `App.cgroup`.
pub const CGROUP_NAMES: &str = "cgroup-names";
/// The stage1 honours `App.delegates_cgroup`.
pub const DELEGATE_CGROUP: &str = "delegate-cgroup";
/// The stage1 honours `linux.resources.pids` in an app's spec.
pub const PIDS_LIMIT: &str = "pids-limit";
/// The stage1 honours `process.scheduler`, `process.ioPriority` and `linux.memoryPolicy` in an
/// app's spec.
pub const SCHEDULING: &str = "scheduling";
/// The stage1 honours `App.sysctls`.
pub const APP_SYSCTLS: &str = "app-sysctls";
/// The stage1 answers `Request.resize_pod`.
pub const RESIZE_POD: &str = "resize-pod";
/// The stage1 honours `App.disks`.
pub const DISKS: &str = "disks";

/// Every capability that this release knows.
pub const ALL: &[&str] = &[
    AWAIT_OUTPUT,
    EXEC_USER,
    INTEL_RDT,
    REMOUNT_VOLUMES,
    CGROUP_NAMES,
    DELEGATE_CGROUP,
    PIDS_LIMIT,
    SCHEDULING,
    APP_SYSCTLS,
    RESIZE_POD,
    DISKS,
];

/// Fails, naming the capability, if one of `needed` is not among those that a pod's supervisor has
/// `offered`.
pub fn check_supervisor(needed: &[impl AsRef<str>], offered: &[impl AsRef<str>]) -> Result<()> {
    if let Some(name) = first_missing(needed, offered) {
        bail_with_code!(
            FailedPrecondition,
            "it needs the capability {name:?}, which the pod's supervisor lacks; if the pod was \
             started before nacelle was upgraded, create the pod again"
        );
    }
    Ok(())
}

/// Fails, naming the capability, if one of `needed` comes from a later release than this one.
pub fn check_known(needed: &[impl AsRef<str>]) -> Result<()> {
    if let Some(name) = first_missing(needed, ALL) {
        bail_with_code!(
            FailedPrecondition,
            "it needs the capability {name:?}, which only a later release of nacelle knows"
        );
    }
    Ok(())
}

fn first_missing<'a>(
    needed: &'a [impl AsRef<str>],
    offered: &[impl AsRef<str>],
) -> Option<&'a str> {
    needed
        .iter()
        .map(AsRef::as_ref)
        .find(|name| !offered.iter().any(|offer| offer.as_ref() == *name))
}
