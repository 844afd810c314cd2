//! Setting a node up for a runtime, and starting one as a service.

use std::path::Path;

use serde_json::{Value, json};

use crate::Cri;
use crate::registry::Registry;
use crate::shell::{sh, tool, write};

pub const SOCKET: &str = "/run/nacelle/nacelle.sock";
pub const CNI_CONFIG: &str = "/etc/cni/net.d/10-lab.conflist";
pub const CERTS_DIR: &str = "/etc/nacelle/certs.d";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Runtime {
    Nacelle,
    /// With runc, and systemd's cgroups
    #[value(name = "containerd-runc", alias = "containerd")]
    Containerd,
    /// With crun, which is built without systemd's
    ContainerdCrun,
}

pub fn host_local(subnets: &[&str]) -> Value {
    let ranges: Vec<_> = subnets
        .iter()
        .map(|subnet| json!([{"subnet": subnet}]))
        .collect();
    json!({"type": "host-local", "ranges": ranges, "routes": [{"dst": "0.0.0.0/0"}]})
}

pub fn bridge() -> Value {
    json!({"type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true, "ipam": host_local(&["10.88.0.0/16"])})
}

pub fn portmap() -> Value {
    json!({"type": "portmap", "capabilities": {"portMappings": true}})
}

pub fn set_network(plugins: &[Value]) {
    write(
        CNI_CONFIG,
        json!({"cniVersion": "1.0.0", "name": "lab", "plugins": plugins}).to_string(),
    );
}

/// A bridge network, crictl's configuration, and a registry that stands in for all of them.
pub fn prepare_node() -> Registry {
    assert!(
        std::env::var_os("NACELLE_NODE").is_some(),
        "this changes /etc and must run in a node; see hack/node"
    );
    let registry = Registry::start();
    set_network(&[bridge(), portmap()]);
    write(
        format!("{CERTS_DIR}/_default/hosts.toml"),
        format!("server = \"http://{}\"\n", registry.host),
    );
    write(
        "/etc/crictl.yaml",
        format!("runtime-endpoint: unix://{SOCKET}\ntimeout: 60\n"),
    );
    registry
}

impl Runtime {
    pub fn name(self) -> String {
        clap::ValueEnum::to_possible_value(&self)
            .unwrap()
            .get_name()
            .into()
    }

    /// As `runtime.service`, on [`SOCKET`]. nacelle's unit is the one that we ship, with `nacelle` as its program.
    pub fn start(self, nacelle: &Path) -> Cri {
        let unit = match self {
            Self::Nacelle => include_str!("../../../dist/nacelle.service")
                .replace("/usr/local/bin/nacelle", nacelle.to_str().unwrap()),
            Self::Containerd => containerd_unit("runc", true),
            Self::ContainerdCrun => containerd_unit("crun", false),
        };
        write("/run/systemd/system/runtime.service", unit);
        sh("systemctl start runtime || { journalctl -u runtime --no-pager; exit 1; }");
        let cri = Cri::new(SOCKET);
        cri.wait_until_serving();
        cri
    }
}

fn containerd_unit(oci_runtime: &str, systemd_cgroups: bool) -> String {
    let (containerd, oci_runtime) = (tool("containerd"), tool(oci_runtime));
    let handler = |name: &str| {
        format!(
            "[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.{name}]
             runtime_type = 'io.containerd.runc.v2'
             options = {{ BinaryName = {oci_runtime:?}, SystemdCgroup = {systemd_cgroups} }}\n"
        )
    };
    let config = format!(
        "version = 3
         grpc.address = '{SOCKET}'
         [plugins.'io.containerd.cri.v1.images'.registry]
         config_path = '{CERTS_DIR}'
         [plugins.'io.containerd.cri.v1.runtime']
         restrict_oom_score_adj = true
         # As nacelle does, in place of a third plugin.
         cni.use_internal_loopback = true
         cni.bin_dirs = ['/usr/lib/cni']\n"
    );
    // cAdvisor looks for containerd here alone.
    sh(&format!(
        "mkdir -p /run/containerd; ln -s {SOCKET} /run/containerd/containerd.sock"
    ));
    write(
        "/etc/containerd/config.toml",
        config + &handler("runc") + &handler("test-handler"),
    );
    format!(
        "[Service]\nType=notify\nExecStart={}\nEnvironment=PATH={}:/usr/sbin:/usr/bin:/sbin:/bin\n\
         Delegate=yes\nKillMode=process\nLimitNOFILE=1048576\nLimitNPROC=infinity\nTasksMax=infinity\n",
        containerd.display(),
        containerd.parent().unwrap().display(),
    )
}
