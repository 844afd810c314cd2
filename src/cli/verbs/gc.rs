//! `nacelle gc`. kubelet collects its own pods.

use anyhow::Result;

use crate::admin::api::{Pod, Removal};
use crate::cli::support::{self, Shell, names};

#[derive(clap::Args)]
pub struct Arguments {
    /// Only say what would be removed
    #[arg(long)]
    pub dry_run: bool,
}

impl Arguments {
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

pub async fn run(shell: &Shell, arguments: Arguments) -> Result<()> {
    let mut client = shell.connect().await?;
    let mut pods = support::list(&mut client, false).await?;
    pods.retain(|pod| pod.owner == "cli" && has_finished(pod));
    for pod in pods.iter().filter(|_| !arguments.dry_run) {
        client
            .remove_pod(Removal {
                id: pod.id.clone(),
                abandon_network: false,
            })
            .await?;
    }
    shell.show(&pods, || arguments.report(pods.iter().map(names::of_pod)))
}

/// An empty pod is waiting for its apps.
fn has_finished(pod: &Pod) -> bool {
    pod.state != "ready"
        || (!pod.apps.is_empty() && pod.apps.iter().all(|app| app.state == "exited"))
}
