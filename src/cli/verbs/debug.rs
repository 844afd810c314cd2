//! `nacelle debug` runs a shell from another image beside an app.

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use futures_util::{StreamExt, stream};
use serde_json::json;

use super::image::pull;
use crate::admin::api::{Empty, Id, ImageName, Input, NewDebugger, Opening, input, output};
use crate::cli::support::session::{self, Ending};
use crate::cli::support::{self, Cli, Client, Format, names, note};

/// The most output that `-o json` collects.
const MAX_COLLECTED: usize = 16 << 20;

/// The arguments of `nacelle debug`.
#[derive(clap::Args)]
pub struct Arguments {
    /// A running app, or a pod for its default app
    name: String,
    /// The image with the tools. It is pulled if it is not here
    #[arg(long, default_value = "busybox")]
    image: String,
    /// Give the shell all capabilities and devices
    #[arg(long)]
    privileged: bool,
    /// [default: the image's]
    #[arg(trailing_var_arg = true)]
    command: Vec<String>,
}

/// Runs the command in a new app, removes that, and returns its exit code.
pub async fn run(cli: &Cli, arguments: Arguments) -> Result<ExitCode> {
    let mut client = cli.connect().await?;
    let pods = support::list_pods(&mut client, false).await?;
    let target = names::find_default_app(&pods, &arguments.name)?;
    ensure!(
        target.state == "running",
        "the app {} is not running; `nacelle cp` can still copy its files",
        target.name
    );

    let name = arguments.image.clone();
    if client.list_images(ImageName { name }).await.is_err() {
        pull::with_progress(&mut client, &arguments.image).await?;
    }

    let is_on_terminal = std::io::stdin().is_terminal() && std::io::stdout().is_terminal();
    let terminal = is_on_terminal && cli.format == Format::Table;
    let asked = NewDebugger {
        target_id: target.id.clone(),
        image: arguments.image,
        command: arguments.command,
        terminal,
        privileged: arguments.privileged,
    };
    let debugger = client.add_debugger(asked).await?.into_inner();
    if terminal {
        note(&format!(
            "the files of {} are in $TARGET, which is {}",
            target.name, debugger.target_root
        ));
    }

    let opening = Opening {
        app_id: debugger.id.clone(),
        start: true,
        stdin: true,
        terminal: session::terminal_if(terminal),
        remove_after: true,
        ..Opening::default()
    };
    let ending = match cli.format {
        Format::Table => session::relay(&mut client, opening, &[]).await,
        Format::Json => print_as_json(&mut client, opening).await,
    };

    // The daemon removes the app in any case. This call only waits for that.
    let _ = client.remove_app(Id { id: debugger.id }).await;
    Ok(ending?.into())
}

/// Runs the session with no input, and prints its output and exit code as one object.
async fn print_as_json(client: &mut Client, opening: Opening) -> Result<Ending> {
    let kinds = [
        input::Kind::Open(opening),
        input::Kind::CloseStdin(Empty {}),
    ];
    let inputs = stream::iter(kinds.map(|kind| Input { kind: Some(kind) }));
    let session = client.connect(inputs.chain(stream::pending())).await?;
    let mut outputs = session.into_inner();

    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    while let Some(output) = outputs.message().await? {
        match output.kind {
            Some(output::Kind::Stdout(bytes)) => stdout.extend(bytes),
            Some(output::Kind::Stderr(bytes)) => stderr.extend(bytes),
            Some(output::Kind::ExitCode(exit_code)) => {
                support::print_json(&json!({
                    "exit_code": exit_code,
                    "stdout": String::from_utf8_lossy(&stdout),
                    "stderr": String::from_utf8_lossy(&stderr),
                }))?;
                return Ok(Ending::Exited(exit_code));
            }
            None => {}
        }
        ensure!(
            stdout.len() + stderr.len() <= MAX_COLLECTED,
            "the command has printed more than {} MiB; run it without -o json",
            MAX_COLLECTED >> 20
        );
    }
    bail!("the session ended before the command did")
}
