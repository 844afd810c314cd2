//! `nacelle events` prints what happens to pods and apps.

use std::time::UNIX_EPOCH;

use anyhow::Result;

use crate::admin::api::{Empty, Event, Replay};
use crate::cli::support::{Cli, names, units};
use crate::support::text;

/// The arguments of `nacelle events`.
#[derive(clap::Args)]
pub struct Arguments {
    /// Begin with what has happened since then, such as 10m or 2026-01-31T12:00:00Z
    #[arg(long, value_name = "TIME", value_parser = parse_since)]
    since: Option<i64>,
    /// End after what has happened already
    #[arg(long, requires = "since")]
    no_follow: bool,
}

fn parse_since(text: &str) -> Result<i64> {
    let since_epoch = units::parse_time(text)?.duration_since(UNIX_EPOCH)?;
    Ok(since_epoch.as_nanos().try_into().unwrap_or(i64::MAX))
}

/// Prints one line for each event, until the daemon ends the stream.
pub async fn run(cli: &Cli, arguments: Arguments) -> Result<()> {
    let mut client = cli.connect().await?;
    let follow = !arguments.no_follow;
    let mut events = match arguments.since {
        Some(since) => client
            .watch_since(Replay { since, follow })
            .await?
            .into_inner(),
        None => client.watch(Empty {}).await?.into_inner(),
    };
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
        } else if let Some(request) = &app.stop_request {
            line += &format!(", at the request of {}", request.by);
        }
    }
    line
}
