//! Measures what a user of kubectl sees: pods that are created and deleted through an API server,
//! and run by kubelet.

mod watch;

use std::path::Path;
use std::time::{Duration, Instant};

use lab::cluster::{Cluster, PODS_URL, container, curl};
use lab::shell::{output_of, write};
use lab::{Cri, sh};
use serde_json::{Value, json};

use self::watch::{Stage, Watch};
use super::Rows;
use super::work::row;

const PODS: usize = 100;
const SINGLE_PODS: usize = 15;
/// How long the node gets to finish its work on new pods.
const SETTLING: Duration = Duration::from_secs(10);
/// A whole number of the probes' periods, and of kubelet's rounds of statistics.
const CPU_WINDOW: Duration = Duration::from_secs(20);

/// Runs a cluster, and returns the rows of the table.
pub fn measure(cri: &Cri) -> Rows {
    let cluster = Cluster::start(json!({}));
    let watch = Watch::start();
    let singles = pod_names("single", 1 + SINGLE_PODS);
    let single_times: Vec<_> = singles
        .chunks(1)
        .map(|name| time_one_pod(&watch, name))
        .collect();
    time_deletion(cri, &watch, &singles);

    let names = pod_names("many", PODS);
    let start = time_burst(&watch, &names);
    std::thread::sleep(SETTLING);
    let [node, kubelet] = millicores(["", "system.slice/kubelet.service"]);
    let deletion = time_deletion(cri, &watch, &names);

    cluster.restart_kubelet(json!({"kubeAPIQPS": 500, "kubeAPIBurst": 1000}));
    let names = pod_names("more", PODS);
    let raised_start = time_burst(&watch, &names);
    std::thread::sleep(SETTLING / 2);
    let raised_deletion = time_deletion(cri, &watch, &names);

    vec![
        // The first pod only warms the cluster up.
        row("one pod, created to Ready (ms)", &single_times[1..]),
        row("100 pods, created to Ready (ms)", [start]),
        row("100 pods, deleted to gone (ms)", [deletion]),
        row("the node's CPU with 100 pods (millicores)", [node]),
        row("- kubelet's part of that (millicores)", [kubelet]),
        row("100 pods to Ready, kubeAPIQPS 500 (ms)", [raised_start]),
        row("100 pods to gone, kubeAPIQPS 500 (ms)", [raised_deletion]),
    ]
}

fn time_burst(watch: &Watch, names: &[String]) -> f64 {
    // This lets kubelet's allowance of requests to the API server fill up.
    std::thread::sleep(Duration::from_secs(3));
    create(names);
    watch.time(names, Stage::Created, Stage::Ready)
}

/// Deletes all pods, whose names are given.
fn time_deletion(cri: &Cri, watch: &Watch, names: &[String]) -> f64 {
    output_of(curl().args(["--request", "DELETE", PODS_URL])).unwrap();
    let time = watch.time(names, Stage::Deleted, Stage::Gone);
    // kubelet would take up to a minute to remove the stopped pods from the runtime.
    for pod in cri.pods() {
        cri.remove_pod(&pod.id);
    }
    time
}

fn pod_names(prefix: &str, count: usize) -> Vec<String> {
    (0..count)
        .map(|index| format!("{prefix}-{index}"))
        .collect()
}

fn time_one_pod(watch: &Watch, names: &[String]) -> f64 {
    // The pause varies, so that the pods meet each part of kubelet's periodic work.
    std::thread::sleep(Duration::from_millis(fastrand::u64(300..700)));
    create(names);
    watch.time(names, Stage::Created, Stage::Ready)
}

/// Creates the pods one after the other, on one connection.
fn create(names: &[String]) {
    let node = sh("uname -n");
    let mut command = curl();
    for (index, name) in names.iter().enumerate() {
        let file = format!("/run/bench/{name}.json");
        write(&file, manifest(name, &node).to_string());
        if index > 0 {
            command.arg("--next").args(curl().get_args());
        }
        command.args(["--json", &format!("@{file}"), PODS_URL]);
    }
    output_of(&mut command).unwrap();
}

/// Returns a pod with one app, which is probed every five seconds and exits at once on SIGTERM.
fn manifest(name: &str, node: &str) -> Value {
    let mut app = container("app", "trap exit TERM; sleep 1000000 & wait");
    app["imagePullPolicy"] = "IfNotPresent".into();
    app["livenessProbe"] = json!({"exec": {"command": ["true"]}, "periodSeconds": 5});
    app["resources"] = json!({"limits": {"memory": "64Mi"}});
    app["securityContext"] =
        json!({"allowPrivilegeEscalation": false, "seccompProfile": {"type": "RuntimeDefault"}});
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {"nodeName": node, "containers": [app]},
    })
}

/// Returns how much CPU each of these cgroups uses, on average over [`CPU_WINDOW`].
fn millicores<const N: usize>(cgroups: [&str; N]) -> [f64; N] {
    let start = Instant::now();
    let before = cgroups.map(cpu_seconds);
    std::thread::sleep(CPU_WINDOW);
    let after = cgroups.map(cpu_seconds);
    let seconds = start.elapsed().as_secs_f64();
    std::array::from_fn(|index| (after[index] - before[index]) / seconds * 1000.0)
}

/// Reads a cgroup's CPU time from the v2 tree, which counts it even where the controllers are on v1.
fn cpu_seconds(cgroup: &str) -> f64 {
    let mut tree = Path::new("/sys/fs/cgroup/unified");
    if !tree.exists() {
        tree = Path::new("/sys/fs/cgroup");
    }
    let stat = std::fs::read_to_string(tree.join(cgroup).join("cpu.stat")).unwrap();
    let micros = stat
        .lines()
        .find_map(|line| line.strip_prefix("usage_usec "));
    micros.unwrap().parse::<f64>().unwrap() / 1e6
}
