//! `nacelle enter` runs a command in an app.

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::Result;

use crate::admin::api::Opening;
use crate::cli::support::{self, Cli, names, session};

/// The arguments of `nacelle enter`.
#[derive(clap::Args)]
pub struct Arguments {
    /// An app, or a pod that has one
    name: String,
    /// It gets a terminal if input and output are one here
    #[arg(trailing_var_arg = true, default_value = "sh")]
    command: Vec<String>,
}

/// Runs the command, and returns its exit code.
pub async fn run(cli: &Cli, arguments: Arguments) -> Result<ExitCode> {
    let mut client = cli.connect().await?;
    let pods = support::list_pods(&mut client, false).await?;
    let (_, app) = names::find_app(&pods, &arguments.name)?;

    let is_on_terminal = std::io::stdin().is_terminal() && std::io::stdout().is_terminal();
    let opening = Opening {
        app_id: app.id.clone(),
        command: arguments.command,
        stdin: true,
        terminal: session::terminal_if(is_on_terminal),
        ..Opening::default()
    };
    let ending = session::relay(&mut client, opening, &[]).await?;
    Ok(ending.into())
}
