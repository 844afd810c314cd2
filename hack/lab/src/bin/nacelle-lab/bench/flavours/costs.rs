//! Measures the memory, CPU time and network throughput of a flavour's pods.

use std::thread::sleep;
use std::time::Duration;

use lab::api::{LinuxPodSandboxStats, PodSandboxStatsRequest};
use lab::client::Pod;
use lab::shell::until;
use lab::{Cri, call};
use serde_json::Value;

use super::start;
use crate::bench::memory::settled_pss_kib;
use crate::bench::work::{app, idle, timed};

const ROUNDS: usize = 3;

/// The names of the costs that are measured.
pub const NAMES: [&str; 5] = [
    "PSS of the first idle pod (MiB)",
    "PSS of one more (MiB)",
    "memory charged to its cgroup (MiB)",
    "its CPU (millicores)",
    "TCP between the two (Mbit/s)",
];

/// Returns the samples of each cost for one flavour, in the order of [`NAMES`].
pub fn measure(cri: &Cri, handler: &str) -> [Vec<f64>; NAMES.len()] {
    let mut samples = [const { Vec::new() }; NAMES.len()];
    for _ in 0..ROUNDS {
        for (index, cost) in one_round(cri, handler).into_iter().enumerate() {
            samples[index].push(cost);
        }
    }
    samples
}

/// Starts two pods, takes one sample of each cost, and removes the pods.
fn one_round(cri: &Cri, handler: &str) -> [f64; NAMES.len()] {
    let pss_with_none = settled_pss_kib();
    let first = start(cri, handler, 0);
    let pss_with_one = pss_after_boot_kib();
    let second = start(cri, handler, 1);
    let pss_with_two = pss_after_boot_kib();

    let millicores = idle_millicores(cri, &second);
    let charged_bytes = stats(cri, &second)
        .memory
        .unwrap()
        .usage_bytes
        .unwrap()
        .value;
    let throughput = throughput_mbit(cri, &second, &first);
    cri.remove_pod(&first.id);
    cri.remove_pod(&second.id);
    [
        (pss_with_one - pss_with_none) / 1024.0,
        (pss_with_two - pss_with_one) / 1024.0,
        charged_bytes as f64 / f64::from(1 << 20),
        millicores,
        throughput,
    ]
}

fn pss_after_boot_kib() -> f64 {
    // A guest returns its free pages to the host only a while after it has freed them.
    sleep(Duration::from_secs(15));
    settled_pss_kib()
}

fn stats(cri: &Cri, pod: &Pod) -> LinuxPodSandboxStats {
    let request = PodSandboxStatsRequest {
        pod_sandbox_id: pod.id.clone(),
    };
    let response = call!(cri.runtime.pod_sandbox_stats(request)).unwrap();
    response.stats.unwrap().linux.unwrap()
}

fn idle_millicores(cri: &Cri, pod: &Pod) -> f64 {
    let cpu_nanos = || {
        let cpu = stats(cri, pod).cpu.unwrap();
        cpu.usage_core_nano_seconds.unwrap().value
    };
    let (elapsed_millis, used_nanos) = timed(|| {
        let before = cpu_nanos();
        sleep(Duration::from_secs(6));
        cpu_nanos() - before
    });
    used_nanos as f64 / elapsed_millis / 1e3
}

fn throughput_mbit(cri: &Cri, from: &Pod, to: &Pod) -> f64 {
    cri.add(
        to,
        app("server", &["iperf3", "--server"]).of_image("lab/iperf"),
    );
    let client = cri.add(from, idle("client").of_image("lab/iperf"));
    let address = cri.address(to);
    let command = ["iperf3", "--json", "--time", "5", "--client", &address];
    // The client fails until the server listens.
    let bits_per_second = until("iperf3 has a result", || {
        let response = cri.try_exec(&client, &command, 60).unwrap();
        let result: Value = serde_json::from_slice(&response.stdout).unwrap();
        result["end"]["sum_received"]["bits_per_second"]
            .as_f64()
            .ok_or(result)
    });
    bits_per_second / 1e6
}
