//! `nacelle rm` removes pods.

use anyhow::Result;

use super::stop::Targets;
use crate::admin::api::Removal;
use crate::cli::support::{self, Cli, note};

/// The arguments of `nacelle rm`.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    targets: Targets,
    /// Go on if the CNI plugins cannot take the pod off its network, and say what that leaves
    #[arg(long)]
    abandon_network: bool,
}

/// Removes the pods one by one, and stops at the first failure.
pub async fn run(cli: &Cli, arguments: Arguments) -> Result<()> {
    let mut client = cli.connect().await?;
    let pods = support::list_pods(&mut client, false).await?;

    for id in arguments.targets.ids(&pods)? {
        let removal = Removal {
            id,
            abandon_network: arguments.abandon_network,
        };
        let warnings = client.remove_pod(removal).await?.into_inner();
        for line in &warnings.lines {
            note(line);
        }
    }
    Ok(())
}
