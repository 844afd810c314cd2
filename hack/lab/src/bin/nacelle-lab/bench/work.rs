//! Builds the requests that all parts of the benchmark make, and repeats and times work.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use lab::api::{ContainerConfig, PodSandboxConfig};
use lab::client::Pod;
use lab::node::is_emulated;
use lab::shell::{sh, try_sh, write};
use lab::{Cri, eventually, request};

use super::Row;

/// How many samples a quick measurement takes.
pub const REPEATS: usize = 30;
/// How many threads [`in_parallel`] uses at most.
const AT_ONCE: usize = 16;

/// Returns a row of the table.
pub fn row(name: &str, samples: impl Into<Vec<f64>>) -> Row {
    (name.into(), samples.into())
}

/// Returns an app with the default seccomp profile, masked paths, no new privileges and a memory
/// limit.
pub fn app(name: &str, command: &[&str]) -> ContainerConfig {
    request::app(name, "").limited_to_mib(64).with(|app| {
        app.command = command.iter().map(|word| (*word).into()).collect();
        app.security().no_new_privs = true;
    })
}

/// Returns such an app that only sleeps.
pub fn idle(name: &str) -> ContainerConfig {
    app(name, &["sleep", "1000000"])
}

/// Starts the slice that is the pods' cgroup parent. Like kubelet's slices, it has a CPU weight.
/// Without one, systemd on cgroup v1 would move every process of the node whenever the slice gets
/// its first pod or loses its last.
pub fn start_slice() {
    write(
        "/run/systemd/system/bench.slice",
        "[Slice]\nCPUWeight=100\n",
    );
    sh("systemctl start bench.slice");
}

/// Starts a pod with one idle app, in that slice.
pub fn start_pod(cri: &Cri, config: PodSandboxConfig) -> Pod {
    let pod = cri.run_pod(config.with(|pod| pod.linux().cgroup_parent = "/bench.slice".into()));
    cri.add(&pod, idle("app"));
    pod
}

/// Removes the only large image, and returns how many milliseconds the call took. It then makes sure
/// that the layers are gone, since a late deletion would slow down the next sample.
pub fn remove_image(cri: &Cri, id: &str) -> f64 {
    let time = time_of(|| cri.remove_image(id));
    eventually("it is gone", || {
        try_sh("du -sm /var/lib | cut -f 1").is_ok_and(|mib| mib.parse::<u32>().unwrap() < 50)
    });
    time
}

/// Does the work, and returns how many milliseconds it took, with its result.
pub fn timed<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let start = Instant::now();
    let result = work();
    (start.elapsed().as_secs_f64() * 1000.0, result)
}

/// Does the work, and returns only how many milliseconds it took.
pub fn time_of<T>(work: impl FnOnce() -> T) -> f64 {
    let (millis, _) = timed(work);
    millis
}

/// Takes [`REPEATS`] samples, or fewer in the slow test VM. `sample` gets the index of each.
pub fn repeat(sample: impl FnMut(usize) -> f64) -> Vec<f64> {
    let count = if is_emulated() { REPEATS / 3 } else { REPEATS };
    (0..count).map(sample).collect()
}

/// Times the starts of [`REPEATS`] pods. Each pod is removed before the next is started.
pub fn pod_starts(cri: &Cri, start: impl Fn(PodSandboxConfig) -> Pod) -> Vec<f64> {
    repeat(|index| pod_start(cri, index, &start))
}

/// Times the start of one pod, and then removes it.
pub fn pod_start(cri: &Cri, index: usize, start: impl Fn(PodSandboxConfig) -> Pod) -> f64 {
    let (time, pod) = timed(|| start(request::pod(&format!("pod-{index}"))));
    cri.remove_pod(&pod.id);
    time
}

/// Calls `work` with each index below `count`, on several threads. Returns the results in the order
/// in which they were finished.
pub fn in_parallel<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let next_index = AtomicUsize::new(0);
    let results = Mutex::new(Vec::new());
    let worker = || {
        loop {
            let index = next_index.fetch_add(1, Ordering::Relaxed);
            if index >= count {
                break;
            }
            let result = work(index);
            results.lock().unwrap().push(result);
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..AT_ONCE.min(count) {
            scope.spawn(worker);
        }
    });
    results.into_inner().unwrap()
}
