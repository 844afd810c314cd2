//! Seeded random calls, under seeded random faults, checked against what the callers have been told.
//!
//! A seed fixes each tenant's choices and the order of the faults, but not how the two interleave.

mod faults;
mod tenant;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use fastrand::Rng;

use self::tenant::Tenant;
use crate::request::{idle, pod};
use crate::shell::until;
use crate::{Node, leftovers};

const TENANTS: usize = 3;
const STEPS_IN_A_ROUND: usize = 25;

/// The pods whose supervisor has been killed, or is about to be. They alone may lose an exit code.
type Doomed = Mutex<BTreeSet<String>>;

/// Goes on until at least this many faults have been injected, and returns how many there were of each kind.
pub fn run(node: &mut Node, seed: u64, faults: usize) -> BTreeMap<String, usize> {
    faults::prepare(node);
    // So that the daemon has the connections that it keeps.
    let first = node.run_pod(pod("first"));
    node.add(&first, idle("app"));
    node.remove_pod(&first.id);
    let at_rest = descriptors(node);

    let (mut random, mut injected) = (Rng::with_seed(seed), BTreeMap::new());
    for round in 1.. {
        play_round(node, &mut random, round, &mut injected);
        leftovers::wait_for_none();
        until("the daemon's descriptors are as at the start", || {
            Some(descriptors(node))
                .filter(|now| now.len() > at_rest.len())
                .map_or(Ok(()), Err)
        });
        let total: usize = injected.values().sum();
        println!("round {round} holds, after {total} faults");
        if total >= faults {
            break;
        }
    }
    injected
}

fn play_round(
    node: &mut Node,
    random: &mut Rng,
    round: usize,
    injected: &mut BTreeMap<String, usize>,
) {
    let doomed = Doomed::default();
    let mut tenants: Vec<_> = (0..TENANTS)
        .map(|place| Tenant::new(format!("r{round}t{place}"), node, random.fork(), &doomed))
        .collect();
    let mut random = random.fork();
    std::thread::scope(|scope| {
        let threads: Vec<_> = tenants
            .iter_mut()
            .map(|tenant| scope.spawn(|| (0..STEPS_IN_A_ROUND).for_each(|_| tenant.step())))
            .collect();
        while !threads.iter().all(|thread| thread.is_finished()) {
            for fault in faults::strike(node, &mut random, &doomed) {
                *injected.entry(format!("{fault:?}")).or_default() += 1;
            }
        }
    });

    let listed: BTreeSet<_> = node
        .pods()
        .into_iter()
        .map(|it| it.id)
        .chain(node.apps().into_iter().map(|it| it.id))
        .collect();
    assert_eq!(
        listed,
        tenants.iter().flat_map(Tenant::ids).collect(),
        "the lists, and what the callers were told"
    );
    tenants.iter_mut().for_each(Tenant::check);
    tenants.into_iter().for_each(Tenant::leave);
}

fn descriptors(node: &Node) -> Vec<std::path::PathBuf> {
    let entries = std::fs::read_dir(format!("/proc/{}/fd", node.daemon_pid())).unwrap();
    entries
        .filter_map(|entry| entry.ok()?.path().read_link().ok())
        .collect()
}
