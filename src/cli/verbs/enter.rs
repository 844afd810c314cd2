//! `nacelle enter`.

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::Result;

use crate::admin::api::Opening;
use crate::cli::support::{self, Shell, names, session};

#[derive(clap::Args)]
pub struct Arguments {
    /// An app, or a pod that has one
    name: String,
    /// It gets a terminal if input and output are one here
    #[arg(trailing_var_arg = true, default_value = "sh")]
    command: Vec<String>,
}

pub async fn run(shell: &Shell, Arguments { name, command }: Arguments) -> Result<ExitCode> {
    let mut client = shell.connect().await?;
    let app_id = names::app(&support::list(&mut client, false).await?, &name)?
        .1
        .id
        .clone();
    let terminal = (std::io::stdin().is_terminal() && std::io::stdout().is_terminal())
        .then(session::terminal_size);
    Ok(session::converse(
        &mut client,
        Opening {
            app_id,
            command,
            start: false,
            stdin: true,
            terminal,
        },
        &[],
    )
    .await?
    .into())
}
