//! `nacelle events`.

use anyhow::Result;

use crate::admin::api::{Empty, Event};
use crate::cli::support::{Shell, names, units};
use crate::support::text;

pub async fn run(shell: &Shell) -> Result<()> {
    let mut events = shell.connect().await?.watch(Empty {}).await?.into_inner();
    while let Some(event) = events.message().await? {
        shell.show_next(&event, || text::printable(&describe(&event)) + "\n")?;
    }
    Ok(())
}

fn describe(
    Event {
        at,
        change,
        pod_id,
        pod,
        app,
    }: &Event,
) -> String {
    let Some(app) = app else {
        return format!(
            "{}  {}  pod {pod} {change}",
            units::time(*at),
            names::short(pod_id)
        );
    };
    let how = match (change.as_str(), app.out_of_memory.as_str()) {
        ("stopped", "") => format!(" with {}", app.exit_code),
        ("stopped", whose) => format!(" with {}, out of the {whose}'s memory", app.exit_code),
        _ => String::new(),
    };
    format!(
        "{}  {}  app {pod}/{} {change}{how}",
        units::time(*at),
        names::short(&app.id),
        app.name
    )
}
