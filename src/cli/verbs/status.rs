//! `nacelle status` describes a pod and its apps, and says why any of them failed.

use std::collections::VecDeque;

use anyhow::Result;
use serde_json::json;

use crate::admin::api::{App, Pod, Usage};
use crate::cli::support::table::Table;
use crate::cli::support::{Cli, log, names, reasons, units};
use crate::support::text;

/// How many lines of a failed app's log are shown.
const LAST_LINES: usize = 10;

/// Describes the named pod, or the pod of the named app.
pub async fn run(cli: &Cli, name: &str) -> Result<()> {
    let list = cli.pods_and_setbacks(true).await?;
    let (pod, _) = names::find_pod_or_app(&list.pods, name)?;
    let why = reasons::of_pod(pod, &list.setbacks);
    let last_lines: Vec<_> = pod.apps.iter().map(last_lines).collect();

    let mut data = json!(pod);
    data["why"] = json!(why);
    for (index, app) in pod.apps.iter().enumerate() {
        data["apps"][index]["why"] = json!(reasons::of_app(app));
        data["apps"][index]["last_lines"] = json!(last_lines[index]);
    }
    cli.show(&data, || render(pod, &why, &last_lines))
}

fn render(pod: &Pod, why: &[String], last_lines: &[Vec<String>]) -> String {
    let mut sections = vec![describe_pod(pod, why)];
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

fn describe_pod(pod: &Pod, why: &[String]) -> String {
    let mut facts = Table::default();
    facts.fact("pod", names::of_pod(pod));
    facts.fact("state", &pod.state);
    for line in why.iter().flat_map(|reason| reason.lines()) {
        facts.fact("why", line);
    }
    if pod.state == reasons::PENDING {
        return facts.render();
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
    facts.fact("ports", describe_ports(pod));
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
    for line in reasons::of_app(app) {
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

fn describe_ports(pod: &Pod) -> String {
    let mut ports = Vec::new();
    for (index, port) in pod.ports.iter().enumerate() {
        ports.push(match pod.port_addresses.get(index).map(String::as_str) {
            None | Some("") => port.clone(),
            Some(address) if address.contains(':') => format!("[{address}]:{port}"),
            Some(address) => format!("{address}:{port}"),
        });
    }
    ports.join(", ")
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
