//! `kubeadm init` with the settings that we ship, on images made from the real programs.

use std::path::Path;

use lab::image::{Image, Layer};
use lab::runtime::{CNI_CONFIG, Runtime, SOCKET, prepare_node};
use lab::shell::{tool, try_sh, until, write};
use lab::{eventually, leftovers, sh, standins};
use serde_json::{Value, json};

const KUBECTL: &str = "kubectl --kubeconfig /etc/kubernetes/admin.conf --cache-dir /run/kubectl";

pub fn run(nacelle: &Path) {
    let registry = prepare_node();

    let network = sh(&format!("cat {CNI_CONFIG}; rm {CNI_CONFIG}"));
    let cri = Runtime::Nacelle.start(nacelle);
    configure();

    registry.push("library/busybox:latest", &Image::busybox());
    standins::push_pause(&registry);
    for name in sh("kubeadm config images list --config /etc/kubeadm.yaml")
        .lines()
        .filter(|name| !name.contains("pause"))
    {
        let name = name.split_once('/').unwrap().1;
        let program = name.split(':').next().unwrap();
        let layer = Layer::default().program(
            &format!("usr/local/bin/{program}"),
            std::fs::read(tool(program)).unwrap(),
        );
        registry.push(name, &Image::empty().layer(layer));
    }

    // The check of the kernel wants its configuration file, and cgroup v2.
    sh("kubeadm init --config /etc/kubeadm.yaml --ignore-preflight-errors SystemVerification");
    kubectl("taint nodes --all node-role.kubernetes.io/control-plane-");
    println!("==> kubeadm init is done\n{}", kubectl("get nodes -o wide"));
    assert!(kubectl("get nodes").contains("NotReady"));

    let mut installer = lab::cluster::container(
        "install",
        &format!("echo '{network}' >/net.d/10-lab.conflist; exec sleep 1000000"),
    );
    installer["volumeMounts"] = json!([{"name": "config", "mountPath": "/net.d"}]);
    let volumes = json!([{"name": "config", "hostPath": {"path": "/etc/cni/net.d"}}]);
    let tolerations = json!([{"operator": "Exists"}]);
    roll_out(
        "DaemonSet",
        "cni",
        json!({"hostNetwork": true, "tolerations": tolerations, "containers": [installer], "volumes": volumes}),
    );
    let server = lab::cluster::container(
        "server",
        "hostname >/var/www/index.html; exec httpd -f -h /var/www",
    );
    roll_out("Deployment", "web", json!({"containers": [server]}));
    let address = kubectl("get pods --selector app=web -o 'jsonpath={.items[0].status.podIP}'");
    assert!(
        until("the pod answers", || try_sh(&format!(
            "curl --silent --fail {address}"
        )))
        .starts_with("web-")
    );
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

/// kubelet's unit as its package has it. kube-proxy would change the whole kernel's settings, and CoreDNS needs it.
fn configure() {
    let cluster = json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "ClusterConfiguration", "kubernetesVersion": sh("kubeadm version -o short"),
        "dns": {"disabled": true}, "proxy": {"disabled": true},
    });
    let in_a_node = "failCgroupV1: false\nfailSwapOn: false\nimageGCHighThresholdPercent: 100\nevictionHard: {memory.available: 100Mi}";
    write(
        "/etc/kubeadm.yaml",
        format!(
            "{}{in_a_node}\n---\n{cluster}\n",
            include_str!("../../../../../dist/kubeadm.yaml")
        ),
    );
    let unit = format!(
        "[Service]\nRestart=always\nEnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env\nExecStart={} \
         --bootstrap-kubeconfig /etc/kubernetes/bootstrap-kubelet.conf --kubeconfig /etc/kubernetes/kubelet.conf \
         --config /var/lib/kubelet/config.yaml $KUBELET_KUBEADM_ARGS\n",
        tool("kubelet").display()
    );
    write("/run/systemd/system/kubelet.service", unit);
    sh("systemctl daemon-reload; echo 1 >/proc/sys/net/ipv4/ip_forward");
}

fn kubectl(arguments: &str) -> String {
    sh(&format!("{KUBECTL} {arguments}"))
}

fn roll_out(kind: &str, name: &str, pod: Value) {
    let labels = json!({"app": name});
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    write(
        "/run/object.json",
        json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
            .to_string(),
    );
    kubectl("create -f /run/object.json");
    kubectl(&format!("rollout status --timeout 5m {kind}/{name}"));
}
