//! The chaos run, in which clients make random calls while random faults are injected.
//!
//! The run goes in rounds. After each, it compares what the daemon reports with what the clients
//! were told, removes everything, and checks that nothing is left.
//!
//! There are two kinds of fault. An outage takes a part of the node away for a moment. A scenario
//! has a pod or an image of its own, to which it does something that the daemon must withstand.
//!
//! A seed fixes each client's choices and the order of the faults, but not how the two interleave.

mod app;
mod client;
mod outages;
mod scenarios;
mod schedule;
mod setup;

use std::collections::BTreeSet;
use std::path::PathBuf;

use fastrand::Rng;

use self::client::ChaosClient;
use self::outages::KilledPods;
use self::schedule::Schedule;
pub use self::schedule::{Total, Totals};
use crate::runtime::SOCKET;
use crate::shell::until;
use crate::{Cri, Node, leftovers, sh};

const CLIENTS: usize = 3;
const STEPS_IN_A_ROUND: usize = 25;

/// Runs rounds until at least `faults` faults have been injected. Panics if a promise is broken.
pub fn run(node: &mut Node, seed: u64, faults: usize) -> Totals {
    let mut random = Rng::with_seed(seed);
    let schedule = Schedule::weighted(random.fork());
    run_until(node, random, schedule, |schedule| {
        schedule.injected() >= faults
    })
}

/// Runs rounds until every scenario has been run. Panics if a promise is broken.
pub fn run_each_scenario(node: &mut Node, seed: u64) -> Totals {
    let mut random = Rng::with_seed(seed);
    let schedule = Schedule::each_scenario_first(random.fork());
    run_until(node, random, schedule, Schedule::has_run_each_scenario)
}

fn run_until(
    node: &mut Node,
    mut random: Rng,
    mut schedule: Schedule,
    is_done: impl Fn(&Schedule) -> bool,
) -> Totals {
    setup::prepare(node);
    let descriptors_at_start = daemons_descriptors(node).len();

    for round in 1.. {
        run_round(node, &mut random, round, &mut schedule);
        assert_eq!(
            sh("ls /var/lib/nacelle/damaged"),
            "",
            "something was taken for damaged"
        );
        leftovers::wait_for_none();
        until(
            "the daemon has no more descriptors than at the start",
            || {
                let descriptors = daemons_descriptors(node);
                if descriptors.len() > descriptors_at_start {
                    return Err(descriptors);
                }
                Ok(())
            },
        );

        println!("round {round} passed, after {} faults", schedule.injected());
        if is_done(&schedule) {
            break;
        }
    }
    schedule.totals
}

/// Injects faults until new clients have taken their steps. Then checks and removes their work.
fn run_round(node: &mut Node, random: &mut Rng, round: usize, schedule: &mut Schedule) {
    let killed_pods = KilledPods::default();
    // The clients share one connection, as kubelet's workers do.
    let cri = Cri::new(SOCKET);
    let mut clients = Vec::new();
    for number in 0..CLIENTS {
        clients.push(ChaosClient::new(
            format!("r{round}c{number}"),
            cri.clone(),
            &node.registry,
            random.fork(),
            &killed_pods,
        ));
    }

    std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for client in &mut clients {
            threads.push(scope.spawn(|| {
                for _ in 0..STEPS_IN_A_ROUND {
                    client.step();
                }
            }));
        }
        while !threads.iter().all(|thread| thread.is_finished()) {
            schedule.inject_next(node, &killed_pods);
        }
    });

    let known: BTreeSet<_> = clients.iter().flat_map(ChaosClient::ids).collect();
    assert_eq!(
        listed_ids(node),
        known,
        "the lists differ from what the clients were told"
    );
    for client in &mut clients {
        client.check();
    }
    for client in clients {
        client.clean_up();
    }
}

/// Returns the IDs of all pods and apps that the daemon lists.
fn listed_ids(node: &Node) -> BTreeSet<String> {
    let mut ids = BTreeSet::new();
    ids.extend(node.pods().into_iter().map(|pod| pod.id));
    ids.extend(node.apps().into_iter().map(|app| app.id));
    ids
}

/// Returns what each of the daemon's file descriptors refers to.
fn daemons_descriptors(node: &Node) -> Vec<PathBuf> {
    let dir = format!("/proc/{}/fd", node.daemon_pid());
    let mut targets = Vec::new();
    for entry in std::fs::read_dir(dir).unwrap().flatten() {
        // A descriptor may have been closed since it was listed.
        if let Ok(target) = entry.path().read_link() {
            targets.push(target);
        }
    }
    targets
}
