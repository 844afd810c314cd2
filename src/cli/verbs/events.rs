//! `nacelle events` prints what happens to pods and apps.

use anyhow::Result;

use crate::admin::api::{Empty, Event};
use crate::cli::support::{Cli, names, units};
use crate::support::text;

/// Prints one line for each event, until the daemon ends the stream.
pub async fn run(cli: &Cli) -> Result<()> {
    let mut events = cli.connect().await?.watch(Empty {}).await?.into_inner();
    while let Some(event) = events.message().await? {
        cli.show_next(&event, || text::printable(&describe(&event)) + "\n")?;
    }
    Ok(())
}

fn describe(event: &Event) -> String {
    let Event {
        at,
        change,
        pod_id,
        pod,
        app,
    } = event;
    let time = units::time(*at);
    let Some(app) = app else {
        return format!("{time}  {}  pod {pod} {change}", names::short_id(pod_id));
    };

    let id = names::short_id(&app.id);
    let mut line = format!("{time}  {id}  app {pod}/{} {change}", app.name);
    if change == "stopped" {
        line += &format!(" with {}", app.exit_code);
        if !app.out_of_memory.is_empty() {
            line += &format!(", out of the {}'s memory", app.out_of_memory);
        }
    }
    line
}
