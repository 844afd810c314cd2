//! `nacelle status`.

use std::collections::VecDeque;

use anyhow::Result;
use serde_json::json;

use crate::admin::api::{App, Pod, Usage};
use crate::cli::support::table::Table;
use crate::cli::support::{Shell, log, names, units};
use crate::support::text;

const LAST_LINES: usize = 10;

pub async fn run(shell: &Shell, name: &str) -> Result<()> {
    let pods = shell.pods(true).await?;
    let (pod, _) = names::pod_or_app(&pods, name)?;
    let last_lines: Vec<_> = pod.apps.iter().map(last_lines).collect();
    let mut data = json!(pod);
    for (place, lines) in last_lines.iter().enumerate() {
        data["apps"][place]["last_lines"] = json!(lines);
    }
    let apps = pod
        .apps
        .iter()
        .zip(&last_lines)
        .map(|(app, lines)| describe_app(app, lines));
    shell.show(&data, || {
        [describe_pod(pod)]
            .into_iter()
            .chain(apps)
            .collect::<Vec<_>>()
            .join("\n")
    })
}

/// Such as `running for 5m`, or `exited with 137, 2s ago`.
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
    pod.failure.lines().for_each(|line| facts.fact("why", line));
    facts.fact("id", &pod.id);
    facts.fact(
        "made",
        format!(
            "{} ago, by {}, as {}",
            units::age(pod.created_at),
            pod.owner,
            pod.flavour
        ),
    );
    facts.fact("unit", &pod.unit);
    facts.fact("cgroup", &pod.cgroup);
    let older = if pod.older_supervisor {
        ", of an older build"
    } else {
        ""
    };
    facts.fact(
        "supervisor",
        if pod.supervisor_pid == 0 {
            String::new()
        } else {
            format!("PID {}{older}", pod.supervisor_pid)
        },
    );
    facts.fact(
        "network",
        if pod.host_network {
            "the host's".into()
        } else {
            pod.addresses.join(", ")
        },
    );
    facts.fact("ports", pod.ports.join(", "));
    facts.fact(
        "use",
        pod.usage.as_ref().map(describe_usage).unwrap_or_default(),
    );
    facts.render()
}

fn describe_app(app: &App, last_lines: &[String]) -> String {
    let mut facts = Table::default();
    facts.fact(
        "app",
        if app.attempt == 0 {
            app.name.clone()
        } else {
            format!("{}, attempt {}", app.name, app.attempt)
        },
    );
    facts.fact("state", state_of(app));
    let ran_out = match app.out_of_memory.as_str() {
        "app" => format!(
            "out of memory, at the app's own limit of {}",
            units::bytes(app.memory_limit)
        ),
        "pod" => "out of memory, at the pod's limit".into(),
        "node" => "out of memory on the node, within the app's and the pod's limits".into(),
        _ => String::new(),
    };
    ran_out
        .lines()
        .chain(app.failure.lines())
        .for_each(|line| facts.fact("why", line));
    facts.fact("id", &app.id);
    facts.fact("image", &app.image);
    facts.fact(
        "process",
        if app.pid == 0 {
            String::new()
        } else {
            format!("PID {}", app.pid)
        },
    );
    let memory =
        (app.memory_limit != 0).then(|| format!("{} of memory", units::bytes(app.memory_limit)));
    let cpus = (app.millicpus != 0).then(|| format!("{} CPUs", app.millicpus as f64 / 1000.0));
    facts.fact(
        "limits",
        memory
            .into_iter()
            .chain(cpus)
            .collect::<Vec<_>>()
            .join(", "),
    );
    facts.fact(
        "use",
        app.usage.as_ref().map(describe_usage).unwrap_or_default(),
    );
    facts.fact("log", &app.log_path);
    last_lines.iter().fold(facts.render(), |all, line| {
        format!("{all}  | {}\n", text::printable(line))
    })
}

fn describe_usage(usage: &Usage) -> String {
    format!(
        "{} of memory, {:.1}s of CPU",
        units::bytes_of(usage.memory, usage.memory_limit),
        usage.cpu_nanoseconds as f64 / 1e9
    )
}

/// Of an app that has failed. A log that cannot be read must not hide the rest.
fn last_lines(app: &App) -> Vec<String> {
    let (mut reader, mut lines) = (log::Reader::new(&app.log_path), VecDeque::new());
    while app.exit_code != 0
        && let Ok(Some(line)) = reader.next(true)
    {
        lines.push_back(String::from_utf8_lossy(&line.text).trim_end().to_owned());
        lines.drain(..lines.len().saturating_sub(LAST_LINES));
    }
    lines.into()
}
