//! `nacelle list` shows the pods.

use anyhow::{Result, bail};
use serde::Serialize;

use crate::admin::api::Pod;
use crate::cli::support::table::Table;
use crate::cli::support::{Cli, Format, names, print, reasons, units};

/// The arguments of `nacelle list`.
#[derive(clap::Args)]
pub struct Arguments {
    /// Show only this namespace's pods
    #[arg(short, long)]
    namespace: Option<String>,
    /// Show only the pods that have a reason
    #[arg(long)]
    failing: bool,
    /// Show only the pods with this name=PART, state=, owner=, flavour=, image=PART or label=KEY[=VALUE]; may be repeated
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = Filter::parse)]
    filter: Vec<Filter>,
    /// Print only the IDs
    #[arg(short, long)]
    quiet: bool,
    /// Does nothing, since stopped pods are always shown
    #[arg(short, long, hide = true)]
    all: bool,
}

#[derive(Clone)]
enum Filter {
    Name(String),
    State(String),
    Owner(String),
    Flavour(String),
    Image(String),
    Label(String),
}

impl Filter {
    fn parse(text: &str) -> Result<Self> {
        Ok(match text.split_once('=') {
            Some(("name", part)) => Self::Name(part.into()),
            Some(("state", state @ ("ready" | "stopped" | "failed" | reasons::PENDING))) => {
                Self::State(state.into())
            }
            Some(("state", _)) => bail!("a state is ready, stopped, failed or pending"),
            Some(("owner", owner @ ("kubelet" | "cli"))) => Self::Owner(owner.into()),
            Some(("owner", _)) => bail!("an owner is kubelet or cli"),
            Some(("flavour", flavour)) => Self::Flavour(flavour.into()),
            Some(("image", part)) => Self::Image(part.into()),
            Some(("label", label)) => Self::Label(label.into()),
            _ => bail!("it must begin with name=, state=, owner=, flavour=, image= or label="),
        })
    }

    fn matches(&self, pod: &Pod) -> bool {
        match self {
            Self::Name(part) => pod.name.contains(part),
            Self::State(state) => pod.state == *state,
            Self::Owner(owner) => pod.owner == *owner,
            Self::Flavour(flavour) => pod.flavour == *flavour,
            Self::Image(part) => pod.apps.iter().any(|app| app.image.contains(part)),
            Self::Label(label) => match label.split_once('=') {
                Some((key, value)) => pod.labels.get(key).is_some_and(|own| own == value),
                None => pod.labels.contains_key(label),
            },
        }
    }
}

#[derive(Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    pod: &'a Pod,
    restarts: u64,
    reason: String,
}

impl Arguments {
    fn selects(&self, row: &Row<'_>) -> bool {
        let pod = row.pod;
        if self.failing && row.reason.is_empty() {
            return false;
        }
        if self
            .namespace
            .as_ref()
            .is_some_and(|name| *name != pod.namespace)
        {
            return false;
        }
        self.filter.iter().all(|filter| filter.matches(pod))
    }
}

/// Prints one row for each pod. It works from the records if the daemon is down.
pub async fn run(cli: &Cli, arguments: Arguments) -> Result<()> {
    let list = cli.pods_and_setbacks(false).await?;
    let mut rows = Vec::new();
    for pod in &list.pods {
        let apps = names::current_apps(pod);
        let row = Row {
            pod,
            restarts: apps.iter().map(|app| u64::from(app.attempt)).sum(),
            reason: reasons::summary(pod, &list.setbacks),
        };
        if arguments.selects(&row) {
            rows.push(row);
        }
    }

    // A pending pod has no ID, which a script that asks for all pods would not expect.
    let is_filtered = arguments.failing || !arguments.filter.is_empty();
    if arguments.quiet || (cli.format == Format::Json && !is_filtered) {
        rows.retain(|row| row.pod.state != reasons::PENDING);
    }
    if arguments.quiet {
        return print(&String::from_iter(
            rows.iter().map(|row| row.pod.id.clone() + "\n"),
        ));
    }
    cli.show(&rows, || render(&rows))
}

fn render(rows: &[Row<'_>]) -> String {
    let mut table = Table::titled("NAMESPACE,NAME,STATE,FLAVOUR,APPS,IP,AGE,ID,RESTARTS,REASON");
    for row in rows {
        let pod = row.pod;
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
            &row.restarts.to_string(),
            &row.reason,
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
