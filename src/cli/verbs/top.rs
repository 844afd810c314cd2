//! `nacelle top` shows what pods and apps use.

use std::collections::HashMap;
use std::io::IsTerminal;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use crate::admin::api::{Pod, Usage};
use crate::cli::support::table::Table;
use crate::cli::support::{self, Cli, Format, names, session, units};

/// The arguments of `nacelle top`.
#[derive(clap::Args)]
pub struct Arguments {
    /// Print one reading and exit, as it does when the output is no terminal
    #[arg(long)]
    once: bool,
    /// The time between readings
    #[arg(long, default_value = "2s", value_parser = humantime::parse_duration)]
    interval: Duration,
}

/// What a pod or an app used between two readings. Disk and network figures are per second.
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

/// Redraws the table after each interval, or prints it once. Rates need two readings, so even the
/// first table takes an interval.
pub async fn run(cli: &Cli, arguments: Arguments) -> Result<()> {
    let mut client = cli.connect().await?;
    let is_live = !arguments.once && std::io::stdout().is_terminal() && cli.format == Format::Table;

    let mut history = History::new();
    let pods = support::list_pods(&mut client, true).await?;
    record_readings(&pods, &mut history);

    loop {
        tokio::time::sleep(arguments.interval).await;
        let pods = support::list_pods(&mut client, true).await?;
        let rows = record_readings(&pods, &mut history);
        if !is_live {
            return cli.show(&rows, || render(&rows));
        }
        redraw(&rows)?;
    }
}

/// Draws as many rows as fit, each over the line that was there. Clearing the screen first would
/// flicker.
fn redraw(rows: &[Row]) -> Result<()> {
    const HOME: &str = "\x1b[H";
    const WRAP_OFF: &str = "\x1b[?7l";
    const WRAP_ON: &str = "\x1b[?7h";
    const WIPE_REST_OF_LINE: &str = "\x1b[K";
    const WIPE_REST_OF_SCREEN: &str = "\x1b[J";

    let terminal_rows = usize::try_from(session::terminal_size().rows)?;
    let height = terminal_rows.saturating_sub(1).max(2);
    let lines: String = render(rows)
        .lines()
        .take(height)
        .map(|line| format!("{line}{WIPE_REST_OF_LINE}\n"))
        .collect();
    support::print(&format!(
        "{HOME}{WRAP_OFF}{lines}{WIPE_REST_OF_SCREEN}{WRAP_ON}"
    ))
}

/// Replaces the history with the pods' readings, and returns their rows. The busiest pod is first,
/// and each pod is followed by its apps.
fn record_readings(pods: &[Pod], history: &mut History) -> Vec<Row> {
    let earlier = std::mem::take(history);
    let mut groups = Vec::new();

    for pod in pods {
        let Some(usage) = &pod.usage else {
            continue;
        };
        let row = next_row(earlier.get(&pod.id), usage, pod, None);
        history.insert(pod.id.clone(), (usage.clone(), row.clone()));
        let mut group = vec![row];

        for app in &pod.apps {
            if let Some(usage) = &app.usage {
                let row = next_row(earlier.get(&app.id), usage, pod, Some(&app.name));
                history.insert(app.id.clone(), (usage.clone(), row.clone()));
                group.push(row);
            }
        }
        groups.push(group);
    }

    groups.sort_by(|a, b| b[0].cpu_percent.total_cmp(&a[0].cpu_percent));
    groups.concat()
}

fn next_row(last: Option<&(Usage, Row)>, now: &Usage, pod: &Pod, app: Option<&str>) -> Row {
    match last {
        // The reading has not changed, since a guest may report less often than we ask.
        Some((before, row)) if before.at == now.at => row.clone(),
        Some((before, _)) => row_between(before, now, pod, app),
        None => row_between(now, now, pod, app),
    }
}

fn row_between(before: &Usage, now: &Usage, pod: &Pod, app: Option<&str>) -> Row {
    let elapsed = (now.at - before.at).unsigned_abs().max(1);
    let cpu = now.cpu_nanoseconds.saturating_sub(before.cpu_nanoseconds);
    let periods = now.cpu_periods.saturating_sub(before.cpu_periods);
    let throttled = now
        .throttled_periods
        .saturating_sub(before.throttled_periods);

    Row {
        pod: names::of_pod(pod),
        app: app.map(String::from),
        cpu_percent: 100.0 * cpu as f64 / elapsed as f64,
        throttled_percent: 100.0 * throttled as f64 / periods.max(1) as f64,
        memory: now.memory,
        memory_limit: now.memory_limit,
        pressure: now.pressure.clone(),
        disk_read: per_second(before.disk_read, now.disk_read, elapsed),
        disk_written: per_second(before.disk_written, now.disk_written, elapsed),
        received: per_second(before.received, now.received, elapsed),
        sent: per_second(before.sent, now.sent, elapsed),
    }
}

/// Returns how fast a counter grew.
fn per_second(before: u64, now: u64, nanoseconds: u64) -> u64 {
    let growth = u128::from(now.saturating_sub(before));
    let rate = growth * 1_000_000_000 / u128::from(nanoseconds);
    rate.try_into().unwrap_or(u64::MAX)
}

fn render(rows: &[Row]) -> String {
    let mut table = Table::titled(
        "POD AND APPS,CPU,THROTTLED,MEMORY,PSI CPU/MEM/IO,READ/s,WRITE/s,NET IN/s,NET OUT/s",
    );
    for row in rows {
        let name = match &row.app {
            Some(app) => format!("  {app}"),
            None => row.pod.clone(),
        };
        let pressure: Vec<_> = row
            .pressure
            .iter()
            .map(|share| format!("{share:.0}%"))
            .collect();
        // Only pods have network figures.
        let (received, sent) = match row.app {
            Some(_) => (String::new(), String::new()),
            None => (units::bytes(row.received), units::bytes(row.sent)),
        };

        table.row([
            name,
            format!("{:.1}%", row.cpu_percent),
            format!("{:.0}%", row.throttled_percent),
            units::bytes_of(row.memory, row.memory_limit),
            pressure.join("/"),
            units::bytes(row.disk_read),
            units::bytes(row.disk_written),
            received,
            sent,
        ]);
    }
    table.render()
}
