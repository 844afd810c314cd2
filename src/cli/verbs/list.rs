//! `nacelle list`.

use anyhow::Result;

use crate::admin::api::Pod;
use crate::cli::support::table::Table;
use crate::cli::support::{Shell, names, units};

pub async fn run(shell: &Shell) -> Result<()> {
    let pods = shell.pods(false).await?;
    shell.show(&pods, || {
        let mut table = Table::titled("NAMESPACE,NAME,STATE,FLAVOUR,APPS,IP,AGE,ID");
        for pod in &pods {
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
                names::short(&pod.id),
            ]);
        }
        table.render()
    })
}

/// An app that has done its work, as an init container does, is not missed.
fn readiness(pod: &Pod) -> String {
    let mut apps = names::current(pod);
    apps.retain(|app| app.state != "exited" || app.exit_code != 0);
    format!(
        "{}/{}",
        apps.iter().filter(|app| app.state == "running").count(),
        apps.len()
    )
}
