//! `nacelle rm` removes pods.

use anyhow::Result;

use crate::admin::api::{Pod, Removal};
use crate::cli::support::{self, Cli, Force, names, note};

/// The arguments of `nacelle rm`.
#[derive(clap::Args)]
pub struct Arguments {
    #[arg(required_unless_present = "all", conflicts_with = "all")]
    pods: Vec<String>,
    /// Remove all of the command line's pods, and with --force kubelet's too
    #[arg(short, long)]
    all: bool,
    #[command(flatten)]
    force: Force,
    /// Go on if the CNI plugins cannot take the pod off its network, and say what that leaves
    #[arg(long)]
    abandon_network: bool,
}

impl Arguments {
    /// Returns the pods to remove. A mistake in one name leaves every pod alone.
    fn choose<'a>(&self, pods: &'a [Pod]) -> Result<Vec<&'a Pod>> {
        let check = |pod: &Pod| self.force.check(&pod.owner, &names::of_pod(pod));
        if self.all {
            return Ok(pods.iter().filter(|pod| check(pod).is_ok()).collect());
        }

        let mut chosen = Vec::new();
        for name in &self.pods {
            let pod = names::find_pod(pods, name)?;
            check(pod)?;
            chosen.push(pod);
        }
        Ok(chosen)
    }
}

/// Removes the pods one by one, and stops at the first failure.
pub async fn run(cli: &Cli, arguments: Arguments) -> Result<()> {
    let mut client = cli.connect().await?;
    let pods = support::list_pods(&mut client, false).await?;

    for pod in arguments.choose(&pods)? {
        let removal = Removal {
            id: pod.id.clone(),
            abandon_network: arguments.abandon_network,
        };
        let warnings = client.remove_pod(removal).await?.into_inner();
        for line in &warnings.lines {
            note(line);
        }
    }
    Ok(())
}
