//! Runs a one-node Kubernetes cluster, made of etcd, an API server and a kubelet. The node's
//! runtime must be running already.

use std::process::Command;

use serde_json::{Value, json};

use crate::runtime::SOCKET;
use crate::shell::{output_of, sh, tool, try_sh, until, write};

const DIR: &str = "/run/cluster";
const SERVER: &str = "https://127.0.0.1:6443";
const TOKEN: &str = "lab";
/// Where the API server has the pods of the default namespace.
pub const PODS_URL: &str = "https://127.0.0.1:6443/api/v1/namespaces/default/pods";

/// A running cluster. Dropping it stops kubelet, which would otherwise bring back the pods that the
/// end of the test removes.
pub struct Cluster(());

/// Returns the configuration that kubelet needs in a test node, with `settings` added to it.
pub fn kubelet_config(settings: Value) -> String {
    let mut config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "failCgroupV1": false,
        "failSwapOn": false,
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "100Mi"},
    });
    config
        .as_object_mut()
        .unwrap()
        .extend(settings.as_object().unwrap().clone());
    config.to_string()
}

impl Cluster {
    /// Starts the cluster, and waits until its node is ready. `settings` are added to kubelet's
    /// configuration.
    pub fn start(settings: Value) -> Self {
        write_credentials();
        serve("etcd", &format!("--data-dir {DIR}/etcd"));
        serve_api_server();
        until("the API server is ready", || {
            output_of(curl().arg(format!("{SERVER}/api/v1/namespaces/default")))
        });
        let cluster = Self(());
        cluster.restart_kubelet(settings);
        cluster
    }

    /// Restarts kubelet with new settings, and waits until it has registered the node again and the
    /// node is ready.
    pub fn restart_kubelet(&self, settings: Value) {
        let _ = try_sh(&format!(
            "systemctl stop kubelet || true; {} delete nodes --all",
            Self::KUBECTL
        ));
        serve_kubelet(settings, &format!("--kubeconfig {DIR}/access"));
        self.wait_for(
            "nodes",
            ".items[0].status.conditions[?(@.type==\"Ready\")].status",
            "True",
        );
    }

    /// The command with which a script runs kubectl against this cluster.
    pub const KUBECTL: &str =
        "kubectl --kubeconfig /run/cluster/access --cache-dir /run/cluster/cache";

    /// Runs kubectl, which must succeed, and returns its output. A shell splits `arguments`.
    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        sh(&format!("{} {arguments}", Self::KUBECTL))
    }

    /// Creates a pod whose apps are given one second to stop, and waits until it is ready.
    #[track_caller]
    pub fn run(&self, name: &str, mut spec: Value) {
        spec["terminationGracePeriodSeconds"] = 1.into();
        self.create(name, spec);
        self.wait_for(
            &format!("pod {name}"),
            ".status.conditions[?(@.type==\"Ready\")].status",
            "True",
        );
    }

    /// Creates a pod, and does not wait for it.
    #[track_caller]
    pub fn create(&self, name: &str, mut spec: Value) {
        // The cluster has no scheduler to assign the pod to the node.
        spec["nodeName"] = sh("uname -n").into();
        let pod =
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec});
        write(format!("{DIR}/{name}.json"), pod.to_string());
        self.kubectl(&format!("create -f {DIR}/{name}.json"));
    }

    /// Waits until a pod's first app is ready. A pod that ends instead fails the test at once.
    #[track_caller]
    pub fn wait_until_ready(&self, pod: &str) {
        let is_ready = |status: &Value| status["containerStatuses"][0]["ready"] == true;
        let status = self.wait_for_status(pod, "is ready", |status| {
            is_ready(status) || has_ended(status)
        });
        assert!(
            is_ready(&status),
            "the pod {pod} has ended: {status}\n{}",
            self.log(pod)
        );
    }

    /// Waits until a pod that is never restarted has ended, and returns its first app's exit code.
    #[track_caller]
    pub fn wait_for_exit(&self, pod: &str) -> i64 {
        // A pod that is past its deadline can have its last phase while its app is still running.
        let status = self.wait_for_status(pod, "has ended", |status| {
            has_ended(status) && status["containerStatuses"][0]["state"]["running"].is_null()
        });
        match status["containerStatuses"][0]["state"]["terminated"]["exitCode"].as_i64() {
            Some(code) => code,
            None => panic!(
                "the app of the pod {pod} never ran: {status}\n{}",
                self.log(pod)
            ),
        }
    }

    /// Has kubelet stop a pod as it does for a deletion, but keep the pod's status and log. Returns
    /// the first app's exit code.
    #[track_caller]
    pub fn stop(&self, pod: &str) -> i64 {
        self.kubectl(&format!(
            "patch pod {pod} --patch '{}'",
            json!({"spec": {"activeDeadlineSeconds": 1}})
        ));
        self.wait_for_exit(pod)
    }

    /// Runs a script in a pod's first app through `kubectl exec`, and returns its output. If that
    /// fails, the returned text also has the exit status and the error message.
    pub fn exec(&self, pod: &str, script: &str) -> String {
        let quoted = script.replace('\'', r"'\''");
        try_sh(&format!(
            "{} exec --quiet {pod} -- sh -c '{quoted}'",
            Self::KUBECTL
        ))
        .unwrap_or_else(|error_message| error_message)
    }

    /// Returns what all of a pod's apps have logged, or else kubectl's error message.
    pub fn log(&self, pod: &str) -> String {
        try_sh(&format!("{} logs {pod} --all-containers", Self::KUBECTL))
            .unwrap_or_else(|error_message| error_message)
    }

    /// Waits until the pod's status satisfies `is_reached`, and returns that status. It polls with
    /// curl, because starting kubectl again and again would take a processor from the pod.
    #[track_caller]
    fn wait_for_status(&self, pod: &str, what: &str, is_reached: impl Fn(&Value) -> bool) -> Value {
        until(&format!("the pod {pod} {what}"), || {
            let answer = output_of(curl().arg(format!("{PODS_URL}/{pod}")))?;
            let status = serde_json::from_str::<Value>(&answer).unwrap()["status"].take();
            if is_reached(&status) {
                Ok(status)
            } else {
                Err(status.to_string())
            }
        })
    }

    /// Starts metrics-server on the node, and has the API server pass its API on to it.
    pub fn add_metrics_server(&self) {
        let flags = format!(
            "--kubeconfig {DIR}/access --authentication-kubeconfig {DIR}/access \
             --authorization-kubeconfig {DIR}/access --cert-dir {DIR}/metrics --secure-port 4443 \
             --kubelet-insecure-tls --kubelet-preferred-address-types InternalIP \
             --metric-resolution 15s"
        );
        serve("metrics-server", &flags);

        self.kubectl("create service externalname metrics --external-name localhost --tcp 4443");
        let api = json!({
            "apiVersion": "apiregistration.k8s.io/v1",
            "kind": "APIService",
            "metadata": {"name": "v1beta1.metrics.k8s.io"},
            "spec": {
                "service": {"namespace": "default", "name": "metrics", "port": 4443},
                "group": "metrics.k8s.io",
                "version": "v1beta1",
                "insecureSkipTLSVerify": true,
                "groupPriorityMinimum": 100,
                "versionPriority": 100,
            },
        });
        self.kubectl(&format!("create -f - <<<'{api}'"));
    }

    /// Creates a RuntimeClass for the runtime handler of the same name.
    pub fn add_runtime_class(&self, name: &str) {
        let class = json!({
            "apiVersion": "node.k8s.io/v1",
            "kind": "RuntimeClass",
            "metadata": {"name": name},
            "handler": name,
        });
        self.kubectl(&format!("create -f - <<<'{class}'"));
    }

    /// Returns a field of an object, or else kubectl's error message. `path` is a JSONPath without
    /// its braces.
    pub fn get(&self, object: &str, path: &str) -> String {
        try_sh(&format!(
            "{} get {object} -o 'jsonpath={{{path}}}'",
            Self::KUBECTL
        ))
        .unwrap_or_else(|error_message| error_message)
    }

    /// Waits until [`Self::get`] returns `wanted`.
    #[track_caller]
    pub fn wait_for(&self, object: &str, path: &str, wanted: &str) {
        // kubectl is slow to start, so one call also fetches the status that explains a failure.
        let command = format!(
            "{} get {object} -o 'jsonpath={{{path}}} STATUS: {{..status}}'",
            Self::KUBECTL
        );
        until(&format!("{path} of {object} is {wanted}"), || {
            let answer = try_sh(&command)?;
            match answer.split_once("STATUS:") {
                Some((value, _)) if value.trim() == wanted => Ok(()),
                _ => Err(answer),
            }
        });
    }

    /// Fetches one of kubelet's own pages, such as `/stats/summary`.
    #[track_caller]
    pub fn scrape(&self, path: &str) -> String {
        sh(&format!(
            "curl --silent --show-error --fail --insecure https://127.0.0.1:10250{path}"
        ))
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        stop_kubelet();
    }
}

/// Returns a curl command that the API server admits. The caller adds the request.
pub fn curl() -> Command {
    let mut command = Command::new("curl");
    command.args(["--silent", "--show-error", "--fail", "--insecure"]);
    command.args(["--oauth2-bearer", TOKEN]);
    command
}

/// Writes the API server's keys, and the kubeconfig with which kubelet and kubectl reach it.
fn write_credentials() {
    write(
        format!("{DIR}/tokens"),
        format!("{TOKEN},admin,1,system:masters\n"),
    );
    let server = json!({"server": SERVER, "insecure-skip-tls-verify": true});
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "lab",
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "clusters": [{"name": "lab", "cluster": server}],
        "users": [{"name": "lab", "user": {"token": TOKEN}}],
    });
    write(format!("{DIR}/access"), kubeconfig.to_string());
    // The API server shows the second key's certificate to the servers that extend its API.
    sh(&format!(
        "cd {DIR}; openssl genrsa -out accounts.key 2048
         openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=proxy \
         -keyout proxy.key -out proxy.crt 2>&1"
    ));
}

fn serve_api_server() {
    let flags = format!(
        "--etcd-servers http://127.0.0.1:2379 \
         --cert-dir {DIR}/certs \
         --token-auth-file {DIR}/tokens \
         --service-account-key-file {DIR}/accounts.key \
         --service-account-signing-key-file {DIR}/accounts.key \
         --requestheader-client-ca-file {DIR}/proxy.crt \
         --requestheader-username-headers X-Remote-User \
         --requestheader-group-headers X-Remote-Group \
         --proxy-client-cert-file {DIR}/proxy.crt \
         --proxy-client-key-file {DIR}/proxy.key \
         --service-account-issuer https://lab \
         --service-cluster-ip-range 10.96.0.0/24 \
         --allow-privileged \
         --disable-admission-plugins ServiceAccount,TaintNodesByCondition \
         --kubelet-preferred-address-types InternalIP"
    );
    serve("kube-apiserver", &flags);
}

/// Starts kubelet on the node's runtime. Its API admits any client.
pub(crate) fn serve_kubelet(mut settings: Value, flags: &str) {
    settings["authentication"] =
        json!({"anonymous": {"enabled": true}, "webhook": {"enabled": false}});
    settings["authorization"] = json!({"mode": "AlwaysAllow"});
    write(format!("{DIR}/kubelet.json"), kubelet_config(settings));
    // systemd keeps a stopped kubelet's unit for as long as nacelle's own unit names it.
    if sh("systemctl show --value --property Transient kubelet") == "yes" {
        sh("systemctl restart kubelet");
        return;
    }
    serve(
        "kubelet",
        &format!(
            "--config {DIR}/kubelet.json --container-runtime-endpoint unix://{SOCKET} {flags}"
        ),
    );
}

/// Stops kubelet. If the test is failing, it first prints kubelet's last errors.
pub(crate) fn stop_kubelet() {
    if std::thread::panicking() {
        let errors =
            try_sh("journalctl --unit kubelet --grep ^E --lines 8 --no-pager --output cat");
        eprintln!("{}", errors.unwrap_or_default());
    }
    let _ = try_sh("systemctl stop kubelet");
}

/// Returns an entry for the `containers` of a pod's manifest, which runs a script in busybox.
pub fn container(name: &str, script: &str) -> Value {
    json!({"name": name, "image": "busybox", "command": ["sh", "-c", script]})
}

/// Returns whether a pod's phase is one that it never leaves.
fn has_ended(status: &Value) -> bool {
    status["phase"] == "Succeeded" || status["phase"] == "Failed"
}

/// Starts a tool as a transient unit of the same name, which systemd restarts if it fails.
fn serve(program: &str, flags: &str) {
    let restart = "--property Restart=on-failure --property RestartSec=200ms";
    sh(&format!(
        "systemd-run --quiet --collect --unit {program} {restart} '{}' {flags}",
        tool(program).display()
    ));
}
