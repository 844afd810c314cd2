//! The faults that take a part of the node away for a moment. The clients check what follows.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;

use super::setup::{DAEMON_FLAGS, DELAY_CNI, FAIL_CNI};
use crate::node::fill_disk;
use crate::shell::{try_sh, write};
use crate::{Node, sh};

/// A fault that begins, lasts for a moment, and is undone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outage {
    KillDaemon,
    KillSupervisor,
    FreezeSupervisor,
    FailCni,
    DelayCni,
    RestartBus,
    ReloadSystemd,
    FillDisk,
}

/// The outages to choose from. The daemon's death is there three times, because it can interrupt
/// any call.
const OUTAGES: [Outage; 10] = [
    Outage::KillDaemon,
    Outage::KillDaemon,
    Outage::KillDaemon,
    Outage::KillSupervisor,
    Outage::FreezeSupervisor,
    Outage::FailCni,
    Outage::DelayCni,
    Outage::RestartBus,
    Outage::ReloadSystemd,
    Outage::FillDisk,
];

/// The IDs of the pods whose supervisor has been killed, or is about to be. Only these pods may
/// lose an exit code.
#[derive(Default)]
pub struct KilledPods(Mutex<BTreeSet<String>>);

impl KilledPods {
    /// Returns whether the pod with this ID is one of them.
    pub fn contains(&self, id: &str) -> bool {
        self.0.lock().unwrap().contains(id)
    }

    fn insert(&self, id: &str) {
        self.0.lock().unwrap().insert(id.into());
    }
}

/// Injects one or two random outages at once, and undoes them after a moment. Returns those that
/// took effect, which one for a supervisor does not if no pod is running.
pub fn inject(node: &mut Node, random: &mut Rng, killed_pods: &KilledPods) -> Vec<Outage> {
    let mut outages = vec![random.choice(OUTAGES).unwrap()];
    if random.bool() {
        outages.push(random.choice(OUTAGES).unwrap());
        outages.dedup();
    }
    let pod = random_pod_id(random);

    outages.retain(|outage| outage.begin(node, &pod, killed_pods));
    sleep(Duration::from_millis(random.u64(10..150)));
    for outage in &outages {
        outage.undo(node, &pod);
    }
    // Let the clients make progress before the next fault.
    sleep(Duration::from_millis(random.u64(20..120)));
    outages
}

impl Outage {
    /// Begins the outage, and returns whether it took effect. `pod` is the ID of the pod whose
    /// supervisor it is for.
    fn begin(self, node: &mut Node, pod: &str, killed_pods: &KilledPods) -> bool {
        match self {
            Self::KillDaemon => node.kill_daemon(),
            Self::KillSupervisor => {
                killed_pods.insert(pod);
                return signal_supervisor(pod, "KILL");
            }
            Self::FreezeSupervisor => return signal_supervisor(pod, "STOP"),
            Self::FailCni => write(FAIL_CNI, ""),
            Self::DelayCni => write(DELAY_CNI, ""),
            Self::RestartBus => return try_sh("systemctl restart dbus").is_ok(),
            Self::ReloadSystemd => return try_sh("systemctl daemon-reload").is_ok(),
            Self::FillDisk => fill_disk("/var/lib"),
        }
        true
    }

    fn undo(self, node: &mut Node, pod: &str) {
        match self {
            Self::KillDaemon => node.start_daemon(&DAEMON_FLAGS),
            Self::FreezeSupervisor => {
                // This fails if the pod has been removed meanwhile.
                signal_supervisor(pod, "CONT");
            }
            Self::FailCni => std::fs::remove_file(FAIL_CNI).unwrap(),
            Self::DelayCni => std::fs::remove_file(DELAY_CNI).unwrap(),
            Self::FillDisk => {
                sh("rm -f /var/lib/filler*");
            }
            Self::KillSupervisor | Self::RestartBus | Self::ReloadSystemd => {}
        }
    }
}

/// Returns the ID of a random pod in the store, or an empty string if there is none.
fn random_pod_id(random: &mut Rng) -> String {
    // Draw exactly one number, so that the seed's later faults do not depend on how many pods
    // there are now.
    let number = random.usize(..1000);
    let mut ids = Vec::new();
    for entry in std::fs::read_dir("/var/lib/nacelle/pods")
        .unwrap()
        .flatten()
    {
        ids.push(entry.file_name().into_string().unwrap());
    }
    if ids.is_empty() {
        return String::new();
    }
    ids.swap_remove(number % ids.len())
}

/// Sends a signal to a pod's supervisor, and returns whether the pod had one.
fn signal_supervisor(pod: &str, signal: &str) -> bool {
    let unit = crate::client::unit_of(pod);
    let command = format!("systemctl kill --kill-who main --signal {signal} {unit}");
    try_sh(&command).is_ok()
}
