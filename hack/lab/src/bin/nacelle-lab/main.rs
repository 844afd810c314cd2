//! The program that the scripts in `hack/` run for the parts of their work that call a runtime.

#![allow(clippy::unwrap_used, reason = "these are tools for a throw-away node")]

mod bench;
mod cluster;
mod conformance;
mod demo;
mod install;
mod kubeadm;
mod power;
mod vm_pod;

use std::process::ExitCode;

use clap::Parser;
use lab::runtime::Runtime;

#[derive(Parser)]
enum Verb {
    /// Make a cluster of several nodes
    Cluster(cluster::Arguments),
    /// Run the conformance suite for clusters, on a cluster of its own
    Kubernetes(conformance::kubernetes::Arguments),
    /// Run node e2e's Serial specs, each in a node of its own
    NodeE2eSerial(conformance::serial::Arguments),
    /// In a node: run one of Kubernetes' suites for a single node
    Conformance(conformance::node::Arguments),
    /// In a node: run a pod of two apps and show their output
    Demo {
        /// Leave the pod running, and start a shell
        #[arg(long)]
        keep: bool,
    },
    /// In a node: install one of the packages in this directory, change to another, and go back
    Install {
        packages: std::path::PathBuf,
        first: install::Method,
    },
    /// In a node: bring up a cluster with kubeadm, use it, and reset it
    Kubeadm,
    /// On a test host: run a pod in a virtual machine, on the host's own kernel
    VmPod,
    /// In a node: make random calls under random faults
    Chaos { seed: u64, faults: usize },
    /// In a node of the test VM: check what the last boot left, and work until the power is cut
    Power(power::Arguments),
    /// In a node: time one runtime, and print the samples as a line of JSON
    Measure { part: bench::Part, runtime: Runtime },
    /// Read the lines that `measure` prints from standard input, and print a table
    Report {
        /// Also draw a chart in this file
        #[arg(long)]
        chart: Option<std::path::PathBuf>,
    },
}

fn main() -> ExitCode {
    let nacelle = lab::node::nacelle();
    match Verb::parse() {
        Verb::Cluster(arguments) => cluster::run(&arguments),
        Verb::Kubernetes(arguments) => return conformance::kubernetes::run(&arguments),
        Verb::NodeE2eSerial(arguments) => return conformance::serial::run(&arguments),
        Verb::Conformance(arguments) => return conformance::node::run(&arguments, &nacelle),
        Verb::Demo { keep } => demo::run(&nacelle, keep),
        Verb::Measure { part, runtime } => bench::measure(part, runtime),
        Verb::Install { packages, first } => install::run(&packages, first),
        Verb::Kubeadm => kubeadm::run(&nacelle),
        Verb::VmPod => vm_pod::run(&nacelle),
        Verb::Chaos { seed, faults } => run_chaos(seed, faults),
        Verb::Power(arguments) => power::run(&arguments),
        Verb::Report { chart } => bench::report::run(chart.as_deref()),
    }
    ExitCode::SUCCESS
}

/// Does a chaos run, and prints a table of the faults that the node has survived.
fn run_chaos(seed: u64, faults: usize) {
    let totals = lab::chaos::run(&mut lab::Node::start(), seed, faults);
    println!("{:<20} {:>6} {:>8}", "FAULT", "COUNT", "SECONDS");
    for (name, total) in totals {
        let seconds = total.time.as_secs_f64();
        println!("{name:<20} {:>6} {seconds:>8.1}", total.count);
    }
}
