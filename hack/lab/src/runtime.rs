//! Configures a test node for a runtime, and starts the runtime as a systemd service.

use std::path::Path;

use serde_json::{Value, json};

use crate::Cri;
use crate::node::is_on_test_host;
use crate::registry::Registry;
use crate::shell::{sh, tool, write};

/// The socket on which the node's runtime serves CRI, whichever runtime that is.
pub const SOCKET: &str = "/run/nacelle/nacelle.sock";
/// The node's CNI configuration file.
pub const CNI_CONFIG: &str = "/etc/cni/net.d/10-lab.conflist";
/// The directory that holds a `hosts.toml` for each registry. Both runtimes read it.
pub const CERTS_DIR: &str = "/etc/nacelle/certs.d";

/// A runtime that a node can run.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Runtime {
    /// nacelle, as built from this checkout.
    Nacelle,
    /// containerd with runc and the systemd cgroup driver.
    #[value(name = "containerd-runc", alias = "containerd")]
    Containerd,
    /// containerd with crun and the cgroupfs driver, because this crun has no systemd support.
    ContainerdCrun,
}

/// Returns the settings of the host-local IPAM plugin, which gives a pod one address from each of
/// `subnets`.
pub fn host_local(subnets: &[&str]) -> Value {
    let ranges: Vec<_> = subnets
        .iter()
        .map(|subnet| json!([{"subnet": subnet}]))
        .collect();
    json!({"type": "host-local", "ranges": ranges, "routes": [{"dst": "0.0.0.0/0"}]})
}

/// Returns the settings of the bridge plugin for a node's default network.
pub fn bridge() -> Value {
    json!({
        "type": "bridge",
        "bridge": "cni0",
        "isGateway": true,
        "hairpinMode": true,
        "ipam": host_local(&["10.88.0.0/16"]),
    })
}

/// Returns the settings of the portmap plugin.
pub fn portmap() -> Value {
    json!({"type": "portmap", "capabilities": {"portMappings": true}})
}

/// Replaces the node's CNI configuration with a chain of these plugins.
pub fn set_network(plugins: &[Value]) {
    write(CNI_CONFIG, network_config(plugins));
}

/// Returns the text of a CNI configuration that has a chain of these plugins.
pub fn network_config(plugins: &[Value]) -> String {
    json!({"cniVersion": "1.0.0", "name": "lab", "plugins": plugins}).to_string()
}

/// Gives the node a bridge network and a configuration for crictl. Starts and returns a registry
/// that mirrors all others.
pub fn prepare_node() -> Registry {
    assert!(
        std::env::var_os("NACELLE_NODE").is_some() || is_on_test_host(),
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
    /// Returns the runtime's name, as the command line spells it.
    pub fn name(self) -> String {
        clap::ValueEnum::to_possible_value(&self)
            .unwrap()
            .get_name()
            .into()
    }

    /// Starts the runtime as `runtime.service`, and returns a client once it serves on [`SOCKET`].
    /// nacelle runs from the unit in `dist/`, with the path `nacelle` as its program. On a test host,
    /// the package's own service is restarted instead.
    pub fn start(self, nacelle: &Path) -> Cri {
        let service = if self == Self::Nacelle && is_on_test_host() {
            "nacelle"
        } else {
            self.write_unit(nacelle);
            "runtime"
        };
        sh(&format!(
            "systemctl restart {service} || {{ journalctl -u {service} --no-pager; exit 1; }}"
        ));
        let cri = Cri::new(SOCKET);
        cri.wait_until_serving();
        cri
    }

    fn write_unit(self, nacelle: &Path) {
        let unit = match self {
            Self::Nacelle => include_str!("../../../dist/nacelle.service")
                .replace("/usr/local/bin/nacelle", nacelle.to_str().unwrap()),
            Self::Containerd => configure_containerd("runc", true),
            Self::ContainerdCrun => configure_containerd("crun", false),
        };
        write("/run/systemd/system/runtime.service", unit);
    }
}

/// Configures containerd, and returns the text of its unit.
fn configure_containerd(oci_runtime: &str, systemd_cgroups: bool) -> String {
    write(
        "/etc/containerd/config.toml",
        containerd_config(SOCKET, &tool(oci_runtime), systemd_cgroups),
    );
    // cAdvisor looks for containerd's socket only at this path.
    sh(&format!(
        "mkdir -p /run/containerd; ln -sf {SOCKET} /run/containerd/containerd.sock"
    ));
    containerd_unit()
}

/// Returns the text of containerd's unit.
pub fn containerd_unit() -> String {
    let containerd = tool("containerd");
    format!(
        "[Service]\n\
         Type=notify\n\
         ExecStart={}\n\
         Environment=PATH={}:/usr/sbin:/usr/bin:/sbin:/bin\n\
         Restart=always\n\
         RestartSec=5\n\
         Delegate=yes\n\
         KillMode=process\n\
         LimitNOFILE=1048576\n\
         LimitNPROC=infinity\n\
         TasksMax=infinity\n",
        containerd.display(),
        containerd.parent().unwrap().display(),
    )
}

/// Returns the text of containerd's `config.toml`, for serving on `socket`.
pub fn containerd_config(socket: &str, oci_runtime: &Path, systemd_cgroups: bool) -> String {
    let handler = |name: &str| {
        format!(
            "[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.{name}]
             runtime_type = 'io.containerd.runc.v2'
             options = {{ BinaryName = {oci_runtime:?}, SystemdCgroup = {systemd_cgroups} }}\n"
        )
    };
    let config = format!(
        "version = 3
         # This plugin writes to /opt, which a test node shares with its machine.
         disabled_plugins = ['io.containerd.internal.v1.opt']
         grpc.address = '{socket}'
         [plugins.'io.containerd.cri.v1.images'.registry]
         config_path = '{CERTS_DIR}'
         [plugins.'io.containerd.cri.v1.runtime']
         restrict_oom_score_adj = true
         # Bring up lo without a third plugin, as nacelle does.
         cni.use_internal_loopback = true
         cni.bin_dirs = ['/usr/lib/cni']\n"
    );
    config + &handler("runc") + &handler("test-handler")
}
