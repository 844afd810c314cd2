//! `nacelle cp` copies files out of an app or into it.

use std::path::Path;

use anyhow::{Result, bail, ensure};

use crate::admin::api::CopyRequest;
use crate::cli::support::{self, Cli, names, note};

/// The arguments of `nacelle cp`.
#[derive(clap::Args)]
pub struct Arguments {
    /// APP:PATH, or a path on this machine. Begin that with ./ if it has a colon
    source: String,
    /// APP:PATH, or a path on this machine. If it is a directory, the copy goes into it
    destination: String,
}

/// Copies a file, or a directory with all that is in it.
pub async fn run(cli: &Cli, arguments: Arguments) -> Result<()> {
    let Arguments {
        source,
        destination,
    } = &arguments;
    let ((name, app_path), host_path, to_app) = match (in_app(source), in_app(destination)) {
        (Some(in_app), None) => (in_app, destination, false),
        (None, Some(in_app)) => (in_app, source, true),
        _ => bail!("exactly one of the two paths must be in an app, as in web/nginx:/etc/hosts"),
    };
    ensure!(
        host_path != "-",
        "cp does not use standard input or output; for a file named -, write ./-"
    );

    let mut client = cli.connect().await?;
    let pods = support::list_pods(&mut client, false).await?;
    let request = CopyRequest {
        app_id: names::find_default_app(&pods, name)?.id.clone(),
        app_path: format!("/{}", app_path.trim_start_matches('/')),
        host_path: support::path_for_daemon(Path::new(host_path))?,
        to_app,
    };
    let copied = client.copy(request).await?.into_inner();
    for path in &copied.skipped {
        note(&format!("left out {path}, which is not a file on a disk"));
    }
    cli.show(&copied, String::new)
}

/// Splits `APP:PATH`. Returns `None` for a path on this machine.
fn in_app(argument: &str) -> Option<(&str, &str)> {
    if argument.starts_with(['/', '.']) {
        return None;
    }
    argument.split_once(':')
}
