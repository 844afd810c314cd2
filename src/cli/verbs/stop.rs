//! `nacelle stop`.

use anyhow::Result;
use futures_util::future::try_join_all;

use crate::admin::api::{Pod, Stop};
use crate::cli::support::{self, Force, Shell, names};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    targets: Targets,
    #[command(flatten)]
    grace: Grace,
}

#[derive(clap::Args)]
pub struct Grace {
    /// How long an app has after its stop signal, before it is killed
    #[arg(short = 't', long = "timeout", default_value_t = 10)]
    pub seconds: u32,
}

#[derive(clap::Args)]
pub struct Targets {
    #[arg(required = true)]
    pods: Vec<String>,
    #[command(flatten)]
    force: Force,
}

impl Targets {
    /// All of them or an error, so that a mistake in one name leaves every pod alone.
    pub fn ids(&self, pods: &[Pod]) -> Result<Vec<String>> {
        let id = |name: &String| {
            names::pod(pods, name).and_then(|pod| {
                self.force
                    .allows(&pod.owner, &names::of_pod(pod))
                    .map(|()| pod.id.clone())
            })
        };
        self.pods.iter().map(id).collect()
    }
}

pub async fn run(shell: &Shell, Arguments { targets, grace }: Arguments) -> Result<()> {
    let mut client = shell.connect().await?;
    let ids = targets.ids(&support::list(&mut client, false).await?)?;
    try_join_all(ids.into_iter().map(async |id| {
        client
            .clone()
            .stop_pod(Stop {
                id,
                grace_seconds: grace.seconds,
            })
            .await
    }))
    .await?;
    Ok(())
}
