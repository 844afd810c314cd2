//! Chooses each next fault, and counts those that have been injected.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::outages::{self, KilledPods};
use super::scenarios::{self, Scenario};
use crate::Node;

/// One turn in this many goes to a scenario, and the others to outages. A scenario takes several
/// times as long as an outage, so more of them would make a run much longer.
const TURNS_PER_SCENARIO: usize = 30;

/// How often one kind of fault has been injected, and how long that took in all.
#[derive(Default)]
pub struct Total {
    /// The number of faults.
    pub count: usize,
    /// The time spent on them. Two outages at once get half of their time each.
    pub time: Duration,
}

/// The total of each kind of fault, by its name.
pub type Totals = BTreeMap<String, Total>;

/// The order of a run's faults.
pub struct Schedule {
    random: Rng,
    turns_per_scenario: usize,
    turns_taken: usize,
    /// The scenarios to come, with the next one last.
    scenarios: Vec<Scenario>,
    /// What has been injected so far.
    pub totals: Totals,
}

impl Schedule {
    /// Returns a schedule of mostly outages, with scenarios according to their weights.
    pub fn weighted(random: Rng) -> Self {
        Self {
            random,
            turns_per_scenario: TURNS_PER_SCENARIO,
            turns_taken: 0,
            scenarios: Vec::new(),
            totals: Totals::new(),
        }
    }

    /// Returns a schedule that begins with each scenario once, with an outage before each.
    pub fn each_scenario_first(random: Rng) -> Self {
        Self {
            turns_per_scenario: 2,
            scenarios: scenarios::ALL.to_vec(),
            ..Self::weighted(random)
        }
    }

    /// Returns how many faults have been injected.
    pub fn injected(&self) -> usize {
        self.totals.values().map(|total| total.count).sum()
    }

    /// Returns whether every scenario has been run.
    pub fn has_run_each_scenario(&self) -> bool {
        let has_run = |scenario: &Scenario| self.totals.contains_key(scenario.name);
        scenarios::ALL.iter().all(has_run)
    }

    /// Injects the next fault or pair of faults, and returns once the node is free of them.
    pub fn inject_next(&mut self, node: &mut Node, killed_pods: &KilledPods) {
        let start = Instant::now();
        self.turns_taken += 1;
        let names = if self.turns_taken.is_multiple_of(self.turns_per_scenario) {
            vec![self.run_scenario(node).to_owned()]
        } else {
            let outages = outages::inject(node, &mut self.random, killed_pods);
            outages.iter().map(|outage| format!("{outage:?}")).collect()
        };

        for name in &names {
            let total = self.totals.entry(name.clone()).or_default();
            total.count += 1;
            total.time += start.elapsed() / u32::try_from(names.len()).unwrap();
        }
    }

    /// Runs the next scenario, and returns its name.
    fn run_scenario(&mut self, node: &mut Node) -> &'static str {
        if self.scenarios.is_empty() {
            self.scenarios = scenarios::shuffled(&mut self.random);
        }
        let scenario = self.scenarios.pop().unwrap();
        if self.scenarios.is_empty() {
            // A schedule that began with each scenario goes on at the usual rate.
            self.turns_per_scenario = TURNS_PER_SCENARIO;
        }
        // The daemon logs to standard error too, so this shows which of its lines belong here.
        eprintln!("chaos: the scenario {} begins", scenario.name);
        (scenario.run)(node);
        scenario.name
    }
}
