//! Finds the paths on the host of the namespaces and the shared memory that an app joins.
//!
//! A stage1 holds these things itself, and needs no path. The paths are for the other readers of a
//! spec, such as hooks and `crictl inspect`. Where no path is known, as inside a virtual machine,
//! the spec names a file in the pod's directory that does not exist. A reader then fails, which is
//! better than to reach something of the host's.

use std::path::PathBuf;

use crate::bundle::Request;
use crate::network::namespace::pin_path;

/// Returns the path of the pod's network namespace.
pub fn network(request: &Request<'_>) -> PathBuf {
    pin_path(request.pod_id)
}

/// Returns the path of the pod's UTS namespace.
pub fn uts(request: &Request<'_>) -> PathBuf {
    supervisors_namespace(request, &request.shared_paths.uts_namespace, "uts")
}

/// Returns the path of the pod's IPC namespace.
pub fn ipc(request: &Request<'_>) -> PathBuf {
    supervisors_namespace(request, &request.shared_paths.ipc_namespace, "ipc")
}

/// Returns the path of the PID namespace that the pod's apps share.
pub fn pid(request: &Request<'_>) -> PathBuf {
    reported_or_placeholder(request, &request.shared_paths.pid_namespace, "ns/pid")
}

/// Returns the path of the PID namespace of the app that the request names as its target.
pub fn target_pid(request: &Request<'_>) -> PathBuf {
    match request.target_pid {
        Some(pid) if request.uses_host_kernel() => format!("/proc/{pid}/ns/pid").into(),
        _ => request.pod_dir.join("ns/target-pid"),
    }
}

/// Returns the path of the pod's user namespace.
pub fn user(request: &Request<'_>) -> PathBuf {
    reported_or_placeholder(request, &request.shared_paths.user_namespace, "ns/user")
}

/// Returns the path of the tmpfs that the pod's apps have as `/dev/shm`.
pub fn shm(request: &Request<'_>) -> PathBuf {
    reported_or_placeholder(request, &request.shared_paths.shm, "shm")
}

/// Returns the path of a UTS or IPC namespace. A supervisor of release 0.1.0 reports no paths,
/// but it lives in those two namespaces.
fn supervisors_namespace(request: &Request<'_>, reported: &str, kind: &str) -> PathBuf {
    if reported.is_empty()
        && request.uses_host_kernel()
        && let Some(pid) = request.supervisor_pid
    {
        return format!("/proc/{pid}/ns/{kind}").into();
    }
    reported_or_placeholder(request, reported, &format!("ns/{kind}"))
}

fn reported_or_placeholder(request: &Request<'_>, reported: &str, placeholder: &str) -> PathBuf {
    if reported.is_empty() {
        request.pod_dir.join(placeholder)
    } else {
        reported.into()
    }
}
