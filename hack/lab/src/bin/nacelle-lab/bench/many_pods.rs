//! Measures a node that has as many pods as kubelet allows by default.

use std::process::Command;
use std::time::Duration;

use lab::api::{ContainerState, ListContainerStatsRequest};
use lab::{Cri, call, request, sh};

use super::memory::{daemon_pid, proc_value, settled_pss_kib};
use super::work::{self, in_parallel, start_pod, time_of, timed};
use super::{Row, Rows, plugins};

/// Returns how many pods there are. The test VM is too slow for kubelet's limit.
fn pod_count() -> usize {
    if lab::node::is_emulated() { 16 } else { 110 }
}

/// Returns a row whose name has the number of pods in place of `#`.
fn row(name: &str, samples: impl Into<Vec<f64>>) -> Row {
    work::row(&name.replace('#', &pod_count().to_string()), samples)
}

/// The rows that [`measure`] gives, in two groups.
pub struct Results {
    /// How long the work on the pods takes.
    pub times: Rows,
    /// What the pods cost while they are idle.
    pub footprint: Rows,
}

/// Starts the pods, measures the node while they run, and removes them.
pub fn measure(cri: &Cri) -> Results {
    let empty_node = Usage::read();
    let (start, pods) = timed(|| {
        in_parallel(pod_count(), |index| {
            start_pod(cri, request::pod(&format!("many-{index}")))
        })
    });
    let footprint = footprint_since(&empty_node);

    let stats = [(); 10].map(|()| time_listing_stats(cri));
    let restarts = [(); 3].map(|()| time_restart(cri));
    let removal = time_of(|| in_parallel(pod_count(), |index| cri.remove_pod(&pods[index].id)));
    let plugin_times = plugins::in_bulk(pod_count());
    let times = vec![
        row("# pods started, 16 at a time (ms)", [start]),
        row("- the plugins' # ADDs alone (ms)", [plugin_times.adds]),
        row("# pods removed (ms)", [removal]),
        row("- the plugins' # DELs alone (ms)", [plugin_times.dels]),
        row("ListContainerStats with # pods (ms)", stats),
        row("daemon restart with # pods (ms)", restarts),
    ];
    Results { times, footprint }
}

/// What the idle node uses at one moment.
struct Usage {
    pss_kib: f64,
    mounts: f64,
    daemon_rss_mib: f64,
}

impl Usage {
    fn read() -> Self {
        let pss_kib = settled_pss_kib();
        let mount_table = std::fs::read_to_string("/proc/1/mountinfo").unwrap();
        let daemon_rss_kib = proc_value(daemon_pid(), "status", "VmRSS:").unwrap();
        Self {
            pss_kib,
            mounts: mount_table.lines().count() as f64,
            daemon_rss_mib: daemon_rss_kib / 1024.0,
        }
    }
}

fn footprint_since(before: &Usage) -> Rows {
    let now = Usage::read();
    let switches_before = context_switches();
    std::thread::sleep(Duration::from_secs(3));
    let wake_ups = context_switches() - switches_before;

    let pss_per_pod = (now.pss_kib - before.pss_kib) / pod_count() as f64;
    vec![
        row("PSS per idle pod (KiB)", [pss_per_pod]),
        row(
            "- new entries in the host's mount table, for # pods",
            [now.mounts - before.mounts],
        ),
        row(
            "- the daemon with no pods, RSS (MiB)",
            [before.daemon_rss_mib],
        ),
        row("- the daemon with # pods, RSS (MiB)", [now.daemon_rss_mib]),
        row(
            "- wake-ups of # idle supervisors or shims in 3 s",
            [wake_ups],
        ),
    ]
}

/// Returns the total number of context switches of all supervisors or shims so far.
fn context_switches() -> f64 {
    let script = "for pid in $(pgrep 'nacelle-stage1|containerd-shim'); \
                  do cat /proc/$pid/task/*/status; done | \
                  awk '/ctxt_switches/ { sum += $2 } END { print sum }'";
    sh(script).parse().unwrap()
}

fn time_listing_stats(cri: &Cri) -> f64 {
    time_of(|| {
        let request = ListContainerStatsRequest::default();
        let response = call!(cri.runtime.list_container_stats(request)).unwrap();
        let complete = response
            .stats
            .iter()
            .filter(|stats| stats.cpu.is_some() && stats.memory.is_some());
        assert_eq!(complete.count(), pod_count());
    })
}

/// Stops the daemon, and times its next start until it lists all apps as running.
fn time_restart(cri: &Cri) -> f64 {
    sh("systemctl stop runtime; systemctl reset-failed");
    time_of(|| {
        Command::new("systemctl")
            .args(["start", "--no-block", "runtime"])
            .status()
            .unwrap();
        while cri.try_apps().is_err() {
            std::thread::sleep(Duration::from_millis(2));
        }
        let apps = cri.apps();
        let running = apps
            .iter()
            .filter(|app| app.state() == ContainerState::ContainerRunning);
        assert_eq!(running.count(), pod_count());
    })
}
