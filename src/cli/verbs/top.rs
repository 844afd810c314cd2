//! `nacelle top`.

use std::collections::HashMap;
use std::io::IsTerminal;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use crate::admin::api::{Pod, Usage};
use crate::cli::support::table::Table;
use crate::cli::support::{self, Format, Shell, names, session, units};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print one reading and exit, as it does when the output is no terminal
    #[arg(long)]
    once: bool,
    /// The time between readings
    #[arg(long, default_value = "2s", value_parser = humantime::parse_duration)]
    interval: Duration,
}

/// Rates are per second.
#[derive(Clone, Serialize)]
struct Row {
    pod: String,
    app: Option<String>,
    cpu_percent: f64,
    throttled_percent: f64,
    memory: u64,
    memory_limit: u64,
    pressure: Vec<f64>,
    disk_read: u64,
    disk_written: u64,
    received: u64,
    sent: u64,
}

/// The last reading of each pod and app, by ID, and the row made of it.
type History = HashMap<String, (Usage, Row)>;

pub async fn run(shell: &Shell, Arguments { once, interval }: Arguments) -> Result<()> {
    let (mut client, mut history) = (shell.connect().await?, History::new());
    let is_live = !once && std::io::stdout().is_terminal() && shell.format == Format::Table;
    rows(&support::list(&mut client, true).await?, &mut history);
    loop {
        tokio::time::sleep(interval).await;
        let rows = rows(&support::list(&mut client, true).await?, &mut history);
        if !is_live {
            return shell.show(&rows, || render(&rows));
        }
        let height = usize::try_from(session::terminal_size().rows)?
            .saturating_sub(1)
            .max(2);
        // Home and no wrapping, each line over the last, and the rest wiped: clearing first would flicker.
        let lines: String = render(&rows)
            .lines()
            .take(height)
            .map(|line| format!("{line}\x1b[K\n"))
            .collect();
        support::print(&format!("\x1b[H\x1b[?7l{lines}\x1b[J\x1b[?7h"))?;
    }
}

/// The busiest pod first, each followed by its apps.
fn rows(pods: &[Pod], history: &mut History) -> Vec<Row> {
    let earlier = std::mem::take(history);
    let mut row = |id: &String, pod: &Pod, app: Option<&String>, now: &Option<Usage>| {
        let now = now.as_ref()?;
        let row = match earlier.get(id) {
            // A guest reports less often than we may ask.
            Some((before, row)) if before.at == now.at => row.clone(),
            known => between(
                known.map_or(now, |(before, _)| before),
                now,
                names::of_pod(pod),
                app.cloned(),
            ),
        };
        history.insert(id.clone(), (now.clone(), row.clone()));
        Some(row)
    };
    let mut group = |pod: &Pod| {
        let first = row(&pod.id, pod, None, &pod.usage)?;
        Some(
            [first]
                .into_iter()
                .chain(
                    pod.apps
                        .iter()
                        .filter_map(|app| row(&app.id, pod, Some(&app.name), &app.usage)),
                )
                .collect::<Vec<_>>(),
        )
    };
    let mut groups: Vec<_> = pods.iter().filter_map(&mut group).collect();
    groups.sort_by(|a, b| b[0].cpu_percent.total_cmp(&a[0].cpu_percent));
    groups.concat()
}

fn between(before: &Usage, now: &Usage, pod: String, app: Option<String>) -> Row {
    let nanoseconds = (now.at - before.at).unsigned_abs().max(1);
    let growth = |pick: fn(&Usage) -> u64| pick(now).saturating_sub(pick(before));
    let rate = |pick| {
        (u128::from(growth(pick)) * 1_000_000_000 / u128::from(nanoseconds))
            .try_into()
            .unwrap_or(u64::MAX)
    };
    Row {
        pod,
        app,
        cpu_percent: 100.0 * growth(|it| it.cpu_nanoseconds) as f64 / nanoseconds as f64,
        throttled_percent: 100.0 * growth(|it| it.throttled_periods) as f64
            / growth(|it| it.cpu_periods).max(1) as f64,
        memory: now.memory,
        memory_limit: now.memory_limit,
        pressure: now.pressure.clone(),
        disk_read: rate(|it| it.disk_read),
        disk_written: rate(|it| it.disk_written),
        received: rate(|it| it.received),
        sent: rate(|it| it.sent),
    }
}

fn render(rows: &[Row]) -> String {
    let mut table = Table::titled(
        "POD AND APPS,CPU,THROTTLED,MEMORY,PSI CPU/MEM/IO,READ/s,WRITE/s,NET IN/s,NET OUT/s",
    );
    for row in rows {
        let traffic = |bytes| {
            if row.app.is_some() {
                String::new()
            } else {
                units::bytes(bytes)
            }
        };
        table.row([
            row.app
                .as_ref()
                .map_or_else(|| row.pod.clone(), |app| format!("  {app}")),
            format!("{:.1}%", row.cpu_percent),
            format!("{:.0}%", row.throttled_percent),
            units::bytes_of(row.memory, row.memory_limit),
            row.pressure
                .iter()
                .map(|share| format!("{share:.0}%"))
                .collect::<Vec<_>>()
                .join("/"),
            units::bytes(row.disk_read),
            units::bytes(row.disk_written),
            traffic(row.received),
            traffic(row.sent),
        ]);
    }
    table.render()
}
