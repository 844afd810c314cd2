//! A one-node Kubernetes cluster, in a node whose runtime is up: etcd, an API server and a kubelet.

use serde_json::{Value, json};

use crate::runtime::SOCKET;
use crate::shell::{sh, tool, try_sh, until, write};

const DIR: &str = "/run/cluster";
const TOKEN: &str = "lab";

/// Dropping it stops kubelet, which would otherwise bring back the pods that are removed next.
pub struct Cluster(());

/// What kubelet needs in a node, with `settings` on top.
pub fn kubelet_config(settings: Value) -> String {
    let mut config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "failCgroupV1": false,
        "failSwapOn": false, "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "100Mi"},
    });
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    config.to_string()
}

impl Cluster {
    /// `settings` are kubelet's.
    pub fn start(settings: Value) -> Self {
        write(format!("{DIR}/tokens"), format!("{TOKEN},admin,1,system:masters\n"));
        let server = json!({"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": true});
        let access = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "clusters": [{"name": "lab", "cluster": server}],
            "users": [{"name": "lab", "user": {"token": TOKEN}}],
        });
        write(format!("{DIR}/access"), access.to_string());
        sh(&format!("openssl genrsa -out {DIR}/accounts.key 2048"));

        serve("etcd", &format!("--data-dir {DIR}/etcd"));
        serve(
            "kube-apiserver",
            &format!(
                "--etcd-servers http://127.0.0.1:2379 --cert-dir {DIR}/certs --token-auth-file {DIR}/tokens \
                 --service-account-key-file {DIR}/accounts.key --service-account-signing-key-file {DIR}/accounts.key \
                 --service-account-issuer https://lab --service-cluster-ip-range 10.96.0.0/24 --allow-privileged \
                 --disable-admission-plugins ServiceAccount,TaintNodesByCondition \
                 --kubelet-preferred-address-types InternalIP"
            ),
        );
        until("the API server is ready", || try_sh(&format!("{} get namespace default", Self::KUBECTL)));
        let cluster = Self(());
        cluster.restart_kubelet(settings);
        cluster
    }

    pub fn restart_kubelet(&self, mut settings: Value) {
        settings["authentication"] = json!({"anonymous": {"enabled": true}, "webhook": {"enabled": false}});
        settings["authorization"] = json!({"mode": "AlwaysAllow"});
        let _ = try_sh(&format!("systemctl stop kubelet || true; {} delete nodes --all", Self::KUBECTL));
        write(format!("{DIR}/kubelet.json"), kubelet_config(settings));
        serve(
            "kubelet",
            &format!(
                "--config {DIR}/kubelet.json --kubeconfig {DIR}/access --container-runtime-endpoint unix://{SOCKET}"
            ),
        );
        self.wait_for("nodes", ".items[0].status.conditions[?(@.type==\"Ready\")].status", "True");
    }

    /// For a script.
    pub const KUBECTL: &str = "kubectl --kubeconfig /run/cluster/access --cache-dir /run/cluster/cache";

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        sh(&format!("{} {arguments}", Self::KUBECTL))
    }

    /// Creates a pod whose apps are given one second to stop, and waits until it is ready.
    #[track_caller]
    pub fn run(&self, name: &str, mut spec: Value) {
        spec["terminationGracePeriodSeconds"] = 1.into();
        // There is no scheduler.
        spec["nodeName"] = sh("uname -n").into();
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec});
        write(format!("{DIR}/{name}.json"), pod.to_string());
        self.kubectl(&format!("create -f {DIR}/{name}.json"));
        self.wait_for(&format!("pod {name}"), ".status.conditions[?(@.type==\"Ready\")].status", "True");
    }

    /// For the handler of the same name.
    pub fn add_runtime_class(&self, name: &str) {
        let class = json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": name}, "handler": name});
        self.kubectl(&format!("create -f - <<<'{class}'"));
    }

    /// `path` is a JSONPath, without its braces.
    pub fn get(&self, object: &str, path: &str) -> String {
        try_sh(&format!("{} get {object} -o 'jsonpath={{{path}}}'", Self::KUBECTL))
            .unwrap_or_else(|complaint| complaint)
    }

    #[track_caller]
    pub fn wait_for(&self, object: &str, path: &str, wanted: &str) {
        until(&format!("{path} of {object} is {wanted}"), || {
            if self.get(object, path) == wanted { Ok(()) } else { Err(self.get(object, "..status")) }
        });
    }

    /// One of kubelet's own pages, such as `/stats/summary`.
    #[track_caller]
    pub fn scrape(&self, path: &str) -> String {
        sh(&format!("curl --silent --show-error --fail --insecure https://127.0.0.1:10250{path}"))
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "{}",
                try_sh("journalctl --unit kubelet --grep ^E --lines 8 --no-pager --output cat").unwrap_or_default()
            );
        }
        let _ = try_sh("systemctl stop kubelet");
    }
}

/// An app of a pod's manifest, which runs a script in busybox.
pub fn container(name: &str, script: &str) -> Value {
    json!({"name": name, "image": "busybox", "command": ["sh", "-c", script]})
}

fn serve(program: &str, flags: &str) {
    let restart = "--property Restart=on-failure --property RestartSec=200ms";
    sh(&format!("systemd-run --quiet --collect --unit {program} {restart} '{}' {flags}", tool(program).display()));
}
