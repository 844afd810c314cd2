//! Runs cases that are lists of choices, and observes each of them with the probe. A case is either
//! drawn at random from a seed, or written in a test.
//!
//! The nodes share this machine's kernel and files. The apps therefore change nothing, and the
//! host's own folders are only ever mounted read-only.

pub mod case;
mod images;
mod layers;
mod observe;
mod random;
mod requests;
mod scratch;

use std::ops::Range;

use self::case::Case;
use self::observe::Observer;
use super::differences::List;
use super::nodes::{self, Nodes};
use super::{Notes, Side};

/// The nodes are replaced after this many cases, which keeps their image stores small.
const CASES_PER_NODE: u64 = 250;
/// A run prints its progress after this many cases.
const CASES_PER_PROGRESS_LINE: u64 = 50;
/// A run ends at this many failures, since each takes a while to shrink.
const MAX_FAILURES: usize = 5;
/// At most this many of a failure's differences are printed.
const MAX_SHOWN: usize = 12;

/// A pair of nodes that runs each case on both runtimes.
pub struct Twins {
    nodes: Nodes,
    list: List,
}

/// The result of running one case on both runtimes.
pub struct Outcome {
    /// What was observed under nacelle.
    pub nacelle: Notes,
    /// The differences that are not listed.
    pub unlisted: Vec<String>,
}

/// In an inner run, observes each case that the outer run sends, and returns true once there are no
/// more. In the outer run, it returns false at once.
fn serve_if_in_node() -> bool {
    let Some(runtime) = nodes::runtime_of_this_node() else {
        return false;
    };
    let side = Side::start(runtime);
    let mut observer = Observer::new(&side);
    for line in std::io::stdin().lines() {
        observer.observe(&serde_json::from_str(&line.unwrap()).unwrap());
        nodes::send(&side.take_notes());
    }
    side.finish();
    true
}

/// Gives `test` a pair of nodes in which to run its written cases.
pub fn with_twins(test: impl FnOnce(&mut Twins)) {
    if serve_if_in_node() {
        return;
    }
    let mut twins = Twins::start();
    test(&mut twins);
    twins.nodes.finish();
}

/// Runs the random case of each seed. A case that shows an unlisted difference is shrunk and
/// printed, and fails the test.
pub fn check_seeds(seeds: Range<u64>) {
    if serve_if_in_node() {
        return;
    }
    let mut twins = Twins::start();
    let mut failures = Vec::new();
    let mut ran = 0;
    for (count, seed) in (1..).zip(seeds.clone()) {
        let case = random::case(seed);
        let outcome = twins.compare(&case);
        if outcome.nacelle.get("outcome") == "ran" {
            ran += 1;
        }
        if !outcome.unlisted.is_empty() {
            let (case, outcome) = twins.shrink(case, outcome);
            eprintln!(
                "seed {seed} differs. Run it again with: hack/twin --seed {seed} --cases 1\n{}",
                report(&case, &outcome)
            );
            failures.push(seed);
            assert!(
                failures.len() < MAX_FAILURES,
                "these seeds differ, and the run ends here: {failures:?}"
            );
        }

        let is_last = seed + 1 == seeds.end;
        if count % CASES_PER_PROGRESS_LINE == 0 || is_last {
            eprintln!(
                "{count} cases from seed {}: {ran} ran, {} refused, {} differ",
                seeds.start,
                count - ran,
                failures.len()
            );
        }
        if count % CASES_PER_NODE == 0 && !is_last {
            twins.nodes.finish();
            twins = Twins::start();
        }
    }
    twins.nodes.finish();
    assert!(failures.is_empty(), "these seeds differ: {failures:?}");
}

impl Twins {
    fn start() -> Self {
        Self {
            nodes: Nodes::start(),
            list: List::load(),
        }
    }

    /// Runs a case, asserts that it shows no unlisted difference, and returns nacelle's notes.
    #[track_caller]
    pub fn run(&mut self, case: &Case) -> Notes {
        let outcome = self.compare(case);
        assert!(
            outcome.unlisted.is_empty(),
            "nacelle differs from containerd\n{}",
            report(case, &outcome)
        );
        outcome.nacelle
    }

    fn compare(&mut self, case: &Case) -> Outcome {
        self.nodes.send(&serde_json::to_string(case).unwrap());
        let (mut nacelle, mut containerd) = self.nodes.receive();
        // If only one runtime ran the app, every other note differs too, so compare only the
        // outcome.
        if nacelle.get("outcome") != containerd.get("outcome") {
            nacelle.values.retain(|key, _| key == "outcome");
            containerd.values.retain(|key, _| key == "outcome");
        }
        Outcome {
            unlisted: self
                .list
                .unlisted(&nodes::test_name(), &nacelle, &containerd),
            nacelle,
        }
    }

    /// Removes each choice that is not needed to show the case's first difference.
    fn shrink(&mut self, mut case: Case, mut outcome: Outcome) -> (Case, Outcome) {
        let key = |difference: &String| difference.lines().next().unwrap_or_default().to_owned();
        let wanted = key(&outcome.unlisted[0]);
        for index in (0..case.facts().len()).rev() {
            let smaller = case.without(index);
            let smaller_outcome = self.compare(&smaller);
            if smaller_outcome
                .unlisted
                .iter()
                .any(|difference| key(difference) == wanted)
            {
                case = smaller;
                outcome = smaller_outcome;
            }
        }
        (case, outcome)
    }
}

fn report(case: &Case, outcome: &Outcome) -> String {
    let mut text = format!("with: {}\n", case.facts().join("\n      "));
    for difference in outcome.unlisted.iter().take(MAX_SHOWN) {
        text += &format!("{difference}\n");
    }
    if outcome.unlisted.len() > MAX_SHOWN {
        text += &format!("and {} more\n", outcome.unlisted.len() - MAX_SHOWN);
    }
    text
}
