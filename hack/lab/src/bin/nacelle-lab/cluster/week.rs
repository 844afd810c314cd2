//! An operator's week: one worker moves from containerd to nacelle and back, and the other's
//! nacelle is upgraded in place, while a Service takes traffic. The steps are the manual's.

use std::collections::BTreeMap;

use lab::shell::until;
use lab::{leftovers, sh};
use serde_json::json;

use super::{Cluster, Images, Machine, Runtime};

/// What containerd can leave on a node once it has been removed, besides the leftovers of a pod.
const CONTAINERD_PROBES: [(&str, &str); 5] = [
    (
        "unit",
        "systemctl list-units --all --plain --no-legend 'cri-containerd-*'",
    ),
    ("process", "pgrep -a '^(containerd|runc|pause)'"),
    (
        "mount",
        "grep -E ' /(run|var/lib)/containerd' /proc/1/mountinfo",
    ),
    (
        "cgroup",
        "find /sys/fs/cgroup -type d -name 'cri-containerd-*'",
    ),
    // containerd names the directories of pods, containers and tasks by their IDs.
    (
        "directory",
        "find /{run,var/lib}/containerd/*.{task,cri,shim} -type d 2>/dev/null | grep -E '/[0-9a-f]{64}$'",
    ),
];

/// The same for nacelle, after `nacelle purge`.
const NACELLE_PROBES: [(&str, &str); 3] = [
    ("process", "pgrep -ax nacelle"),
    (
        "mount",
        "grep -E ' /(run|var/lib)/nacelle' /proc/1/mountinfo",
    ),
    ("directory", "ls -d /{run,var/lib}/nacelle 2>/dev/null"),
];

/// The settings of the whole kernel that kubelet and kube-proxy would change if they could.
const KERNEL_SETTINGS: &str = "/proc/sys/vm/{overcommit_memory,panic_on_oom} \
    /proc/sys/kernel/{panic,panic_on_oops,keys/root_max*} \
    /proc/sys/net/netfilter/nf_conntrack_{max,buckets,tcp_timeout_*}";

/// Runs the week on a cluster that is not up yet. The caller removes the cluster afterwards.
pub fn run(cluster: &Cluster) {
    let kernel_settings = read_kernel_settings();
    let runtimes = [Runtime::Nacelle, Runtime::Containerd, Runtime::Released];
    cluster.up(runtimes, Images::Basic);
    let [moved, upgraded] = &cluster.workers;
    deploy_web_server(cluster);
    start_traffic(cluster);
    assert_serves(cluster, moved, Runtime::Containerd);
    assert_serves(cluster, upgraded, Runtime::Released);

    println!("==> draining {}", moved.name);
    drain(cluster, moved);
    // The upgrade comes now, when its node is the only one that serves.
    println!("==> upgrading nacelle on {}", upgraded.name);
    upgrade_in_place(cluster, upgraded);
    println!("==> moving {} to nacelle", moved.name);
    move_to_nacelle(moved);
    return_to_service(cluster, moved, Runtime::Containerd, Runtime::Nacelle);

    println!("==> moving {} back to containerd", moved.name);
    drain(cluster, moved);
    move_to_containerd(moved);
    return_to_service(cluster, moved, Runtime::Nacelle, Runtime::Containerd);
    assert_serves(cluster, upgraded, Runtime::Nacelle);
    assert_no_request_failed(cluster);

    println!("==> running kubeadm reset");
    reset(moved, Runtime::Containerd);
    reset(upgraded, Runtime::Nacelle);
    reset(&cluster.control, Runtime::Nacelle);
    // There can be more settings now, if the cluster has had the kernel load a module.
    let settings_now = read_kernel_settings();
    for setting in kernel_settings.lines() {
        assert!(
            settings_now.lines().any(|line| line == setting),
            "{setting} has changed"
        );
    }
    if !kernel_settings.contains("nf_conntrack_max") {
        println!("==> skipped the settings of nf_conntrack, which was not loaded at the start");
    }
    println!("==> only containerd's images are left, and the kernel's settings are unchanged");
}

fn read_kernel_settings() -> String {
    sh(&format!("grep --no-messages . {KERNEL_SETTINGS} || true"))
}

/// Runs four web servers behind a Service. Each one's page is the name of its node.
fn deploy_web_server(cluster: &Cluster) {
    let labels = json!({"app": "web"});
    let script = "echo $NODE >/var/www/index.html; trap exit TERM; httpd -f -h /var/www & wait";
    let server = json!({
        "name": "server",
        "image": "busybox:stable",
        "command": ["sh", "-c", script],
        "env": [{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
        // The probe goes through the runtime, and looks the Service's name up in CoreDNS.
        "readinessProbe": {
            "exec": {"command": ["sh", "-c", "wget -qO- 127.0.0.1 && nslookup -type=a web.default.svc.cluster.local"]},
            "periodSeconds": 2,
            "timeoutSeconds": 10,
        },
        // A server goes on until kube-proxy has stopped sending to it.
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", "8"]}}},
    });
    let spread = json!({
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "DoNotSchedule",
        "nodeTaintsPolicy": "Honor",
        "labelSelector": {"matchLabels": labels},
        "matchLabelKeys": ["pod-template-hash"],
    });
    let pod = json!({"containers": [server], "topologySpreadConstraints": [spread]});
    let deployment = lab::kubeadm::workload("Deployment", "web", pod);
    cluster.kubectl("create service clusterip web --tcp 80");
    cluster.gateway.write("/run/web.json", &deployment);
    cluster.kubectl("create -f /run/web.json");
    cluster.kubectl("scale deployment/web --replicas 4");
    wait_for_rollout(cluster);
}

fn wait_for_rollout(cluster: &Cluster) {
    cluster.kubectl("rollout status --timeout 5m deployment/web");
}

/// Starts the traffic on the control plane's node, once its kube-proxy knows the Service.
fn start_traffic(cluster: &Cluster) {
    let address = cluster.kubectl("get service web -o 'jsonpath={.spec.clusterIP}'");
    let fetch = format!("curl --silent --show-error --fail --max-time 2 {address}");
    until("the Service answers", || cluster.control.try_sh(&fetch));
    cluster.start_service(&cluster.control, "traffic", &format!("{address}:80"));
}

/// Returns the traffic's lines so far, one for each request.
fn requests(cluster: &Cluster) -> Vec<String> {
    let log = cluster.control.sh("cat /run/traffic.log");
    log.lines().map(String::from).collect()
}

/// Asserts that the node's web servers run on `runtime`, and waits until they answer new requests.
fn assert_serves(cluster: &Cluster, node: &Machine, runtime: Runtime) {
    let containers = containers_on(cluster, node);
    let prefix = format!("{}://", runtime.service());
    assert!(
        !containers.is_empty() && containers.lines().all(|line| line.starts_with(&prefix)),
        "{} runs: {containers}",
        node.name
    );
    let earlier = requests(cluster).len();
    let answer = format!("ok {}", node.name);
    lab::eventually(&format!("{} answers", node.name), || {
        requests(cluster)[earlier..].contains(&answer)
    });
    // The end of the week checks this too, but cannot tell at which step a request has failed.
    let mut failed = requests(cluster);
    failed.retain(|request| !request.starts_with("ok "));
    assert!(failed.is_empty(), "{failed:?}");
}

/// Returns a line for each of the node's web servers, with its ID, its restarts and its start time.
fn containers_on(cluster: &Cluster, node: &Machine) -> String {
    cluster.kubectl(&format!(
        "get pods --field-selector spec.nodeName={} -o 'jsonpath={{range ..containerStatuses[*]}}\
         {{.containerID}} {{.restartCount}} {{.state.running.startedAt}}{{\"\\n\"}}{{end}}'",
        node.name
    ))
}

fn drain(cluster: &Cluster, node: &Machine) {
    cluster.kubectl(&format!(
        "drain {} --ignore-daemonsets --timeout 5m",
        node.name
    ));
    wait_for_rollout(cluster);
}

/// Installs this checkout's nacelle over the last release. No container may restart.
fn upgrade_in_place(cluster: &Cluster, node: &Machine) {
    let containers = containers_on(cluster, node);
    let processes = "pgrep '^(nacelle-stage1|kube-proxy)$'";
    let pids = node.sh(processes);
    Runtime::Nacelle.install(node);

    assert!(node.sh("nacelle doctor").contains("of an older build"));
    assert_serves(cluster, node, Runtime::Nacelle);
    until("kubelet reaches the new daemon", || {
        let exec = format!("{} exec deployment/web -- true", super::KUBECTL);
        cluster.gateway.try_sh(&exec)
    });
    assert_eq!(containers_on(cluster, node), containers);
    let pids_now = node.sh(processes);
    for pid in pids.lines() {
        assert!(pids_now.lines().any(|now| now == pid), "{pid} has ended");
    }
}

/// Replaces containerd with nacelle on a node that is drained.
fn move_to_nacelle(node: &Machine) {
    let crictl_for_containerd = format!(
        "crictl --runtime-endpoint unix://{}",
        Runtime::Containerd.socket()
    );
    Runtime::Nacelle.install(node);
    // All of the settings are to come from containerd's.
    node.sh("rm /etc/nacelle/config.toml; nacelle migrate --apply --images");
    let images = node.sh(&format!("{crictl_for_containerd} images --quiet | sort"));
    assert!(!images.is_empty());
    assert_eq!(node.sh("crictl images --quiet | sort"), images);

    node.sh(&format!(
        "systemctl stop kubelet; {crictl_for_containerd} rmp --all --force"
    ));
    Runtime::Containerd.remove(node);
    node.sh("systemctl restart nacelle");
    assert_nothing_is_left(node, &CONTAINERD_PROBES);
}

/// Replaces nacelle with containerd on a node that is drained.
fn move_to_containerd(node: &Machine) {
    node.sh("systemctl stop kubelet");
    remove_nacelle(node);
    Runtime::Containerd.install(node);
}

fn remove_nacelle(node: &Machine) {
    node.sh("nacelle purge --yes --force");
    Runtime::Nacelle.remove(node);
    assert_nothing_is_left(node, &[&CONTAINERD_PROBES[..], &NACELLE_PROBES].concat());
}

/// Starts kubelet on the node's new runtime, and has the web servers spread over the node again.
fn return_to_service(cluster: &Cluster, node: &Machine, from: Runtime, to: Runtime) {
    node.sh(&format!(
        "sed -i 's|{}|{}|' /var/lib/kubelet/{{config,instance-config}}.yaml
         systemctl start kubelet",
        from.socket(),
        to.socket()
    ));
    cluster.kubectl(&format!("uncordon {}", node.name));
    lab::eventually("the node is back, with its new runtime", || {
        let line = cluster.kubectl(&format!("get node {} -o wide --no-headers", node.name));
        let taints = cluster.kubectl(&format!(
            "get node {} -o 'jsonpath={{.spec.taints}}'",
            node.name
        ));
        line.contains(" Ready ")
            && line.contains(&format!("{}://", to.service()))
            && taints.is_empty()
    });
    cluster.kubectl("rollout restart deployment/web");
    wait_for_rollout(cluster);
    assert_serves(cluster, node, to);
}

fn assert_no_request_failed(cluster: &Cluster) {
    cluster
        .control
        .sh("systemctl is-active traffic; systemctl stop traffic");
    let mut counts = BTreeMap::new();
    for request in requests(cluster) {
        *counts.entry(request).or_insert(0) += 1;
    }
    for (outcome, count) in &counts {
        println!("{count:>6} requests: {outcome}");
    }
    assert!(counts.keys().all(|outcome| outcome.starts_with("ok ")));
}

fn reset(node: &Machine, runtime: Runtime) {
    node.sh(&format!(
        "kubeadm reset --force --cri-socket unix://{}",
        runtime.socket()
    ));
    if runtime == Runtime::Containerd {
        runtime.remove(node);
    }
    // kubeadm must have removed every pod, before `nacelle purge` could hide that it has not.
    assert_nothing_is_left(node, &CONTAINERD_PROBES);
    // kubeadm has unmounted kubelet's volumes, so a mount of one that remains is the runtime's.
    let volume_mounts = node.sh("sed -n '/volumes.kubernetes.io~/p' /proc/1/mountinfo");
    assert_eq!(volume_mounts, "", "on {}", node.name);
    if runtime == Runtime::Nacelle {
        remove_nacelle(node);
    }
}

/// Asserts that a node has nothing of a pod, and that `runtime_probes` find nothing either.
fn assert_nothing_is_left(node: &Machine, runtime_probes: &[(&str, &str)]) {
    let script = leftovers::script(&[&leftovers::PROBES[..], runtime_probes].concat());
    until(&format!("nothing is left on {}", node.name), || {
        let found = node.sh(&script);
        // A DaemonSet's pod outlives the runtime, and so do the volumes that kubelet has mounted.
        let found: Vec<_> = found
            .lines()
            .filter(|line| !line.contains("/volumes/kubernetes.io~"))
            .map(String::from)
            .collect();
        if found.is_empty() { Ok(()) } else { Err(found) }
    });
}
