//! The command line: one file for each verb.

mod daemon;
mod stage1;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// A pod-native container runtime for Kubernetes
#[derive(Parser)]
#[command(name = "nacelle", version)]
struct Arguments {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// Serve CRI to kubelet
    Daemon(daemon::Arguments),
    /// Make and list flavours
    #[command(subcommand)]
    Stage1(stage1::Verb),
}

pub fn main() -> ExitCode {
    let outcome = match Arguments::parse().verb {
        Verb::Daemon(arguments) => daemon::run(arguments),
        Verb::Stage1(verb) => stage1::run(verb),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("nacelle: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
