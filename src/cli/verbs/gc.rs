//! `nacelle gc` removes the CLI's finished pods. kubelet collects its own.

use anyhow::Result;

use super::running;
use crate::admin::api::{Pod, Removal};
use crate::cli::support::{self, Cli, names, note};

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
    let mut pods = Vec::new();
    for pod in support::list_pods(&mut client, false).await? {
        if pod.owner != "cli" || !has_finished(&pod) {
            continue;
        }
        // A pod that has a keeper is only between two attempts.
        if pod.state != "ready" || !running::has_keeper(&mut client, &pod.id).await {
            pods.push(pod);
        }
    }

    if !arguments.dry_run {
        for pod in &pods {
            let removal = Removal {
                id: pod.id.clone(),
                abandon_network: false,
            };
            running::unless_gone(client.remove_pod(removal).await)?;
        }
    }
    if arguments.dry_run && !pods.is_empty() {
        note("a pod's emptyDirs and its images' VOLUMEs go with it; `nacelle df` has their sizes");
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
