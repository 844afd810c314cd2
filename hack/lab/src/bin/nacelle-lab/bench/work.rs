//! The requests that all parts make, and how they are repeated and timed.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use lab::api::{ContainerConfig, PodSandboxConfig};
use lab::client::Pod;
use lab::{Cri, request};

pub const REPEATS: usize = 30;
const AT_ONCE: usize = 16;

pub fn row(name: &str, samples: impl Into<Vec<f64>>) -> (String, Vec<f64>) {
    (name.into(), samples.into())
}

/// The default seccomp profile, masked paths, no new privileges and a memory limit.
pub fn app(name: &str, command: &[&str]) -> ContainerConfig {
    request::app(name, "").limited_to_mib(64).with(|app| {
        app.command = command.iter().map(|word| (*word).into()).collect();
        app.security().no_new_privs = true;
    })
}

pub fn idle(name: &str) -> ContainerConfig {
    app(name, &["sleep", "1000000"])
}

/// In a cgroup parent, as all of kubelet's are.
pub fn start_pod(cri: &Cri, config: PodSandboxConfig) -> Pod {
    let pod = cri.run_pod(config.with(|pod| pod.linux().cgroup_parent = "/bench.slice".into()));
    cri.add(&pod, idle("app"));
    pod
}

/// In milliseconds.
pub fn timed<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let start = Instant::now();
    let result = work();
    (start.elapsed().as_secs_f64() * 1000.0, result)
}

pub fn repeat(sample: impl FnMut(usize) -> f64) -> Vec<f64> {
    (0..REPEATS).map(sample).collect()
}

/// Each pod is removed before the next is started.
pub fn pod_starts(cri: &Cri, start: impl Fn(PodSandboxConfig) -> Pod) -> Vec<f64> {
    repeat(|index| pod_start(cri, index, &start))
}

pub fn pod_start(cri: &Cri, index: usize, start: impl Fn(PodSandboxConfig) -> Pod) -> f64 {
    let (time, pod) = timed(|| start(request::pod(&format!("pod-{index}"))));
    cri.remove_pod(&pod.id);
    time
}

pub fn in_parallel<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let (next, results) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    let worker = || {
        for index in std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
            .take_while(|index| *index < count)
        {
            let result = work(index);
            results.lock().unwrap().push(result);
        }
    };
    std::thread::scope(|scope| (0..AT_ONCE.min(count)).for_each(|_| drop(scope.spawn(worker))));
    results.into_inner().unwrap()
}
