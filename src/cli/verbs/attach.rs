//! `nacelle attach` joins an app's own input and output.

use std::process::ExitCode;

use anyhow::Result;

use crate::admin::api::Opening;
use crate::cli::support::session::{self, DetachKeys};
use crate::cli::support::{self, Cli, names};

/// The arguments of `nacelle attach`.
#[derive(clap::Args)]
pub struct Arguments {
    /// An app, or a pod that has one
    name: String,
    /// Only watch, even if the app takes input
    #[arg(long)]
    no_stdin: bool,
    #[command(flatten)]
    detach: DetachKeys,
}

/// Returns the app's exit code, or success if the user detaches.
pub async fn run(cli: &Cli, arguments: Arguments) -> Result<ExitCode> {
    let mut client = cli.connect().await?;
    let pods = support::list_pods(&mut client, false).await?;
    let (pod, app) = names::find_app(&pods, &arguments.name)?;

    let opening = Opening {
        app_id: app.id.clone(),
        stdin: app.stdin && !arguments.no_stdin,
        terminal: session::terminal_if(app.terminal),
        ..Opening::default()
    };
    let ending =
        session::relay_app(cli, &mut client, &pod.id, opening, &arguments.detach.keys).await?;
    Ok(ending.into())
}
