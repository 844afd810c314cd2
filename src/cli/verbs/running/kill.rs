//! `nacelle kill` sends a signal to apps.

use anyhow::{Result, ensure};

use crate::admin::api::Signal;
use crate::cli::support::{self, Cli, Force, names};

/// The arguments of `nacelle kill`.
#[derive(clap::Args)]
pub struct Arguments {
    /// Apps, or pods for all of their running apps
    #[arg(required = true)]
    names: Vec<String>,
    /// Such as HUP, SIGHUP or 1
    #[arg(short, long, default_value = "KILL")]
    signal: String,
    #[command(flatten)]
    force: Force,
}

/// Signals the first process of each app. A mistake in one name leaves every app alone.
pub async fn run(cli: &Cli, arguments: Arguments) -> Result<()> {
    let mut client = cli.connect().await?;
    let pods = support::list_pods(&mut client, false).await?;

    let mut ids = Vec::new();
    for name in &arguments.names {
        let (pod, named_app) = names::find_pod_or_app(&pods, name)?;
        let mut apps = match named_app {
            Some(app) => vec![app],
            None => pod.apps.iter().collect(),
        };
        apps.retain(|app| app.state == "running");
        ensure!(!apps.is_empty(), "{name} is not running");
        for app in apps {
            arguments
                .force
                .check(&app.owner, &names::of_app(pod, app))?;
            ids.push(app.id.clone());
        }
    }

    for (index, id) in ids.into_iter().enumerate() {
        let signal = arguments.signal.clone();
        match client.signal_app(Signal { id, signal }).await {
            // It may have ended with an app that was signalled before it.
            Err(status) if index > 0 && has_ended(&status) => {}
            answer => drop(answer?),
        }
    }
    Ok(())
}

fn has_ended(status: &tonic::Status) -> bool {
    matches!(
        status.code(),
        tonic::Code::NotFound | tonic::Code::FailedPrecondition
    )
}
