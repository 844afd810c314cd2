//! `nacelle status` describes a pod and its apps, and says why any of them failed.

use std::collections::VecDeque;

use anyhow::Result;
use serde_json::json;

use crate::admin::api::{App, Pod, Usage};
use crate::cli::support::table::Table;
use crate::cli::support::{Cli, log, names, units};
use crate::support::text;

/// How many lines of a failed app's log are shown.
const LAST_LINES: usize = 10;

/// Describes the named pod, or the pod of the named app.
pub async fn run(cli: &Cli, name: &str) -> Result<()> {
    let pods = cli.pods(true).await?;
    let (pod, _) = names::find_pod_or_app(&pods, name)?;
    let last_lines: Vec<_> = pod.apps.iter().map(last_lines).collect();

    let mut data = json!(pod);
    for (index, lines) in last_lines.iter().enumerate() {
        data["apps"][index]["last_lines"] = json!(lines);
    }
    cli.show(&data, || render(pod, &last_lines))
}

fn render(pod: &Pod, last_lines: &[Vec<String>]) -> String {
    let mut sections = vec![describe_pod(pod)];
    for (app, lines) in pod.apps.iter().zip(last_lines) {
        sections.push(describe_app(app, lines));
    }
    sections.join("\n")
}

/// Describes an app's state, such as `running for 5m` or `exited with 137, 2s ago`.
pub fn state_of(app: &App) -> String {
    match app.state.as_str() {
        "running" => format!("running for {}", units::age(app.started_at)),
        "exited" => format!(
            "exited with {}, {} ago",
            app.exit_code,
            units::age(app.finished_at)
        ),
        other => other.into(),
    }
}

fn describe_pod(pod: &Pod) -> String {
    let mut facts = Table::default();
    facts.fact("pod", names::of_pod(pod));
    facts.fact("state", &pod.state);
    for line in pod.failure.lines() {
        facts.fact("why", line);
    }

    facts.fact("id", &pod.id);
    let age = units::age(pod.created_at);
    let made = format!("{age} ago, by {}, as {}", pod.owner, pod.flavour);
    facts.fact("made", made);
    facts.fact("unit", &pod.unit);
    facts.fact("cgroup", &pod.cgroup);
    if pod.supervisor_pid != 0 {
        let mut supervisor = format!("PID {}", pod.supervisor_pid);
        if pod.older_supervisor {
            supervisor += ", of an older build";
        }
        facts.fact("supervisor", supervisor);
    }

    if pod.host_network {
        facts.fact("network", "the host's");
    } else {
        facts.fact("network", pod.addresses.join(", "));
    }
    facts.fact("ports", pod.ports.join(", "));
    if let Some(usage) = &pod.usage {
        facts.fact("use", describe_usage(usage));
    }
    facts.render()
}

fn describe_app(app: &App, last_lines: &[String]) -> String {
    let mut facts = Table::default();
    if app.attempt == 0 {
        facts.fact("app", &app.name);
    } else {
        facts.fact("app", format!("{}, attempt {}", app.name, app.attempt));
    }
    facts.fact("state", state_of(app));
    facts.fact("why", describe_out_of_memory(app));
    for line in app.failure.lines() {
        facts.fact("why", line);
    }

    facts.fact("id", &app.id);
    facts.fact("image", &app.image);
    if app.pid != 0 {
        facts.fact("process", format!("PID {}", app.pid));
    }
    facts.fact("limits", describe_limits(app));
    if let Some(usage) = &app.usage {
        facts.fact("use", describe_usage(usage));
    }
    facts.fact("log", &app.log_path);

    let mut description = facts.render();
    for line in last_lines {
        description += &format!("  | {}\n", text::printable(line));
    }
    description
}

/// Says whose memory ran out. The text is empty if none did.
fn describe_out_of_memory(app: &App) -> String {
    match app.out_of_memory.as_str() {
        "app" => format!(
            "out of memory, at the app's own limit of {}",
            units::bytes(app.memory_limit)
        ),
        "pod" => "out of memory, at the pod's limit".into(),
        "node" => "out of memory on the node, within the app's and the pod's limits".into(),
        _ => String::new(),
    }
}

fn describe_limits(app: &App) -> String {
    let mut limits = Vec::new();
    if app.memory_limit != 0 {
        limits.push(format!("{} of memory", units::bytes(app.memory_limit)));
    }
    if app.millicpus != 0 {
        limits.push(format!("{} CPUs", app.millicpus as f64 / 1000.0));
    }
    limits.join(", ")
}

fn describe_usage(usage: &Usage) -> String {
    format!(
        "{} of memory, {:.1}s of CPU",
        units::bytes_of(usage.memory, usage.memory_limit),
        usage.cpu_nanoseconds as f64 / 1e9
    )
}

/// Returns the end of an app's log, if the app has failed. Errors are ignored, so that a log that
/// cannot be read does not hide the rest of the status.
fn last_lines(app: &App) -> Vec<String> {
    if app.exit_code == 0 {
        return Vec::new();
    }

    let mut reader = log::Reader::new(&app.log_path);
    let mut lines = VecDeque::new();
    while let Ok(Some(line)) = reader.next(true) {
        lines.push_back(String::from_utf8_lossy(&line.text).trim_end().to_owned());
        if lines.len() > LAST_LINES {
            lines.pop_front();
        }
    }
    lines.into()
}
