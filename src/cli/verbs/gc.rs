//! `nacelle gc` removes the CLI's finished pods. kubelet collects its own.

use anyhow::Result;

use crate::admin::api::{Pod, Removal};
use crate::cli::support::{self, Cli, names};

/// The arguments of `nacelle gc`.
#[derive(clap::Args)]
pub struct Arguments {
    /// Only say what would be removed
    #[arg(long)]
    pub dry_run: bool,
}

impl Arguments {
    /// Returns a line for each name, which says that it was removed or that it would be.
    pub fn report(&self, names: impl Iterator<Item = String>) -> String {
        let verb = if self.dry_run {
            "would remove"
        } else {
            "removed"
        };
        names
            .map(|name| format!("{verb} {}\n", crate::support::text::printable(&name)))
            .collect()
    }
}

/// Removes the finished pods, and prints their names.
pub async fn run(cli: &Cli, arguments: Arguments) -> Result<()> {
    let mut client = cli.connect().await?;
    let mut pods = support::list_pods(&mut client, false).await?;
    pods.retain(|pod| pod.owner == "cli" && has_finished(pod));

    if !arguments.dry_run {
        for pod in &pods {
            let removal = Removal {
                id: pod.id.clone(),
                abandon_network: false,
            };
            client.remove_pod(removal).await?;
        }
    }
    cli.show(&pods, || arguments.report(pods.iter().map(names::of_pod)))
}

fn has_finished(pod: &Pod) -> bool {
    if pod.state != "ready" {
        return true;
    }
    // An empty pod has not finished, since it is waiting for its apps.
    !pod.apps.is_empty() && pod.apps.iter().all(|app| app.state == "exited")
}
