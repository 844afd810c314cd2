//! Prepares a node so that faults can be injected into it.

use serde_json::json;

use crate::api::{NetworkConfig, RuntimeConfig, UpdateRuntimeConfigRequest};
use crate::load::metrics;
use crate::load::pulls::NO_STALL_TIMEOUT;
use crate::node::mount_small_disk;
use crate::request::{BUSYBOX, idle, pod};
use crate::runtime::{bridge, portmap, set_network};
use crate::shell::{write, write_script};
use crate::{Node, call, sh};

/// The flags of every daemon in a chaos run.
pub const DAEMON_FLAGS: [&str; 8] = [
    "--cni-bin-dir",
    "/var/cni",
    "--cni-bin-dir",
    "/usr/lib/cni",
    "--metrics-address",
    metrics::ADDRESS,
    NO_STALL_TIMEOUT[0],
    NO_STALL_TIMEOUT[1],
];

/// While this file exists, one of the network's CNI plugins fails.
pub const FAIL_CNI: &str = "/run/fail-cni";
/// While this file exists, one of the network's CNI plugins is slow.
pub const DELAY_CNI: &str = "/run/delay-cni";

/// The node's pod CIDR. Only the faulty plugin asks for it, so no pod gets an address from it.
const POD_CIDR: &str = "10.77.0.0/24";

/// Prepares the node, and restarts its daemon.
pub fn prepare(node: &mut Node) {
    add_faulty_plugin();
    allow_frequent_bus_restarts();

    // The store and the address leases get a disk that is small enough to fill. The logs stay off
    // it, because a full disk is allowed to cost log lines.
    node.kill_daemon();
    mount_small_disk("/var/lib", 96);
    node.start_daemon(&DAEMON_FLAGS);
    node.pull(BUSYBOX);
    set_pod_cidr(node);

    // Run one pod, so that the daemon opens the connections that it then keeps.
    let first = node.run_pod(pod("first"));
    node.add(&first, idle("app"));
    node.remove_pod(&first.id);
}

/// Adds a CNI plugin to the network that can be made slow or made to fail. It also fails to add a
/// pod if the daemon has forgotten the pod CIDR.
fn add_faulty_plugin() {
    let script = format!(
        "[ ! -e {DELAY_CNI} ] || sleep 0.3
         [ ! -e {FAIL_CNI} ] || exit 1
         [ $CNI_COMMAND != ADD ] || grep -qF {POD_CIDR}"
    );
    write_script("/var/cni/faulty", &script);
    let faulty = json!({"type": "faulty", "capabilities": {"ipRanges": true}});
    set_network(&[bridge(), faulty, portmap()]);
}

fn set_pod_cidr(node: &Node) {
    let network_config = Some(NetworkConfig {
        pod_cidr: POD_CIDR.into(),
    });
    let request = UpdateRuntimeConfigRequest {
        runtime_config: Some(RuntimeConfig { network_config }),
    };
    call!(node.runtime.update_runtime_config(request)).unwrap();
}

/// Lifts systemd's limit on how often D-Bus and its socket may be started.
fn allow_frequent_bus_restarts() {
    for unit in ["dbus.service", "dbus.socket"] {
        write(
            format!("/run/systemd/system/{unit}.d/often.conf"),
            "[Unit]\nStartLimitIntervalSec=0\n",
        );
    }
    sh("systemctl daemon-reload");
}
