//! The verbs that run the command line's own pods.

mod run;

use std::process::ExitCode;

use anyhow::Result;

use crate::cli::support::Cli;

/// The verbs of `nacelle` that run pods.
#[derive(clap::Subcommand)]
pub enum Verb {
    /// Run an image in a new pod, and exit as it does
    Run(Box<run::Arguments>),
}

/// Runs one of these verbs, and returns the process's exit code.
pub async fn run(cli: &Cli, verb: Verb) -> Result<ExitCode> {
    match verb {
        Verb::Run(arguments) => run::run(cli, *arguments).await,
    }
}
