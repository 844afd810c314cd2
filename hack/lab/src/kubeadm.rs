//! What kubeadm needs in a test node: its settings, kubelet's unit, and images that are made from
//! the real programs.

use serde_json::{Value, json};

use crate::image::{Image, Layer};
use crate::registry::Registry;
use crate::runtime::SOCKET;
use crate::shell::{read_tool, sh, tool};
use crate::standins;

/// The flag that skips kubeadm's check of the system. That check wants the kernel's configuration
/// file and cgroup v2, which a node may lack.
pub const SKIP_SYSTEM_CHECK: &str = "--ignore-preflight-errors SystemVerification";

/// The settings that kubelet needs in a test node, in YAML.
const KUBELET_SETTINGS: &str = "apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
failCgroupV1: false
failSwapOn: false
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}";

/// The value of `security.capability` that gives a program `CAP_NET_BIND_SERVICE`.
const MAY_BIND_LOW_PORTS: [u8; 20] = [1, 0, 0, 2, 0, 4, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

/// Returns the text of `dist/kubeadm.yaml`, changed for a test node whose runtime serves on
/// `socket`. `cluster` has the fields of the ClusterConfiguration.
pub fn config(socket: &str, mut cluster: Value) -> String {
    cluster["apiVersion"] = "kubeadm.k8s.io/v1beta4".into();
    cluster["kind"] = "ClusterConfiguration".into();
    cluster["kubernetesVersion"] = version().into();
    join_documents(socket, &cluster)
}

fn join_documents(socket: &str, cluster: &Value) -> String {
    // With these zeros, kube-proxy leaves connection tracking alone. Some of its settings apply to
    // the whole kernel.
    let proxy = json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "mode": "iptables",
        "conntrack": {
            "maxPerCore": 0,
            "min": 0,
            "tcpEstablishedTimeout": "0s",
            "tcpCloseWaitTimeout": "0s",
        },
    });
    let shipped = include_str!("../../../dist/kubeadm.yaml").replace(SOCKET, socket);
    format!("{shipped}---\n{KUBELET_SETTINGS}\n---\n{cluster}\n---\n{proxy}\n")
}

/// Returns the text of a unit like the one in kubelet's package.
pub fn kubelet_unit() -> String {
    format!(
        "[Service]\n\
         Restart=always\n\
         EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env\n\
         ExecStart={} \
         --bootstrap-kubeconfig /etc/kubernetes/bootstrap-kubelet.conf \
         --kubeconfig /etc/kubernetes/kubelet.conf \
         --config /var/lib/kubelet/config.yaml $KUBELET_KUBEADM_ARGS\n",
        tool("kubelet").display()
    )
}

/// Pushes the images of etcd and the control plane, and the pause image.
pub fn push_control_plane(registry: &Registry) {
    standins::push_pause(registry);
    for program in [
        "etcd",
        "kube-apiserver",
        "kube-controller-manager",
        "kube-scheduler",
    ] {
        registry.push(
            &image_name(program),
            &Image::empty().layer(layer_of(program)),
        );
    }
}

/// Pushes the images of kube-proxy and CoreDNS.
pub fn push_add_ons(registry: &Registry) {
    let mut iptables =
        Layer::default().with_libraries(&["/usr/sbin/xtables-nft-multi", "/usr/lib/*/xtables/*"]);
    for family in ["iptables", "ip6tables"] {
        for command in ["", "-save", "-restore"] {
            iptables =
                iptables.symlink(&format!("usr/sbin/{family}{command}"), "xtables-nft-multi");
        }
    }
    let proxy = Image::busybox()
        .layer(iptables)
        .layer(layer_of("kube-proxy"));
    registry.push(&image_name("kube-proxy"), &proxy);

    // As in the public image, CoreDNS does not run as root, and its file has a capability.
    let coredns = Layer::default()
        .pax("SCHILY.xattr.security.capability", &MAY_BIND_LOW_PORTS)
        .program("coredns", read_tool("coredns"));
    let coredns = Image::empty()
        .layer(coredns)
        .with("User", "65532:65532")
        .with("Entrypoint", json!(["/coredns"]));
    registry.push(&image_name("coredns"), &coredns);
}

/// Returns the manifest of a DaemonSet or a Deployment whose pods have the spec `pod`, and the
/// label `app=NAME`.
pub fn workload(kind: &str, name: &str, pod: Value) -> String {
    let labels = json!({"app": name});
    let object = json!({
        "apiVersion": "apps/v1",
        "kind": kind,
        "metadata": {"name": name},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    });
    object.to_string()
}

fn version() -> String {
    sh(&format!("'{}' version -o short", tool("kubeadm").display()))
}

/// Returns the name, without its host, under which kubeadm pulls a program's image.
fn image_name(program: &str) -> String {
    sh(&format!(
        "kubeadm config images list --kubernetes-version {} | grep /{program}: | cut -d / -f 2-",
        version()
    ))
}

fn layer_of(program: &str) -> Layer {
    Layer::default().program(&format!("usr/local/bin/{program}"), read_tool(program))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubelets_settings_are_a_document_apart_from_the_shipped_ones() {
        let config = join_documents("/other.sock", &json!({}));
        let documents = Vec::from_iter(config.split("\n---\n"));
        assert!(documents[0].contains("criSocket: unix:///other.sock"));
        assert!(!documents[0].contains("failSwapOn"));
        assert!(documents[1].contains("kind: KubeletConfiguration"));
        assert!(documents[1].contains("failSwapOn: false"));
    }
}
