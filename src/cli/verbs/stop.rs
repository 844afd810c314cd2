//! `nacelle stop` stops pods.

use anyhow::Result;
use futures_util::future::try_join_all;

use super::running;
use crate::admin::api::Pod;
use crate::cli::support::{self, Cli, Force, names};

/// The arguments of `nacelle stop`.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    targets: Targets,
    #[command(flatten)]
    timeout: Timeout,
}

/// The flag for the time that a pod's apps get to stop.
#[derive(clap::Args)]
pub struct Timeout {
    /// How long an app has after its stop signal, before it is killed [default: 10, or the manifest's]
    #[arg(short = 't', long = "timeout")]
    pub seconds: Option<u32>,
}

/// The flag for the time that an app gets to stop.
#[derive(clap::Args)]
pub struct Grace {
    /// How long an app has after its stop signal, before it is killed
    #[arg(short = 't', long = "timeout", default_value_t = 10)]
    pub seconds: u32,
}

/// The arguments that choose the pods to act on.
#[derive(clap::Args)]
pub struct Targets {
    #[arg(required = true)]
    pods: Vec<String>,
    #[command(flatten)]
    force: Force,
}

impl Targets {
    /// Returns the IDs of all the named pods, or an error. A mistake in one name therefore leaves
    /// every pod alone.
    pub fn ids(&self, pods: &[Pod]) -> Result<Vec<String>> {
        let mut ids = Vec::new();
        for name in &self.pods {
            let pod = names::find_pod(pods, name)?;
            self.force.check(&pod.owner, &names::of_pod(pod))?;
            ids.push(pod.id.clone());
        }
        Ok(ids)
    }
}

/// Stops all the pods at the same time.
pub async fn run(cli: &Cli, arguments: Arguments) -> Result<()> {
    let mut client = cli.connect().await?;
    let pods = support::list_pods(&mut client, false).await?;
    let ids = arguments.targets.ids(&pods)?;

    let seconds = arguments.timeout.seconds;
    let stops = ids
        .into_iter()
        .map(async |id| running::stop_in_order(&mut client.clone(), &id, seconds).await);
    try_join_all(stops).await?;
    Ok(())
}
