//! The verbs that run the command line's own pods.

mod attached;
mod deploy;
mod detached;
mod keeper;
mod kill;
mod manifest;
mod pod_options;
mod pods;
mod run;
mod signals;
mod start;
mod volume;
mod wait;

use std::process::ExitCode;

use anyhow::Result;

pub use self::keeper::has_keeper;
pub use self::pods::{stop_in_order, unless_gone};
use crate::cli::support::Cli;

/// The verbs of `nacelle` that run pods.
#[derive(clap::Subcommand)]
pub enum Verb {
    /// Run an image or a Kubernetes manifest in a new pod, and exit as it does
    Run(Box<run::Arguments>),
    /// Start stopped pods again, with their volumes
    Start(start::Arguments),
    /// Stop pods, and start them again
    Restart(start::RestartArguments),
    /// Wait until pods or apps have finished, and print their exit codes
    Wait(wait::Arguments),
    /// Send a signal to an app, or to all of a pod's
    Kill(kill::Arguments),
    /// Manage named volumes
    #[command(subcommand)]
    Volume(volume::Verb),
    /// Start and restart a pod's apps by its plan, until it stops
    #[command(hide = true)]
    Keep { pod_id: String },
}

/// Runs one of these verbs, and returns the process's exit code.
pub async fn run(cli: &Cli, verb: Verb) -> Result<ExitCode> {
    match verb {
        Verb::Run(arguments) => return run::run(cli, *arguments).await,
        Verb::Start(arguments) => start::start(cli, arguments).await?,
        Verb::Restart(arguments) => start::restart(cli, arguments).await?,
        Verb::Wait(arguments) => wait::run(cli, arguments).await?,
        Verb::Kill(arguments) => kill::run(cli, arguments).await?,
        Verb::Volume(verb) => volume::run(cli, verb).await?,
        Verb::Keep { pod_id } => keeper::serve(cli, &pod_id).await?,
    }
    Ok(ExitCode::SUCCESS)
}
