//! The configuration that a caller gives a pod.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use super::{IdMap, Labels, Resources, SeLinuxOptions};

/// All that a caller has asked of one pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodConfig {
    pub name: PodName,
    /// CRI's runtime handler, which names the pod's flavour.
    pub handler: String,
    pub labels: Labels,
    pub annotations: Labels,
    pub hostname: String,
    /// More lines for the `/etc/hosts` of a pod that the command line made.
    pub extra_hosts: Vec<String>,
    pub log_directory: String,
    /// The DNS settings. Without them, the pod gets the host's `resolv.conf`.
    pub dns: Option<Dns>,
    pub ports: Vec<Port>,
    pub cgroup_parent: String,
    pub namespaces: Namespaces,
    /// Whether the pod's network namespace has only a loopback interface.
    pub is_isolated: bool,
    pub privileged: bool,
    pub sysctls: BTreeMap<String, String>,
    /// Whether the command line made the pod. kubelet is not told of such a pod, and its logs are
    /// in its own directory.
    pub by_cli: bool,
    /// Whether the pod is on the command line's network, and not on that of the node's CNI
    /// configuration, whose plugins may expect a Kubernetes pod.
    pub on_cli_network: bool,
    /// The limits of all the pod's apps together. kubelet enforces them, and they set the size of a
    /// virtual machine.
    pub resources: Resources,
    /// What the pod's RuntimeClass adds to those limits. Only NRI plugins use it.
    pub overhead: Resources,
    pub selinux: SeLinuxOptions,
}

impl PodConfig {
    /// Returns whether the pod has its own network namespace, and with it its own hostname.
    pub fn has_own_network(&self) -> bool {
        self.namespaces.network != Scope::Node
    }

    /// Returns whether the pod has its own IPC namespace, and with it its own `/dev/shm`.
    pub fn has_own_ipc(&self) -> bool {
        self.namespaces.ipc != Scope::Node
    }

    /// Returns whether the caller has named a cgroup to put the pod in, as kubelet does.
    pub fn has_cgroup_parent(&self) -> bool {
        !self.cgroup_parent.trim_matches('/').is_empty()
    }

    /// Returns the pod's hostname. That is the host's if the pod names none or uses the host's
    /// network.
    pub fn effective_hostname(&self) -> String {
        if self.has_own_network() && !self.hostname.is_empty() {
            return self.hostname.clone();
        }
        rustix::system::uname().nodename().to_string_lossy().into()
    }
}

/// The caller's name for a pod. No two pods have the same one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct PodName {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub attempt: u32,
}

impl fmt::Display for PodName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// The content of a pod's `resolv.conf`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Dns {
    pub servers: Vec<String>,
    pub searches: Vec<String>,
    pub options: Vec<String>,
}

/// The namespaces that a pod asks for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Namespaces {
    pub network: Scope,
    pub pid: Scope,
    pub ipc: Scope,
    /// The pod's user namespace. Without one, the pod uses the host's.
    pub users: Option<IdMap>,
}

/// Who shares a namespace.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Scope {
    #[default]
    Pod,
    App,
    Node,
    /// The namespace is that of the app with this ID.
    Target(String),
}

/// A port of the host that leads to the pod.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Port {
    pub host_port: u16,
    pub container_port: u16,
    pub protocol: String,
    #[serde(rename = "hostIP")]
    pub host_ip: String,
}
