//! `nacelle list` shows the pods.

use anyhow::Result;

use crate::admin::api::Pod;
use crate::cli::support::table::Table;
use crate::cli::support::{Cli, names, units};

/// Prints one row for each pod. It works from the records if the daemon is down.
pub async fn run(cli: &Cli) -> Result<()> {
    let pods = cli.pods(false).await?;
    cli.show(&pods, || render(&pods))
}

fn render(pods: &[Pod]) -> String {
    let mut table = Table::titled("NAMESPACE,NAME,STATE,FLAVOUR,APPS,IP,AGE,ID");
    for pod in pods {
        let address = if pod.host_network {
            "host"
        } else {
            pod.addresses.first().map_or("", String::as_str)
        };
        table.row([
            &pod.namespace,
            &pod.name,
            &pod.state,
            &pod.flavour,
            &readiness(pod),
            address,
            &units::age(pod.created_at),
            names::short_id(&pod.id),
        ]);
    }
    table.render()
}

/// Returns how many of the apps are running, such as `1/2`. An app that has exited with success, as
/// an init container does, is not counted.
fn readiness(pod: &Pod) -> String {
    let mut apps = names::current_apps(pod);
    apps.retain(|app| app.state != "exited" || app.exit_code != 0);

    let running = apps.iter().filter(|app| app.state == "running").count();
    format!("{running}/{}", apps.len())
}
