//! `nacelle rm`.

use anyhow::Result;

use super::stop::Targets;
use crate::admin::api::Removal;
use crate::cli::support::{self, Shell, note};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    targets: Targets,
    /// Go on if the CNI plugins cannot take the pod off its network, and say what that leaves
    #[arg(long)]
    abandon_network: bool,
}

pub async fn run(
    shell: &Shell,
    Arguments {
        targets,
        abandon_network,
    }: Arguments,
) -> Result<()> {
    let mut client = shell.connect().await?;
    for id in targets.ids(&support::list(&mut client, false).await?)? {
        client
            .remove_pod(Removal {
                id,
                abandon_network,
            })
            .await?
            .into_inner()
            .lines
            .iter()
            .for_each(|line| note(line));
    }
    Ok(())
}
