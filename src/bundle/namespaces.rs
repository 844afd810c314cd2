//! Chooses the namespaces that an app creates or joins.

use anyhow::Result;
use oci_spec::runtime::{LinuxNamespace, LinuxNamespaceBuilder, LinuxNamespaceType};

use super::Request;
use crate::flavour::Feature;
use crate::request::Scope;

/// Which namespace of one kind an app gets.
enum Namespace {
    Host,
    New,
    Pod,
    /// That of the app which the request names.
    Target,
}

/// Returns the spec's list of namespaces.
///
/// A namespace to join has a word in place of its path. The stage1 holds that namespace, and needs
/// no path to find it.
pub fn build(request: &Request<'_>) -> Result<Vec<LinuxNamespace>> {
    let pod = request.pod;
    let choices = [
        (LinuxNamespaceType::Mount, Namespace::New),
        (LinuxNamespaceType::Pid, pid(request)),
        (
            LinuxNamespaceType::Network,
            pod_or_host(pod.has_own_network()),
        ),
        (LinuxNamespaceType::Uts, pod_or_host(pod.has_own_network())),
        (LinuxNamespaceType::Ipc, pod_or_host(pod.has_own_ipc())),
        (LinuxNamespaceType::Cgroup, cgroup(request)),
    ];

    let mut namespaces = Vec::new();
    for (kind, choice) in choices {
        let path = match choice {
            Namespace::Host => continue,
            Namespace::New => None,
            Namespace::Pod => Some("pod".into()),
            Namespace::Target => Some("target".into()),
        };
        let mut namespace = LinuxNamespaceBuilder::default().typ(kind).build()?;
        namespace.set_path(path);
        namespaces.push(namespace);
    }
    Ok(namespaces)
}

fn pod_or_host(pod_has_own: bool) -> Namespace {
    if pod_has_own {
        Namespace::Pod
    } else {
        Namespace::Host
    }
}

fn pid(request: &Request<'_>) -> Namespace {
    match (&request.app.security.pid, &request.pod.namespaces.pid) {
        (Scope::Target(_), _) => Namespace::Target,
        // An app sees the host's processes only if its pod has asked for them.
        (Scope::Pod | Scope::Node, Scope::Node) => Namespace::Host,
        (Scope::Pod | Scope::Node, Scope::Pod) => Namespace::Pod,
        _ => Namespace::New,
    }
}

/// An app gets no cgroup namespace on cgroup v1. There, programs find their app's ID and their
/// limits by the full paths in `/proc/self/cgroup`.
fn cgroup(request: &Request<'_>) -> Namespace {
    let is_on_v2 = request.has_unified_cgroups || !request.uses_host_kernel();
    if is_on_v2 && !request.app.security.privileged && request.flavour.has(Feature::OwnNamespaces) {
        Namespace::New
    } else {
        Namespace::Host
    }
}
