//! `nacelle volume` lists and removes named volumes.

use anyhow::Result;

use crate::admin::api::{Empty, NamedVolume, VolumeName};
use crate::cli::support::table::Table;
use crate::cli::support::{Cli, units};

/// The verbs of `nacelle volume`.
#[derive(clap::Subcommand)]
pub enum Verb {
    /// Show the named volumes, with their sizes and the pods that have them
    #[command(visible_alias = "ls")]
    List,
    /// Delete volumes that no pod has, with their files
    Rm {
        #[arg(required = true)]
        names: Vec<String>,
    },
}

/// Runs one of the `volume` verbs.
pub async fn run(cli: &Cli, verb: Verb) -> Result<()> {
    let mut client = cli.connect().await?;
    match verb {
        Verb::List => {
            let volumes = client.list_volumes(Empty {}).await?.into_inner().volumes;
            cli.show(&volumes, || render(&volumes))?;
        }
        Verb::Rm { names } => {
            for name in names {
                client.remove_volume(VolumeName { name }).await?;
            }
        }
    }
    Ok(())
}

fn render(volumes: &[NamedVolume]) -> String {
    let mut table = Table::titled("NAME,SIZE,PODS,PATH");
    for volume in volumes {
        table.row([
            &volume.name,
            &units::bytes(volume.size),
            &volume.pods.join(","),
            &volume.path,
        ]);
    }
    table.render()
}
