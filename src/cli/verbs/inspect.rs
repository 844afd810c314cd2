//! `nacelle inspect` prints the daemon's record of a pod or an app.

use anyhow::Result;

use crate::admin::api::Id;
use crate::cli::support::{self, Cli, names};

/// Prints JSON, whatever `--output` says.
pub async fn run(cli: &Cli, name: &str) -> Result<()> {
    let mut client = cli.connect().await?;
    let pods = support::list_pods(&mut client, false).await?;
    let id = match names::find_pod_or_app(&pods, name)? {
        (_, Some(app)) => app.id.clone(),
        (pod, None) => pod.id.clone(),
    };

    let json = client.inspect(Id { id }).await?.into_inner();
    support::print_json(&json.text.parse::<serde_json::Value>()?)
}
