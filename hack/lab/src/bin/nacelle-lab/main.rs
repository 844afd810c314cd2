//! The parts of the commands in `hack/` that talk to a runtime.

#![allow(clippy::unwrap_used, reason = "these are tools for a throw-away node")]

mod conformance;
mod demo;
mod install;
mod kubeadm;
mod measure;
mod report;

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
    Install { packages: std::path::PathBuf, first: install::Way },
    /// In a node: bring up a cluster with kubeadm, use it, and reset it
    Kubeadm,
    /// In a node: time one runtime, and print the samples as a line of JSON
    Measure { runtime: Runtime },
    /// Turn such lines, on standard input, into a table
    Report,
}

fn main() -> ExitCode {
    let nacelle = std::env::current_exe().unwrap().with_file_name("nacelle");
    match Verb::parse() {
        Verb::Conformance(arguments) => return conformance::run(&arguments, &nacelle),
        Verb::Demo { keep } => demo::run(&nacelle, keep),
        Verb::Measure { runtime } => measure::run(runtime, &nacelle),
        Verb::Install { packages, first } => install::run(&packages, first),
        Verb::Kubeadm => kubeadm::run(&nacelle),
        Verb::Report => report::run(),
    }
    ExitCode::SUCCESS
}
