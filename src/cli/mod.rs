//! The command line. `verbs` has one file for each verb, and `support` has what they share.

mod support;
mod verbs;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use self::support::{Cli, Format};
use self::verbs::Verb;
use crate::image::unpacker;
use crate::support::text;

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

/// The exit code after a mistake in the arguments, as clap has it.
const USAGE_CODE: u8 = 2;
/// The exit code of a program that SIGPIPE has ended.
const BROKEN_PIPE_CODE: u8 = 141;

/// Runs the verb that the process's arguments name, and prints its error if it fails.
pub fn main() -> ExitCode {
    // This is not one of clap's verbs, since only the daemon uses it and it must start quickly.
    if let [_, verb, target, expected] = &Vec::from_iter(std::env::args_os())[..]
        && verb == unpacker::VERB
    {
        return unpacker::main(target.as_ref(), &expected.to_string_lossy());
    }

    verbs::completion::answer_if_asked();
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => return report_usage(&error),
    };
    match run(arguments) {
        Ok(code) => code,
        Err(error) => report_failure(&error),
    }
}

fn run(arguments: Arguments) -> Result<ExitCode> {
    let Arguments {
        verb,
        state,
        config,
        output,
    } = arguments;

    // The daemon makes its own runtime. Without root, it must enter its namespaces before there is
    // a second thread.
    if let Verb::Daemon(settings) = verb {
        verbs::daemon::run(*settings, state, config.as_deref())?;
        return Ok(ExitCode::SUCCESS);
    }
    let cli = Cli::new(state, config, output);
    if let Verb::Purge(arguments) = &verb {
        verbs::purge::run(&cli, arguments)?;
        return Ok(ExitCode::SUCCESS);
    }

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(verb.run(&cli));

    // Do not wait for the runtime's threads, since one may be blocked on standard input.
    runtime.shutdown_background();
    outcome
}

/// Prints clap's help or its error, and returns the exit code for it. An error quotes arguments,
/// which a script may have taken from a pod.
fn report_usage(error: &clap::Error) -> ExitCode {
    let is_plain = std::env::args_os()
        .all(|argument| !argument.to_string_lossy().contains(text::needs_escape));
    if is_plain || !error.use_stderr() {
        error.exit();
    }
    support::note(&error.to_string());
    ExitCode::from(USAGE_CODE)
}

/// Prints the error, and returns the exit code for it.
fn report_failure(error: &anyhow::Error) -> ExitCode {
    // A reader that leaves early, as `| head` does, needs no message.
    if let Some(cause) = error.downcast_ref::<std::io::Error>()
        && cause.kind() == std::io::ErrorKind::BrokenPipe
    {
        return ExitCode::from(BROKEN_PIPE_CODE);
    }

    match error.downcast_ref::<tonic::Status>() {
        // A status that the daemon has sent has no source, and one from the connection does.
        Some(status) if std::error::Error::source(status).is_some() => {
            support::note("the daemon has stopped or restarted; pods keep running");
        }
        Some(status) => support::note(status.message()),
        None => support::note(&format!("{error:#}")),
    }
    ExitCode::FAILURE
}
