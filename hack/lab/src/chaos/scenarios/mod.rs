//! The faults that need a pod or an image of their own.
//!
//! A scenario sets that up, injects its fault, checks what must hold, and removes what it made. No
//! other fault is injected meanwhile, so it can expect exact answers. The clients keep working
//! throughout, and their checks show whether the scenario has harmed its neighbours.

mod disk;
mod image_records;
mod pod_loads;
mod pod_records;
mod pulls;

use fastrand::Rng;

use crate::api::PodSandboxConfig;
use crate::client::Pod;
use crate::shell::until;
use crate::{Cri, Node, sh};

/// One kind of fault, with its checks.
#[derive(Clone, Copy)]
pub struct Scenario {
    /// The name under which the fault is counted.
    pub name: &'static str,
    /// How often it is chosen, compared with the others. The slowest have the lowest weight.
    weight: usize,
    /// Injects the fault, and panics if a promise is broken.
    pub run: fn(&mut Node),
}

const fn scenario(name: &'static str, weight: usize, run: fn(&mut Node)) -> Scenario {
    Scenario { name, weight, run }
}

/// Every scenario.
pub const ALL: &[Scenario] = &[
    scenario("UnreadablePod", 3, pod_records::unreadable_pod),
    scenario("UnreadableApp", 2, pod_records::unreadable_app),
    scenario("UnreadableStatus", 2, pod_records::unreadable_status),
    scenario("UnreadablePodCidrs", 2, pod_records::unreadable_pod_cidrs),
    scenario("DamagedPod", 3, pod_records::damaged_pod),
    scenario("MalformedFrame", 3, pod_records::malformed_frame),
    scenario("UnreadableImage", 3, image_records::unreadable_image),
    scenario("UnreadableLayer", 3, image_records::unreadable_layer),
    scenario("AbandonedPull", 1, pulls::abandoned_pull),
    scenario("StalledRegistry", 1, pulls::stalled_registry),
    scenario("ImpliedDirectories", 1, pulls::implied_directories),
    scenario("FrozenDisk", 2, disk::frozen_disk),
    scenario("BusyWriter", 1, disk::busy_writer),
    scenario("MovingFolders", 1, disk::moving_folders),
    scenario("StalledAttach", 1, pod_loads::stalled_attach),
    scenario("LogsOnTmpfs", 1, pod_loads::logs_on_tmpfs),
    scenario("TimedOutProbes", 1, pod_loads::timed_out_probes),
    scenario("IdleScrapers", 3, pod_loads::idle_scrapers),
];

/// Returns each scenario as many times as its weight, in random order. Taking scenarios from such
/// a list, rather than choosing each afresh, makes sure that even a rare one gets its turn.
pub fn shuffled(random: &mut Rng) -> Vec<Scenario> {
    let mut scenarios = Vec::new();
    for scenario in ALL {
        scenarios.extend(std::iter::repeat_n(*scenario, scenario.weight));
    }
    random.shuffle(&mut scenarios);
    scenarios
}

/// Starts a scenario's pod. This retries, because D-Bus may be coming back from the last outage.
fn run_pod(cri: &Cri, config: PodSandboxConfig) -> Pod {
    until("the pod starts", || cri.try_run_pod(config.clone()))
}

/// Stops and removes a scenario's pod, and deletes its logs so that its name can be used again.
#[track_caller]
fn remove_pod(cri: &Cri, pod: &Pod) {
    cri.remove_pod(&pod.id);
    sh(&format!("rm -rf {}", pod.config.log_directory));
}
