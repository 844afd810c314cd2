//! Runs the `[Conformance]` specs of Kubernetes' e2e suite on a cluster of test nodes.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use lab::shell::{tool, write};

use super::report::{self, Outcome, Spec};
use super::results::{Results, list_specs};
use crate::cluster::{Cluster, Images, KUBECONFIG, Runtime};

/// How many specs a batch has. A killed run loses at most one batch.
const PARALLEL_BATCH: usize = 110;
const SERIAL_BATCH: usize = 10;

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
    let runtime_tools: &[&str] = match arguments.runtime {
        Runtime::Nacelle => &[],
        Runtime::Released => &["released"],
        Runtime::Containerd => &["containerd", "runc"],
    };
    let results = Results::open(&arguments.output, "e2e.test", runtime_tools);
    let selected = list_specs("e2e.test", "Conformance", &arguments.focus);
    let left = results.left_of(&selected);

    let cluster = Cluster::named(&arguments.cluster);
    cluster.up([arguments.runtime; 3], Images::Conformance);
    for batch in batches(left) {
        run_batch(&cluster, &batch, &results.new_batch(), arguments.parallel);
    }
    results.finish("Kubernetes e2e suite", &selected)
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

fn run_batch(cluster: &Cluster, batch: &[&Spec], dir: &Path, parallel: usize) {
    let processes = if batch[0].is_serial() {
        1
    } else {
        parallel.min(batch.len())
    };

    let mut command = cluster.gateway.command();
    command
        .args(["env", "KUBECACHEDIR=/run/kubectl", "ginkgo"])
        .args(["--no-color", "--silence-skips", "--timeout", "3h"])
        .args(["--procs", &processes.to_string()])
        .args(["--json-report", "report.json", "--output-dir"])
        .arg(dir);
    for spec in batch {
        command.args(["--focus", &spec.pattern()]);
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

    save_logs(cluster, dir);
    let specs = report::read(dir).unwrap_or_default();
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
