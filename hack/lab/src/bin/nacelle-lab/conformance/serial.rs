//! Runs node e2e's Serial specs for eviction, garbage collection and restarts.
//!
//! One after the other they take hours, most of it spent waiting. So each gets a node of its own,
//! and several nodes run at once.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::Mutex;

use clap::ValueEnum;
use lab::runtime::Runtime;
use lab::shell::repository;

use super::report::Spec;
use super::results::{Results, list_specs};

/// The labels that the specs have.
pub const LABELS: &str = "Serial && !Flaky";
/// The groups of specs that run, unless `--focus` names others.
const GROUPS: &str =
    r"\] (\w*Eviction\w*|ImageGC\w*|\w*GarbageCollect|Restart|SystemNodeCriticalPod) ";
/// These specs use up process IDs, which a test node shares with its machine.
const UNSAFE_IN_A_NODE: &str = "PriorityPidEvictionOrdering";

/// The arguments of `nacelle-lab node-e2e-serial`.
#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long, default_value = "nacelle")]
    runtime: Runtime,
    /// Where junit.xml, the specs' reports and the logs go
    #[arg(long)]
    output: PathBuf,
    /// Run the Serial specs that match this
    #[arg(long, default_value = GROUPS)]
    focus: String,
    /// How many nodes run at once
    #[arg(long, default_value = "4")]
    parallel: usize,
}

/// Runs the specs that are left, and prints a summary of all. Returns whether none has failed.
pub fn run(arguments: &Arguments) -> ExitCode {
    let runtime_tools: &[&str] = match arguments.runtime {
        Runtime::Nacelle => &[],
        _ => &["containerd", "runc"],
    };
    let results = Results::open(&arguments.output, "e2e_node.test", runtime_tools);
    let mut selected = list_specs("e2e_node.test", LABELS, &arguments.focus);
    println!("==> leaving out {UNSAFE_IN_A_NODE}, which would use up this machine's process IDs");
    selected.retain(|spec| !spec.name.contains(UNSAFE_IN_A_NODE));
    assert!(!selected.is_empty(), "no other spec matches");

    let left = Mutex::new(results.left_of(&selected));
    let next = || left.lock().unwrap().pop();
    std::thread::scope(|scope| {
        for _ in 0..arguments.parallel {
            scope.spawn(|| {
                while let Some(spec) = next() {
                    run_in_node(spec, arguments.runtime, &results.new_batch());
                }
            });
        }
    });
    results.finish("Node e2e suite", &selected)
}

fn run_in_node(spec: &Spec, runtime: Runtime, dir: &Path) {
    let runtime = runtime.to_possible_value().unwrap();
    let output = Command::new(repository().join("hack/node"))
        .arg("run")
        .arg(std::env::current_exe().unwrap())
        .args(["conformance", "node-e2e", "--serial"])
        .args(["--runtime", runtime.get_name()])
        .args(["--focus", &spec.pattern()])
        .arg("--output")
        .arg(dir)
        .output()
        .unwrap();
    println!("==> {}: {}", dir.display(), spec.name);
    print!("{}", String::from_utf8_lossy(&output.stdout));
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
}
