//! Tests pods' networks, which the real CNI plugins make.

use lab::api::*;
use lab::request::{app, idle, pod};
use lab::runtime::{CNI_CONFIG, bridge, host_local, portmap, set_network};
use lab::shell::{try_sh, until, write_script};
use lab::{Init, Node, call, in_node, sh};
use serde_json::{Value, json};

/// A script that serves the pod's hostname over HTTP.
const SERVER: &str = "hostname >/var/www/index.html; exec httpd -f -h /var/www";

/// Waits until `address` answers over HTTP, and returns its page.
fn fetch(address: &str) -> String {
    until("the pod answers", || {
        try_sh(&format!(
            "curl --silent --fail --max-time 2 'http://{address}'"
        ))
    })
}

/// Returns the conditions in the runtime's status.
fn conditions(node: &Node) -> Vec<RuntimeCondition> {
    let response = call!(node.runtime.status(StatusRequest::default())).unwrap();
    response.status.unwrap().conditions
}

/// Checks that a pod's server can be reached from the host, through a host port, and from another
/// pod.
fn assert_pods_are_reachable(node: &Node) {
    let ports = [(8080, 80), (0, 81)].map(|(host_port, container_port)| PortMapping {
        host_port,
        container_port,
        ..Default::default()
    });
    let server = node.run_pod(pod("server").with(|pod| pod.port_mappings = ports.into()));
    node.add(&server, app("app", SERVER));

    let address = node.address(&server);
    assert_eq!([fetch(&address), fetch("192.0.2.2:8080")], ["server"; 2]);

    let client = node.run_pod(pod("client"));
    let page = node.output_of(&client, app("app", &format!("wget -qO- {address}")));
    assert_eq!(page, "server");
}

#[test]
fn bridge_and_portmap() {
    in_node(Init::Systemd, |node| assert_pods_are_reachable(node));
}

#[test]
fn plugins_are_found_where_fedora_installs_them() {
    in_node(Init::Systemd, |node| {
        sh("mount -t tmpfs tmpfs /usr/libexec
            mount --mkdir --bind --make-private /usr/lib/cni /usr/libexec/cni
            mount -t tmpfs tmpfs /usr/lib/cni");
        assert_pods_are_reachable(node);
    });
}

#[test]
fn ptp_and_portmap() {
    in_node(Init::Systemd, |node| {
        set_network(&[
            json!({"type": "ptp", "ipam": host_local(&["10.89.0.0/24"])}),
            portmap(),
        ]);
        assert_pods_are_reachable(node);
    });
}

#[test]
fn dual_stack_reports_ipv4_first() {
    in_node(Init::Systemd, |node| {
        set_network(&[
            json!({"type": "ptp", "ipam": host_local(&["fd00:88::/64", "10.89.0.0/24"])}),
        ]);
        let web = node.run_pod(pod("web"));
        node.add(&web, app("app", SERVER));

        let network = node.pod_status(&web).network.unwrap();
        assert_eq!(network.ip, "10.89.0.2");

        let ipv6 = PodIp {
            ip: "fd00:88::2".into(),
        };
        assert_eq!(network.additional_ips, [ipv6]);
        assert_eq!([fetch("10.89.0.2"), fetch("[fd00:88::2]")], ["web"; 2]);
    });
}

/// A pod has its own sysctls, hostname and `resolv.conf`. One on the host's network that sets none
/// of them has the host's.
#[test]
fn files_and_sysctls() {
    in_node(Init::Systemd, |node| {
        let strings = |words: &[&str]| words.iter().map(|word| word.to_string()).collect();
        let dns = DnsConfig {
            servers: strings(&["192.0.2.53", "192.0.2.54"]),
            searches: strings(&["a.lab", "lab"]),
            options: strings(&["ndots:5"]),
        };
        let sysctls = [
            ("net.ipv4.conf.eth0.arp_ignore", "2"),
            ("kernel.shmmni", "1234"),
            ("fs/mqueue/msg_max", "20"),
        ];
        let read = "cd /proc/sys; cat net/ipv4/conf/eth0/arp_ignore kernel/shmmni \
                    fs/mqueue/msg_max net/ipv4/ip_unprivileged_port_start";
        let before = sh(read);

        let web = node.run_pod(pod("web").with(|pod| {
            pod.dns_config = Some(dns);
            pod.linux().sysctls = sysctls
                .map(|(key, value)| (key.into(), value.into()))
                .into();
        }));
        let id = node.add(&web, idle("app"));
        assert_eq!(node.exec(&id, read), "2\n1234\n20\n0");
        assert_eq!(sh(read), before);

        let expected = "web\nweb\nsearch a.lab lab\nnameserver 192.0.2.53\n\
                        nameserver 192.0.2.54\noptions ndots:5";
        let files = "hostname; cat /etc/hostname /etc/resolv.conf";
        assert_eq!(node.exec(&id, files), expected);
        assert_eq!(
            node.output_of(&node.run_host_network_pod(), app("app", files)),
            sh(files)
        );
    });
}

#[test]
fn the_network_turns_ready_when_a_configuration_appears() {
    in_node(Init::Systemd, |node| {
        std::fs::remove_file(CNI_CONFIG).unwrap();
        node.restart_daemon(&[]);
        let summary = || -> Vec<String> {
            conditions(node)
                .iter()
                .map(|it| format!("{}={}", it.r#type, it.status))
                .collect()
        };

        assert_eq!(summary(), ["RuntimeReady=true", "NetworkReady=false"]);
        assert!(node.is_ready(&node.run_host_network_pod()));

        set_network(&[bridge()]);
        assert_eq!(summary(), ["RuntimeReady=true", "NetworkReady=true"]);
        assert_eq!(node.address(&node.run_pod(pod("web"))), "10.88.0.2");
    });
}

#[test]
fn the_pod_cidr_and_bandwidth_reach_the_plugins_that_ask() {
    in_node(Init::Systemd, |node| {
        let network_config = Some(NetworkConfig {
            pod_cidr: "10.90.3.0/24".into(),
        });
        let request = UpdateRuntimeConfigRequest {
            runtime_config: Some(RuntimeConfig { network_config }),
        };
        call!(node.runtime.update_runtime_config(request)).unwrap();
        // kubelet sends the CIDR only once, so the daemon must remember it.
        node.restart_daemon(&[]);

        set_network(&[
            json!({
                "type": "ptp",
                "ipam": {"type": "host-local"},
                "capabilities": {"ipRanges": true},
            }),
            json!({"type": "bandwidth", "capabilities": {"bandwidth": true}}),
        ]);
        let web = node.run_pod(pod("web").with(|pod| {
            pod.annotations = [("kubernetes.io/ingress-bandwidth".into(), "10M".into())].into()
        }));
        assert_eq!(node.address(&web), "10.90.3.2");
        assert!(sh("tc qdisc show").contains("rate 10Mbit"));
    });
}

#[test]
fn a_failed_del_is_retried_with_what_add_was_given() {
    in_node(Init::Systemd, |node| {
        // The plugin records its input, and fails while /run/fail exists.
        write_script(
            "/var/cni/spy",
            "cat >/run/$CNI_COMMAND.json; echo \"$CNI_ARGS\" >/run/$CNI_COMMAND.args; \
             [ ! -e /run/fail ] || { echo busy >&2; exit 1; }",
        );
        let flags = ["--cni-bin-dir", "/var/cni", "--cni-bin-dir", "/usr/lib/cni"];
        node.restart_daemon(&flags);
        set_network(&[
            bridge(),
            json!({
                "type": "spy",
                "capabilities": {"cgroupPath": true, "io.kubernetes.cri.pod-annotations": true},
            }),
        ]);

        let web = node.run_pod(pod("web").with(|pod| {
            pod.annotations = [("a".into(), "b".into())].into();
            pod.linux().cgroup_parent = "/web.slice".into();
        }));
        let id = node.add(&web, idle("app"));

        sh(&format!("touch /run/fail; rm {CNI_CONFIG}"));
        lab::node::assert_refused(
            node.try_stop_pod(&web.id),
            lab::Code::Unknown,
            &["stop pod lab/web", "CNI plugin spy DEL: busy"],
        );
        assert!(!node.is_ready(&web));
        assert_eq!(node.status(&id).exit_code, 137);

        // The retry works although the configuration, the namespace and the first daemon are gone.
        sh(&format!("rm /run/fail; ip netns delete nacelle-{}", web.id));
        node.restart_daemon(&flags);
        node.try_stop_pod(&web.id).unwrap();
        let add: Value = sh("cat /run/ADD.json").parse().unwrap();
        let del: Value = sh("cat /run/DEL.json").parse().unwrap();
        assert_eq!(
            add["runtimeConfig"],
            json!({"cgroupPath": "/web.slice", "io.kubernetes.cri.pod-annotations": {"a": "b"}})
        );
        assert_eq!(add, del);

        let args = format!(
            "IgnoreUnknown=1;K8S_POD_NAMESPACE=lab;K8S_POD_NAME=web;\
             K8S_POD_INFRA_CONTAINER_ID={};K8S_POD_UID=uid-web",
            web.id
        );
        assert_eq!(sh("cat /run/ADD.args /run/DEL.args | uniq"), args);
    });
}

#[test]
fn from_cni_1_1_a_plugin_says_whether_the_network_is_ready() {
    in_node(Init::Systemd, |node| {
        write_script(
            "/var/cni/agent",
            "[ $CNI_COMMAND = STATUS ] && [ -e /run/agent ] || \
             { echo '{\"msg\": \"no agent\"}'; exit 1; }",
        );
        node.restart_daemon(&["--cni-bin-dir", "/var/cni"]);
        let config = json!({"cniVersion": "1.1.0", "name": "lab", "plugins": [{"type": "agent"}]});
        lab::shell::write(CNI_CONFIG, config.to_string());

        let network = || conditions(node).remove(1);
        assert!(!network().status, "{:?}", network());
        assert!(
            network().message.contains("STATUS: no agent"),
            "{:?}",
            network()
        );

        sh("touch /run/agent");
        assert!(network().status);
    });
}

#[test]
fn a_pods_sysctls_are_set_after_the_plugins_have_run() {
    in_node(Init::Systemd, |node| {
        let port_start = "net.ipv4.ip_unprivileged_port_start";
        let tuning = json!({"type": "tuning", "sysctl": {port_start: "500"}});
        set_network(&[bridge(), tuning]);
        let of_interface = "net.ipv4.conf.eth0.arp_ignore";
        let web = node.run_pod(pod("web").with(|pod| {
            pod.linux().sysctls = [(of_interface.into(), "2".into())].into();
        }));
        let script = format!("sysctl -n {of_interface} {port_start}");
        assert_eq!(node.output_of(&web, app("app", &script)).trim(), "2\n0");
    });
}
