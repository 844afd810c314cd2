//! One round of the benchmark. Every runtime gets the same requests from this one client.

use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use lab::api::{ContainerConfig, ListContainerStatsRequest, PodSandboxConfig};
use lab::client::Pod;
use lab::image::Image;
use lab::request::{self, BUSYBOX};
use lab::runtime::{Runtime, prepare_node};
use lab::{Cri, call};
use serde_json::json;

const REPEATS: usize = 30;
const MANY_PODS: usize = 110;
const AT_ONCE: usize = 16;

pub fn run(runtime: Runtime, nacelle: &Path) {
    let registry = prepare_node();
    registry.push("library/busybox:latest", &Image::busybox());
    lab::standins::push_pause(&registry);
    let cri = runtime.start(nacelle);
    cri.pull(BUSYBOX);
    // So that no sample pays for a first pull, a first bridge or a cold cache.
    cri.remove_pod(&start_pod(&cri, request::pod("warm-up")).id);

    let mut rows = Vec::new();
    // First, while the runtime has had no work that would have grown it already.
    many_pods(&cri, &mut rows);
    rows.push(("pod with one app, host network (ms)", pod_starts(&cri, PodSandboxConfig::on_host_network)));
    rows.push(("pod with one app, CNI (ms)", pod_starts(&cri, |config| config)));

    let pod = cri.run_pod(request::pod("running"));
    let first = cri.add(&pod, app("first"));
    let add_app = |index| {
        let (time, id) = timed(|| cri.add(&pod, app(&format!("app-{index}"))));
        cri.stop(&id, 0);
        cri.remove(&id);
        time
    };
    rows.push(("app added and started in a running pod (ms)", repeat(add_app)));
    rows.push((
        "ExecSync of true (ms)",
        repeat(|_| timed(|| assert_eq!(cri.try_exec(&first, &["true"], 10).unwrap().exit_code, 0)).0),
    ));
    cri.remove_pod(&pod.id);
    println!("{}", json!({"runtime": runtime.name(), "rows": rows}));
}

fn many_pods(cri: &Cri, rows: &mut Vec<(&str, Vec<f64>)>) {
    let before = settled_pss_kib();
    let (start, pods) = timed(|| in_parallel(|index| start_pod(cri, request::pod(&format!("many-{index}")))));
    let per_pod = (settled_pss_kib() - before) / MANY_PODS as f64;
    let list_stats = || call!(cri.runtime.list_container_stats(ListContainerStatsRequest::default())).unwrap().stats;
    let stats = (0..10).map(|_| timed(|| assert_eq!(list_stats().len(), MANY_PODS)).0).collect();
    let (removal, _) = timed(|| in_parallel(|index| cri.remove_pod(&pods[index].id)));
    rows.extend([
        ("110 pods started, 16 at a time (ms)", vec![start]),
        ("110 pods removed (ms)", vec![removal]),
        ("ListContainerStats with 110 pods (ms)", stats),
        ("PSS per idle pod (KiB)", vec![per_pod]),
    ]);
}

fn pod_starts(cri: &Cri, vary: fn(PodSandboxConfig) -> PodSandboxConfig) -> Vec<f64> {
    repeat(|index| {
        let (time, pod) = timed(|| start_pod(cri, vary(request::pod(&format!("pod-{index}")))));
        cri.remove_pod(&pod.id);
        time
    })
}

fn app(name: &str) -> ContainerConfig {
    request::app(name, "").limited_to_mib(64).with(|app| {
        app.command = vec!["sleep".into(), "1000000".into()];
        app.security().no_new_privs = true;
    })
}

fn start_pod(cri: &Cri, config: PodSandboxConfig) -> Pod {
    let pod = cri.run_pod(config);
    cri.add(&pod, app("app"));
    pod
}

/// In milliseconds.
fn timed<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let start = Instant::now();
    let result = work();
    (start.elapsed().as_secs_f64() * 1000.0, result)
}

fn repeat(sample: impl FnMut(usize) -> f64) -> Vec<f64> {
    (0..REPEATS).map(sample).collect()
}

fn in_parallel<T: Send>(work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let (next, results) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    let worker = || {
        while let index @ ..MANY_PODS = next.fetch_add(1, Ordering::Relaxed) {
            let result = work(index);
            results.lock().unwrap().push(result);
        }
    };
    std::thread::scope(|scope| (0..AT_ONCE).for_each(|_| drop(scope.spawn(worker))));
    results.into_inner().unwrap()
}

/// Of every process in the node but the apps and this one: the runtime's, systemd's, the journal's and the bus's.
fn settled_pss_kib() -> f64 {
    std::thread::sleep(Duration::from_secs(2));
    let pss = |pid: u32| {
        let read = |file| std::fs::read_to_string(format!("/proc/{pid}/{file}")).ok();
        read("comm").filter(|name| name != "sleep\n" && pid != std::process::id())?;
        read("smaps_rollup")?
            .lines()
            .find_map(|line| line.strip_prefix("Pss:")?.trim().strip_suffix(" kB")?.parse::<f64>().ok())
    };
    std::fs::read_dir("/proc").unwrap().filter_map(|entry| pss(entry.ok()?.file_name().to_str()?.parse().ok()?)).sum()
}
