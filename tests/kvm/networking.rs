//! Tests that a guest takes over the network that CNI has made for its pod, and that the pod ends
//! with its machine.

use lab::api::*;
use lab::node::assert_refused;
use lab::request::{app, pod};
use lab::runtime::{bridge, host_local, portmap, set_network};
use lab::shell::{try_sh, write_script};
use lab::{Code, Init, eventually, in_node, sh};
use serde_json::json;

use super::{SERVER, boot, fetch};

#[test]
fn the_guest_takes_over_a_bridged_network_and_ends_when_its_file_server_dies() {
    in_node(Init::Systemd, |node| {
        let mut network = bridge();
        network["mtu"] = 1400.into();
        network["ipam"] = host_local(&["10.88.0.0/16", "fd00:88::/64"]);
        set_network(&[network, portmap()]);

        let web = boot(
            node,
            pod("web").with(|pod| {
                pod.port_mappings = vec![PortMapping {
                    host_port: 8080,
                    container_port: 80,
                    ..Default::default()
                }]
            }),
            "",
        );
        let id = node.add(&web, app("app", SERVER));
        assert_eq!(
            [
                fetch("10.88.0.2"),
                fetch("[fd00:88::2]"),
                fetch("192.0.2.2:8080")
            ],
            ["web"; 3]
        );

        // The guest's link has the MAC address and the MTU of the one that CNI has made.
        let link = "cat /sys/class/net/eth0/address /sys/class/net/eth0/mtu";
        assert_eq!(
            node.exec(&id, link),
            sh(&format!("ip netns exec nacelle-{} {link}", web.id))
        );

        sh("kill -KILL $(pgrep --newest virtiofsd)");
        assert!(
            node.wait_for_exit(&id)
                .message
                .contains("the file server has ended")
        );
        eventually("QEMU is gone", || try_sh("pgrep qemu-system").is_err());
    });
}

#[test]
fn the_guest_takes_over_a_link_local_gateway_and_ends_when_qemu_dies() {
    in_node(Init::Systemd, |node| {
        // This plugin sets up a network as Calico does. The pod has an address with no subnet, a
        // route to a gateway that does not exist, and a neighbour entry for that gateway. If
        // /run/odd exists, the plugin also adds a link that a guest cannot take over.
        let script = r#"[ $CNI_COMMAND = ADD ] || exit 0
            inside() { ip -netns "${CNI_NETNS##*/}" "$@"; }
            mac=$(jq -r '.prevResult.interfaces[0].mac')
            inside address flush eth0; inside address add 10.89.0.2/32 dev eth0
            inside route add 169.254.1.1 dev eth0 scope link
            inside route add default via 169.254.1.1
            inside neighbour add 169.254.1.1 lladdr "$mac" dev eth0 nud permanent
            [ ! -e /run/odd ] || { inside tuntap add odd0 mode tun; inside link set odd0 up; }"#;
        write_script("/var/cni/calico", script);
        node.restart_daemon(&["--cni-bin-dir", "/var/cni", "--cni-bin-dir", "/usr/lib/cni"]);
        set_network(&[
            json!({"type": "ptp", "ipam": host_local(&["10.89.0.0/24"])}),
            json!({"type": "calico"}),
        ]);

        let web = boot(node, pod("web"), "");
        let id = node.add(&web, app("app", SERVER));
        assert_eq!(fetch("10.89.0.2"), "web");
        assert_eq!(
            node.exec(&id, "echo $(ip -4 route)"),
            "default via 169.254.1.1 dev eth0 169.254.1.1 dev eth0 scope link"
        );
        assert!(node.exec(&id, "ip neigh").contains("PERMANENT"));

        sh("kill -KILL $(pgrep qemu-system); touch /run/odd");
        assert!(node.wait_for_exit(&id).message.contains("ended"));
        assert!(!node.is_ready(&web));
        assert_refused(
            node.try_run_pod_as("kvm", pod("odd")),
            Code::FailedPrecondition,
            &["link odd0 is of the type tun"],
        );
    });
}
