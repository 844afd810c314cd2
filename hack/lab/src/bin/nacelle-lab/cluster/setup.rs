//! Boots a cluster's machines, and runs kubeadm on them.

use lab::kubeadm::{self, SKIP_SYSTEM_CHECK};
use lab::runtime::{CERTS_DIR, CNI_CONFIG, host_local, network_config, portmap};
use lab::shell::until;
use serde_json::json;

use super::{Cluster, Images, KUBECONFIG, Machine, Runtime, images};

impl Cluster {
    /// Makes the cluster, and returns once its nodes and its DNS are ready. `runtimes` are those of
    /// the control plane and of the two workers.
    pub fn up(&self, runtimes: [Runtime; 3], images: Images) {
        println!("==> booting the nodes of the cluster {}", self.name);
        self.gateway.up(&self.gateway);
        self.start_service(&self.gateway, "registry", &format!("{images:?}"));
        for (node, runtime) in self.nodes().into_iter().zip(runtimes) {
            node.up(&self.gateway);
            self.prepare(node);
            runtime.install(node);
        }
        self.wait_for_registry();

        println!("==> running kubeadm init");
        self.init_control_plane(runtimes[0]);
        println!("==> running kubeadm join");
        let join = self.control.sh("kubeadm token create --print-join-command");
        for (worker, runtime) in self.workers.iter().zip(&runtimes[1..]) {
            let socket = runtime.socket();
            worker.sh(&format!(
                "{join} --cri-socket unix://{socket} {SKIP_SYSTEM_CHECK}"
            ));
        }

        self.kubectl("wait --for condition=Ready --timeout 5m nodes --all");
        for add_on in ["daemonset/kube-proxy", "deployment/coredns"] {
            self.kubectl(&format!(
                "rollout status --namespace kube-system --timeout 5m {add_on}"
            ));
        }
    }

    /// Gives a node its network, its registry and kubelet's unit.
    fn prepare(&self, node: &Machine) {
        // CoreDNS refuses to start if the node's name server is on loopback.
        let name_server = format!("nameserver {}", self.gateway.address());
        node.write("/etc/resolv.conf", &name_server);
        let hosts = format!("127.0.0.1 localhost\n{} {}", node.address(), node.name);
        node.write("/etc/hosts", &hosts);
        node.write(
            &format!("{CERTS_DIR}/_default/hosts.toml"),
            &format!("server = \"http://{}\"", images::ADDRESS),
        );
        node.write(
            "/etc/systemd/system/kubelet.service",
            &kubeadm::kubelet_unit(),
        );

        // Each pod has a routed link to its node, and each node has routes to the others' pods.
        let links = json!({"type": "ptp", "ipam": host_local(&[&node.pod_subnet()])});
        node.write(CNI_CONFIG, &network_config(&[links, portmap()]));
        node.sh("echo 1 >/proc/sys/net/ipv4/ip_forward");
        for other in self.nodes() {
            if other.name != node.name {
                let (subnet, address) = (other.pod_subnet(), other.address());
                node.sh(&format!("ip route add {subnet} via {address}"));
            }
        }
    }

    fn wait_for_registry(&self) {
        let url = format!("http://{}/v2/{}", images::ADDRESS, images::LAST_IMAGE);
        until("the registry has its images", || {
            self.gateway
                .sh("systemctl is-active registry || { journalctl --unit registry; exit 1; }");
            self.gateway
                .try_sh(&format!("curl --silent --show-error --fail {url}"))
        });
    }

    fn init_control_plane(&self, runtime: Runtime) {
        // There is only one of each, and on a busy machine one that misses its lease would exit.
        let no_election = json!({"extraArgs": [{"name": "leader-elect", "value": "false"}]});
        let cluster = json!({"controllerManager": no_election, "scheduler": no_election});
        let config = kubeadm::config(runtime.socket(), cluster);
        self.control.write("/etc/kubeadm.yaml", &config);
        self.control.sh(&format!(
            "kubeadm init --config /etc/kubeadm.yaml {SKIP_SYSTEM_CHECK}"
        ));
        let access = self.control.sh(&format!("cat {KUBECONFIG}"));
        self.gateway.write(KUBECONFIG, &access);
    }
}
