//! Chooses the namespaces that an app creates or joins.

use std::path::PathBuf;

use anyhow::Result;
use oci_spec::runtime::{
    LinuxIdMapping, LinuxIdMappingBuilder, LinuxNamespace, LinuxNamespaceType,
};

use super::shared_paths;
use crate::bundle::Request;
use crate::request::{IdRange, Scope};

/// Which namespace of one kind an app gets.
enum Namespace {
    Host,
    New,
    Join(PathBuf),
}

/// Returns the spec's list of namespaces, without the user namespace.
pub fn build(request: &Request<'_>) -> Vec<LinuxNamespace> {
    let choices = [
        (LinuxNamespaceType::Mount, Namespace::New),
        (LinuxNamespaceType::Pid, pid(request)),
        (LinuxNamespaceType::Network, network(request)),
        (LinuxNamespaceType::Uts, uts(request)),
        (LinuxNamespaceType::Ipc, ipc(request)),
        (LinuxNamespaceType::Cgroup, cgroup(request)),
    ];

    let mut namespaces = Vec::new();
    for (kind, choice) in choices {
        match choice {
            Namespace::Host => {}
            Namespace::New => namespaces.push(entry(kind, None)),
            Namespace::Join(path) => namespaces.push(entry(kind, Some(path))),
        }
    }
    namespaces
}

/// Returns the entry that joins the pod's user namespace.
pub fn user(request: &Request<'_>) -> LinuxNamespace {
    entry(LinuxNamespaceType::User, Some(shared_paths::user(request)))
}

/// Returns a user namespace's range of user or group IDs, in the OCI form.
pub fn id_mappings(range: IdRange) -> Result<Vec<LinuxIdMapping>> {
    let mapping = LinuxIdMappingBuilder::default()
        .host_id(range.host)
        .size(range.length)
        .build()?;
    Ok(vec![mapping])
}

fn entry(kind: LinuxNamespaceType, path: Option<PathBuf>) -> LinuxNamespace {
    let mut namespace = LinuxNamespace::default();
    namespace.set_typ(kind).set_path(path);
    namespace
}

fn pid(request: &Request<'_>) -> Namespace {
    match (&request.app.security.pid, &request.pod.namespaces.pid) {
        (Scope::Target(_), _) => Namespace::Join(shared_paths::target_pid(request)),
        // An app sees the host's processes only if its pod has asked for them.
        (Scope::Pod | Scope::Node, Scope::Node) => Namespace::Host,
        (Scope::Pod | Scope::Node, Scope::Pod) => Namespace::Join(shared_paths::pid(request)),
        _ => Namespace::New,
    }
}

fn network(request: &Request<'_>) -> Namespace {
    if request.pod.has_own_network() {
        Namespace::Join(shared_paths::network(request))
    } else {
        Namespace::Host
    }
}

/// A pod on the host's network also has the host's name.
fn uts(request: &Request<'_>) -> Namespace {
    if request.pod.has_own_network() {
        Namespace::Join(shared_paths::uts(request))
    } else {
        Namespace::Host
    }
}

fn ipc(request: &Request<'_>) -> Namespace {
    if request.pod.has_own_ipc() {
        Namespace::Join(shared_paths::ipc(request))
    } else {
        Namespace::Host
    }
}

fn cgroup(request: &Request<'_>) -> Namespace {
    if super::cgroup::has_own_namespace(request) {
        Namespace::New
    } else {
        Namespace::Host
    }
}
