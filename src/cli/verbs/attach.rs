//! `nacelle attach`.

use std::process::ExitCode;

use anyhow::Result;

use crate::admin::api::Opening;
use crate::cli::support::session::{self, DetachKeys};
use crate::cli::support::{self, Shell, names};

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

pub async fn run(
    shell: &Shell,
    Arguments {
        name,
        no_stdin,
        detach,
    }: Arguments,
) -> Result<ExitCode> {
    let mut client = shell.connect().await?;
    let pods = support::list(&mut client, false).await?;
    let (_, app) = names::app(&pods, &name)?;
    let opening = Opening {
        app_id: app.id.clone(),
        stdin: app.stdin && !no_stdin,
        terminal: app.terminal.then(session::terminal_size),
        ..Opening::default()
    };
    Ok(session::converse(&mut client, opening, &detach.keys)
        .await?
        .into())
}
