//! Runs the `[Conformance]` specs of Kubernetes' e2e suite on a cluster of test nodes.
//!
//! The suite takes long, so it runs in batches, each with a report of its own. A run that finds the
//! reports of an unfinished one, for the same build of nacelle, runs only the specs that are left.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use lab::sh;
use lab::shell::{output_of, tool, write};

use super::report::{self, Outcome, Spec};
use crate::cluster::{Cluster, Images, KUBECONFIG, Runtime};

/// How many specs a batch has. A killed run loses at most one batch.
const PARALLEL_BATCH: usize = 110;
const SERIAL_BATCH: usize = 10;
/// The file in the output directory that says which programs the results are of.
const BUILD_FILE: &str = "conformance-build";

/// The arguments of `nacelle-lab kubernetes`.
#[derive(clap::Args)]
pub struct Arguments {
    /// The name of the cluster. The caller removes it afterwards.
    #[arg(long)]
    cluster: String,
    #[arg(long, default_value = "nacelle")]
    runtime: Runtime,
    /// Where junit.xml, the batches' reports and the logs go
    #[arg(long)]
    output: PathBuf,
    /// Run only the specs that match this too
    #[arg(long, default_value = "")]
    focus: String,
    /// How many specs run at once
    #[arg(long, default_value = "10")]
    parallel: usize,
}

/// Runs the specs that are left, and prints a summary of all. Returns whether none has failed.
pub fn run(arguments: &Arguments) -> ExitCode {
    let output = &arguments.output;
    forget_unless_resumable(arguments);
    let selected = list_specs(arguments);
    let finished = read_batches(output);
    let left: Vec<_> = selected
        .iter()
        .filter(|spec| !finished.contains_key(&spec.name))
        .collect();
    println!("==> {} of {} specs are left", left.len(), selected.len());

    let cluster = Cluster::named(&arguments.cluster);
    cluster.up([arguments.runtime; 3], Images::Conformance);
    for batch in batches(left) {
        run_batch(&cluster, &batch, arguments);
    }

    let mut finished = read_batches(output);
    let specs: Vec<_> = selected
        .iter()
        .map(|spec| finished.remove(&spec.name).unwrap())
        .collect();
    write(
        output.join("junit.xml"),
        report::junit("Kubernetes e2e suite", &specs),
    );
    report::summarize(&specs);
    if specs.iter().any(|spec| spec.outcome == Outcome::Failed) {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    }
}

/// Deletes the results in the output directory, unless they are of an unfinished run of the same
/// build.
fn forget_unless_resumable(arguments: &Arguments) {
    let output = &arguments.output;
    let build = describe_build(arguments);
    if let Ok(earlier_build) = fs::read_to_string(output.join(BUILD_FILE)) {
        if output.join("junit.xml").exists() {
            fs::remove_dir_all(output).unwrap();
        } else if earlier_build != build {
            println!("==> starting over, since the unfinished run was of other programs");
            fs::remove_dir_all(output).unwrap();
        }
    }
    write(output.join(BUILD_FILE), build);
}

/// Returns a text that changes with any program that takes part in the run. This one is among them,
/// since it makes the images.
fn describe_build(arguments: &Arguments) -> String {
    let programs = if arguments.runtime == Runtime::Nacelle {
        "nacelle{,-stage1,-lab}"
    } else {
        "nacelle-lab"
    };
    let dir = lab::node::nacelle().with_file_name("");
    let mut build = sh(&format!("cd '{}'; sha256sum {programs}", dir.display()));

    let runtime_tools: &[&str] = match arguments.runtime {
        Runtime::Nacelle => &[],
        Runtime::Released => &["released"],
        Runtime::Containerd => &["containerd", "runc"],
    };
    for name in ["e2e.test", "kubelet"].iter().chain(runtime_tools) {
        // A tool's real path has its version.
        build += &format!("\n{}", tool(name).canonicalize().unwrap().display());
    }
    build
}

/// Returns the specs that the arguments select, which it learns from a dry run.
fn list_specs(arguments: &Arguments) -> Vec<Spec> {
    let dir = tempfile::tempdir().unwrap();
    output_of(
        Command::new(tool("e2e.test"))
            .arg("--ginkgo.dry-run")
            .args(["--ginkgo.label-filter", "Conformance"])
            .args(["--ginkgo.focus", &arguments.focus])
            .arg("--ginkgo.json-report")
            .arg(dir.path().join("report.json")),
    )
    .unwrap();
    let specs = report::read(dir.path()).unwrap();
    assert!(!specs.is_empty(), "no spec matches {:?}", arguments.focus);
    specs
}

/// Returns each spec that an earlier batch has run to its end, by its name.
fn read_batches(output: &Path) -> BTreeMap<String, Spec> {
    let mut finished = BTreeMap::new();
    for entry in fs::read_dir(output).unwrap() {
        for spec in report::read(&entry.unwrap().path()).unwrap_or_default() {
            // A step of the suite's setup has no name. If it fails, the specs are still left.
            if spec.outcome != Outcome::Interrupted && !spec.name.is_empty() {
                finished.insert(spec.name.clone(), spec);
            }
        }
    }
    finished
}

/// Divides the specs into batches. A batch lasts as long as its slowest spec, so the slow ones go
/// together, and so do those of one group.
fn batches(mut specs: Vec<&Spec>) -> Vec<Vec<&Spec>> {
    specs.sort_by_key(|spec| (!spec.name.contains("[Slow]"), &spec.name));
    let (serial, parallel): (Vec<_>, Vec<_>) = specs.into_iter().partition(|spec| spec.is_serial());
    parallel
        .chunks(PARALLEL_BATCH)
        .chain(serial.chunks(SERIAL_BATCH))
        .map(<[_]>::to_vec)
        .collect()
}

fn run_batch(cluster: &Cluster, batch: &[&Spec], arguments: &Arguments) {
    let mut dirs = (1..).map(|number| arguments.output.join(format!("batch-{number}")));
    let dir = dirs.find(|dir| !dir.exists()).unwrap();
    fs::create_dir(&dir).unwrap();
    let processes = if batch[0].is_serial() {
        1
    } else {
        arguments.parallel.min(batch.len())
    };

    let mut command = cluster.gateway.command();
    command
        .args(["env", "KUBECACHEDIR=/run/kubectl", "ginkgo"])
        .args(["--no-color", "--silence-skips", "--timeout", "3h"])
        .args(["--procs", &processes.to_string()])
        .args(["--json-report", "report.json", "--output-dir"])
        .arg(&dir);
    for spec in batch {
        command.args(["--focus", &format!(" {}$", regex::escape(&spec.name))]);
    }
    // Ginkgo passes the flags after `--` on to the suite.
    command.arg(tool("e2e.test")).args([
        "--",
        "--provider",
        "skeleton",
        "--kubeconfig",
        KUBECONFIG,
    ]);
    let log = fs::File::create(dir.join("suite.log")).unwrap();
    command.stdout(log.try_clone().unwrap()).stderr(log);
    command.status().unwrap();

    save_logs(cluster, &dir);
    let specs = report::read(&dir).unwrap_or_default();
    let has_ended = |wanted: &&Spec| {
        specs
            .iter()
            .any(|spec| spec.name == wanted.name && spec.outcome != Outcome::Interrupted)
    };
    assert!(
        batch.iter().all(has_ended),
        "the batch did not run to its end; see {}/suite.log",
        dir.display()
    );
    let passed = specs.iter().filter(|spec| spec.outcome == Outcome::Passed);
    println!(
        "==> {} of {} specs have passed in {}",
        passed.count(),
        batch.len(),
        dir.display()
    );
}

/// Copies each node's journal, which has the logs of kubelet and of the runtime.
fn save_logs(cluster: &Cluster, output: &Path) {
    for node in cluster.nodes() {
        let journal = node.sh("journalctl --no-pager --output short-precise");
        write(output.join(format!("{}.log", node.name)), journal);
    }
}
