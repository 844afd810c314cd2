//! The command line. `verbs/` has one file for each, and `support/` what they share.

mod support;
mod verbs;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use self::support::{Format, Shell};
use self::verbs::Verb;

/// A pod-native container runtime for Kubernetes
///
/// A pod or an app is named by its name, by NAMESPACE/NAME, or by the start of its ID. POD/APP names an app of a pod.
#[derive(Parser)]
#[command(name = "nacelle", version)]
struct Arguments {
    #[command(subcommand)]
    verb: Verb,
    /// Where the daemon keeps its sockets [default: /run/nacelle]
    #[arg(
        long,
        global = true,
        value_name = "DIR",
        help_heading = "Global options"
    )]
    state: Option<PathBuf>,
    /// The daemon's settings; its flags override them [default: /etc/nacelle/config.toml, if it exists]
    #[arg(
        long,
        global = true,
        value_name = "FILE",
        help_heading = "Global options"
    )]
    config: Option<PathBuf>,
    /// How data is printed
    #[arg(
        short,
        long,
        global = true,
        value_name = "FORMAT",
        default_value = "table",
        help_heading = "Global options"
    )]
    output: Format,
}

pub fn main() -> ExitCode {
    let error = match run(Arguments::parse()) {
        Ok(code) => return code,
        Err(error) => error,
    };
    // As after `| head`. The code is that of a program that SIGPIPE has ended.
    if error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|it| it.kind() == std::io::ErrorKind::BrokenPipe)
    {
        return ExitCode::from(141);
    }
    let message = error
        .downcast_ref::<tonic::Status>()
        .map_or_else(|| format!("{error:#}"), |status| status.message().into());
    support::note(&message);
    ExitCode::FAILURE
}

fn run(
    Arguments {
        verb,
        state,
        config,
        output,
    }: Arguments,
) -> Result<ExitCode> {
    // Without root, the daemon must enter its namespaces before there is a second thread.
    if let Verb::Daemon(settings) = verb {
        return verbs::daemon::run(*settings, state, config.as_deref()).map(|()| ExitCode::SUCCESS);
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(verb.run(&Shell::new(state, config, output)));
    // A thread may be waiting for standard input.
    runtime.shutdown_background();
    outcome
}
