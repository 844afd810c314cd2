//! What a pod was asked to be.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{IdMap, Labels, Resources, SeLinuxOptions};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PodConfig {
    pub name: PodName,
    pub handler: String,
    pub labels: Labels,
    pub annotations: Labels,
    pub hostname: String,
    pub log_directory: String,
    /// Without it, the pod gets the host's `resolv.conf`.
    pub dns: Option<Dns>,
    pub ports: Vec<Port>,
    pub cgroup_parent: String,
    pub namespaces: Namespaces,
    pub privileged: bool,
    pub sysctls: BTreeMap<String, String>,
    /// kubelet is not told of it, and its logs are in its own directory.
    pub by_cli: bool,
    /// Rather than on the node's CNI configuration, whose plugins may want a Kubernetes pod.
    pub on_cli_network: bool,
    /// Those of all its apps together. kubelet enforces them; a virtual machine is sized by them.
    pub resources: Resources,
    pub selinux: SeLinuxOptions,
}

impl PodConfig {
    /// And its own hostname with it.
    pub fn has_own_network(&self) -> bool {
        self.namespaces.network != Scope::Node
    }

    pub fn has_own_ipc(&self) -> bool {
        self.namespaces.ipc != Scope::Node
    }

    pub fn effective_hostname(&self) -> String {
        if self.has_own_network() && !self.hostname.is_empty() {
            return self.hostname.clone();
        }
        rustix::system::uname().nodename().to_string_lossy().into()
    }
}

/// No two pods have the same.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Dns {
    pub servers: Vec<String>,
    pub searches: Vec<String>,
    pub options: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Namespaces {
    pub network: Scope,
    pub pid: Scope,
    pub ipc: Scope,
    /// Without one, the host's.
    pub users: Option<IdMap>,
}

/// Who shares a namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    #[default]
    Pod,
    App,
    Node,
    /// The app with this ID.
    Target(String),
}

/// A port of the host that leads to the pod.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Port {
    pub host_port: u16,
    pub container_port: u16,
    pub protocol: String,
    #[serde(rename = "hostIP")]
    pub host_ip: String,
}
