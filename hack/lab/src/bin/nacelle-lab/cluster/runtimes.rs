//! Installs and removes a node's runtime, in the places where an operator would have it.

use lab::runtime::{SOCKET, containerd_config, containerd_unit};
use lab::shell::{repository, tool};

use super::Machine;

const UNIT_DIR: &str = "/usr/local/lib/systemd/system";

/// A runtime that a cluster's node can have.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Runtime {
    /// nacelle, as built from this checkout.
    Nacelle,
    /// The last release of nacelle.
    Released,
    /// containerd with runc.
    Containerd,
}

impl Runtime {
    /// Returns the name of the runtime's service, with which the IDs of its containers also begin.
    pub fn service(self) -> &'static str {
        match self {
            Self::Nacelle | Self::Released => "nacelle",
            Self::Containerd => "containerd",
        }
    }

    /// Returns the path of the socket on which the runtime serves CRI.
    pub fn socket(self) -> &'static str {
        match self {
            Self::Nacelle | Self::Released => SOCKET,
            Self::Containerd => "/run/containerd/containerd.sock",
        }
    }

    /// Installs the runtime, over any other version of it, and starts or restarts its service.
    pub fn install(self, node: &Machine) {
        match self {
            Self::Nacelle => {
                let programs = lab::node::nacelle().parent().unwrap().to_owned();
                install_nacelle(node, &programs, &repository().join("dist"));
            }
            Self::Released => install_nacelle(node, &tool("released"), &tool("released")),
            Self::Containerd => {
                let config = containerd_config(self.socket(), &tool("runc"), true);
                node.write("/etc/containerd/config.toml", &config);
                node.write(
                    &format!("{UNIT_DIR}/containerd.service"),
                    &containerd_unit(),
                );
            }
        }
        let endpoint = format!("runtime-endpoint: unix://{}\ntimeout: 60", self.socket());
        node.write("/etc/crictl.yaml", &endpoint);
        node.sh(&format!(
            "systemctl daemon-reload; systemctl restart {}",
            self.service()
        ));
    }

    /// Stops the runtime's service, and deletes its unit, its settings and nacelle's programs. Its
    /// images stay.
    pub fn remove(self, node: &Machine) {
        let service = self.service();
        node.sh(&format!(
            "systemctl stop {service}; rm {UNIT_DIR}/{service}.service; systemctl daemon-reload
             rm -f /etc/{service}/config.toml"
        ));
        if self != Self::Containerd {
            node.sh("rm /usr/local/bin/nacelle{,-stage1}");
        }
    }
}

fn install_nacelle(node: &Machine, program_dir: &std::path::Path, unit_dir: &std::path::Path) {
    // The suite's RuntimeClass specs ask for a runtime handler named test-handler.
    node.write(
        "/etc/nacelle/config.toml",
        "handler-alias = ['test-handler=ns']",
    );
    node.sh(&format!(
        "install '{}'/nacelle{{,-stage1}} /usr/local/bin
         install -m 644 '{}/nacelle.service' {UNIT_DIR}",
        program_dir.display(),
        unit_dir.display()
    ));
}
