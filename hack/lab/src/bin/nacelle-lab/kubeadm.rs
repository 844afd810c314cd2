//! Runs `kubeadm init` with the settings in `dist/`, on images that are made from the real
//! programs.

use std::path::Path;

use lab::cluster::container;
use lab::image::Image;
use lab::runtime::{CNI_CONFIG, Runtime, SOCKET, prepare_node};
use lab::shell::{try_sh, until, write};
use lab::{eventually, kubeadm, leftovers, sh};
use serde_json::{Value, json};

const KUBECTL: &str = "kubectl --kubeconfig /etc/kubernetes/admin.conf --cache-dir /run/kubectl";

/// Brings up a cluster, runs a DaemonSet and a Deployment in it, and resets it.
pub fn run(nacelle: &Path) {
    let registry = prepare_node();
    // As in a real cluster, the node has no network until a DaemonSet installs one.
    let network = sh(&format!("cat {CNI_CONFIG}; rm {CNI_CONFIG}"));
    let cri = Runtime::Nacelle.start(nacelle);
    configure_kubeadm();
    registry.push("library/busybox:latest", &Image::busybox());
    kubeadm::push_control_plane(&registry);

    sh(&format!(
        "kubeadm init --config /etc/kubeadm.yaml {}",
        kubeadm::SKIP_SYSTEM_CHECK
    ));
    kubectl("taint nodes --all node-role.kubernetes.io/control-plane-");
    println!("==> kubeadm init is done\n{}", kubectl("get nodes -o wide"));
    assert!(kubectl("get nodes").contains("NotReady"));

    install_network(&network);
    deploy_web_server();
    println!(
        "==> the DaemonSet and the Deployment run\n{}",
        sh(&format!("'{}' list", nacelle.display()))
    );

    sh(&format!(
        "kubeadm reset --force --cri-socket unix://{SOCKET}"
    ));
    eventually("no pod is left", || cri.pods().is_empty());
    leftovers::assert_none();
    println!("==> kubeadm reset has left nothing behind");
}

fn configure_kubeadm() {
    // The add-ons are left out, because `hack/cluster` runs them.
    let cluster = json!({"dns": {"disabled": true}, "proxy": {"disabled": true}});
    write("/etc/kubeadm.yaml", kubeadm::config(SOCKET, cluster));
    write(
        "/run/systemd/system/kubelet.service",
        kubeadm::kubelet_unit(),
    );
    // kubeadm checks that IP forwarding is on.
    sh("systemctl daemon-reload; echo 1 >/proc/sys/net/ipv4/ip_forward");
}

/// Runs a DaemonSet that writes the node's CNI configuration, as a network add-on does.
fn install_network(config: &str) {
    let script = format!("echo '{config}' >/net.d/10-lab.conflist; exec sleep 1000000");
    let mut installer = container("install", &script);
    installer["volumeMounts"] = json!([{"name": "config", "mountPath": "/net.d"}]);
    let pod = json!({
        "hostNetwork": true,
        "tolerations": [{"operator": "Exists"}],
        "containers": [installer],
        "volumes": [{"name": "config", "hostPath": {"path": "/etc/cni/net.d"}}],
    });
    roll_out("DaemonSet", "cni", pod);
}

/// Runs a Deployment of a web server, and fetches a page from its pod's address.
fn deploy_web_server() {
    let server = container(
        "server",
        "hostname >/var/www/index.html; exec httpd -f -h /var/www",
    );
    roll_out("Deployment", "web", json!({"containers": [server]}));
    let address = kubectl("get pods --selector app=web -o 'jsonpath={.items[0].status.podIP}'");
    let fetch = format!("curl --silent --fail {address}");
    let page = until("the pod answers", || try_sh(&fetch));
    assert!(page.starts_with("web-"));
}

fn kubectl(arguments: &str) -> String {
    sh(&format!("{KUBECTL} {arguments}"))
}

/// Creates a DaemonSet or a Deployment with `pod` as its pods' spec, and waits until they run.
fn roll_out(kind: &str, name: &str, pod: Value) {
    write("/run/object.json", kubeadm::workload(kind, name, pod));
    kubectl("create -f /run/object.json");
    kubectl(&format!("rollout status --timeout 5m {kind}/{name}"));
}
