//! Cases made of choices: random ones from a seed, and written ones that want the same close look. The apps only look,
//! and the host's own folders are only mounted read-only, because the nodes share this machine's kernel and files.

pub mod case;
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

/// A fresh pair of nodes after this many cases keeps their stores small.
const CASES_PER_NODE: u64 = 250;
/// A run ends at this many failures, since each takes a while to shrink.
const MAX_FAILURES: usize = 5;
/// How many of a failure's differences are printed.
const MAX_SHOWN: usize = 12;

/// Runs cases on both runtimes.
pub struct Twins {
    nodes: Nodes,
    list: List,
}

/// What came of one case.
pub struct Outcome {
    pub nacelle: Notes,
    /// The differences that are not listed.
    pub unlisted: Vec<String>,
}

/// In a node, observes each case that the outer run sends, and returns true once there are no more. In the outer run it
/// returns false.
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

/// For written cases: `test` gets a pair of nodes to run them in.
pub fn with_twins(test: impl FnOnce(&mut Twins)) {
    if serve_if_in_node() {
        return;
    }
    let mut twins = Twins::start();
    test(&mut twins);
    twins.nodes.finish();
}

/// Runs the case of each seed. One that shows an unlisted difference is shrunk, and fails the test.
pub fn check_seeds(seeds: Range<u64>) {
    if serve_if_in_node() {
        return;
    }
    let (mut twins, mut failures, mut ran) = (Twins::start(), Vec::new(), 0);
    for (count, seed) in (1..).zip(seeds.clone()) {
        let case = random::case(seed);
        let outcome = twins.compare(&case);
        ran += u64::from(outcome.nacelle.get("outcome") == "ran");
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
        if count % 50 == 0 || seed + 1 == seeds.end {
            eprintln!(
                "{count} cases from seed {}: {ran} ran, {} refused, {} differ",
                seeds.start,
                count - ran,
                failures.len()
            );
        }
        if count % CASES_PER_NODE == 0 && seed + 1 < seeds.end {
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

    /// nacelle's notes on a case that must show no unlisted difference.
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
        // Where only one runtime ran the app, all else differs as a matter of course.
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

    /// Takes away each choice without which the case still differs in the same key.
    fn shrink(&mut self, mut case: Case, mut outcome: Outcome) -> (Case, Outcome) {
        let key = |difference: &String| difference.lines().next().unwrap_or_default().to_owned();
        let wanted = key(&outcome.unlisted[0]);
        for place in (0..case.facts().len()).rev() {
            let smaller = case.without(place);
            let smaller_outcome = self.compare(&smaller);
            if smaller_outcome
                .unlisted
                .iter()
                .any(|difference| key(difference) == wanted)
            {
                (case, outcome) = (smaller, smaller_outcome);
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
