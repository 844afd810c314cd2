//! `nacelle enter` runs a command in an app.

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::{Result, anyhow};

use crate::admin::api::Opening;
use crate::cli::support::{self, Cli, names, session};

/// The arguments of `nacelle enter`.
#[derive(clap::Args)]
pub struct Arguments {
    /// An app, or a pod for its default app
    name: String,
    /// Does nothing, since input is always passed on
    #[arg(short, long)]
    interactive: bool,
    /// Give it a terminal, even if there is none here
    #[arg(short, long)]
    tty: bool,
    /// Run it as this user of the image, and not as the app's
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// It gets a terminal if input and output are one here
    #[arg(trailing_var_arg = true, default_value = "sh")]
    command: Vec<String>,
}

/// Runs the command, and returns its exit code.
pub async fn run(cli: &Cli, arguments: Arguments) -> Result<ExitCode> {
    let mut client = cli.connect().await?;
    let pods = support::list_pods(&mut client, false).await?;
    let app = names::find_default_app(&pods, &arguments.name)?;

    let is_on_terminal = std::io::stdin().is_terminal() && std::io::stdout().is_terminal();
    let opening = Opening {
        app_id: app.id.clone(),
        command: arguments.command,
        stdin: true,
        user: arguments.user.unwrap_or_default(),
        terminal: session::terminal_if(is_on_terminal || arguments.tty),
        ..Opening::default()
    };
    match session::relay(&mut client, opening, &[]).await {
        Ok(ending) => Ok(ending.into()),
        Err(error) => Err(with_hint(error, &arguments.name)),
    }
}

/// Adds a pointer to `nacelle debug`, if the error is that the app lacks the program.
fn with_hint(error: anyhow::Error, name: &str) -> anyhow::Error {
    match error.downcast_ref::<tonic::Status>() {
        Some(status) if status.message().contains("executable file not found") => anyhow!(
            "{}\nfor a shell and tools from another image, use `nacelle debug {name} --image busybox`",
            status.message()
        ),
        _ => error,
    }
}
