//! The parts of the commands in `hack/` that talk to a runtime.

#![allow(clippy::unwrap_used, reason = "these are tools for a throw-away node")]

mod bench;
mod conformance;
mod demo;
mod install;
mod kubeadm;

mod power;

use std::process::ExitCode;

use clap::Parser;
use lab::runtime::Runtime;

#[derive(Parser)]
enum Verb {
    /// In a node: run one of Kubernetes' suites
    Conformance(conformance::Arguments),
    /// In a node: run a pod of two apps and show their output
    Demo {
        /// Leave the pod running, and start a shell
        #[arg(long)]
        keep: bool,
    },
    /// In a node: install one of the packages in this directory, change to another, and go back
    Install {
        packages: std::path::PathBuf,
        first: install::Way,
    },
    /// In a node: bring up a cluster with kubeadm, use it, and reset it
    Kubeadm,
    /// In a node: make random calls under random faults
    Chaos { seed: u64, faults: usize },
    /// In a node of the test VM: one boot between power cuts
    Power(power::Arguments),
    /// In a node: time one runtime, and print the samples as a line of JSON
    Measure { part: bench::Part, runtime: Runtime },
    /// Turn such lines, on standard input, into a table
    Report {
        /// Draw them there too
        #[arg(long)]
        chart: Option<std::path::PathBuf>,
    },
}

fn main() -> ExitCode {
    let nacelle = lab::node::nacelle();
    match Verb::parse() {
        Verb::Conformance(arguments) => return conformance::run(&arguments, &nacelle),
        Verb::Demo { keep } => demo::run(&nacelle, keep),
        Verb::Measure { part, runtime } => bench::measure(part, runtime),
        Verb::Install { packages, first } => install::run(&packages, first),
        Verb::Kubeadm => kubeadm::run(&nacelle),
        Verb::Chaos { seed, faults } => {
            println!(
                "survived {:?}",
                lab::chaos::run(&mut lab::Node::start(), seed, faults)
            )
        }
        Verb::Power(arguments) => power::run(&arguments),
        Verb::Report { chart } => bench::report::run(chart.as_deref()),
    }
    ExitCode::SUCCESS
}
