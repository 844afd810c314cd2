//! Pods and apps, as the admin API describes them. The CLI makes the same from the records when the daemon is down.

use protocol::Limit;

use super::api;
use crate::pod::metrics::Totals;
use crate::pod::{App, Change, Event, Pod, Pods};
use crate::support::disk;

/// Reads files, so it blocks.
pub fn live_pod(pods: &Pods, pod: &Pod, with_usage: bool) -> api::Pod {
    api::Pod {
        older_supervisor: pod
            .supervisor_pid()
            .is_some_and(|pid| pods.launcher.is_older(pid)),
        ..self::pod(pod, with_usage)
    }
}

pub fn pod(pod: &Pod, with_usage: bool) -> api::Pod {
    let (config, mut apps) = (&pod.config, pod.apps());
    apps.sort_by_key(|app| app.record.created_at);
    let state = if pod.is_ready() {
        "ready"
    } else if pod.was_stopped() {
        "stopped"
    } else {
        "failed"
    };
    let with_usage_of = |it: &App| api::App {
        usage: (with_usage && it.is_running()).then(|| usage(it.totals())),
        ..app(it)
    };
    api::Pod {
        id: pod.id.clone(),
        namespace: config.name.namespace.clone(),
        name: config.name.name.clone(),
        state: state.into(),
        flavour: pod.flavour.name.clone(),
        owner: owner(config.by_cli),
        created_at: pod.created_at,
        addresses: pod.addresses().iter().map(ToString::to_string).collect(),
        host_network: !config.has_own_network(),
        ports: config
            .ports
            .iter()
            .map(|port| {
                format!(
                    "{}:{}/{}",
                    port.host_port, port.container_port, port.protocol
                )
            })
            .collect(),
        unit: pod
            .cgroup_path
            .rsplit('/')
            .next()
            .filter(|name| name.ends_with(".service"))
            .unwrap_or_default()
            .into(),
        cgroup: pod.cgroup_path.clone(),
        supervisor_pid: pod.supervisor_pid().unwrap_or(0),
        older_supervisor: false,
        failure: if pod.is_ready() {
            String::new()
        } else {
            pod.last_words().unwrap_or_default()
        },
        apps: apps.iter().map(|it| with_usage_of(it)).collect(),
        usage: (with_usage && pod.is_ready()).then(|| usage(pod.totals())),
    }
}

pub fn event(
    Event {
        change,
        at,
        pod,
        app,
    }: Event,
) -> api::Event {
    let change = match change {
        Change::Created => "created",
        Change::Started => "started",
        Change::Stopped => "stopped",
        Change::Removed => "removed",
    };
    api::Event {
        at,
        change: change.into(),
        pod_id: pod.id.clone(),
        pod: pod.config.name.to_string(),
        app: app.as_deref().map(self::app),
    }
}

fn app(app: &App) -> api::App {
    let (config, status, limits) = (&app.record.config, app.status(), app.resources());
    let out_of_memory = match status.exceeded() {
        _ if !status.oom_killed => "",
        Limit::Pod => "pod",
        Limit::Node => "node",
        Limit::App | Limit::Unspecified => "app",
    };
    api::App {
        id: app.id.clone(),
        name: config.name.name.clone(),
        attempt: config.name.attempt,
        state: if status.has_exited() {
            "exited"
        } else if status.is_running() {
            "running"
        } else {
            "created"
        }
        .into(),
        owner: owner(config.by_cli),
        image: app.image_name(),
        image_id: app.record.image_id.to_string(),
        created_at: app.record.created_at,
        started_at: status.started_at,
        finished_at: status.finished_at,
        pid: status.pid,
        exit_code: status.exit_code,
        out_of_memory: out_of_memory.into(),
        failure: status.failure().into(),
        log_path: app
            .log_path()
            .map(|path| disk::to_text(&path))
            .unwrap_or_default(),
        terminal: config.terminal,
        stdin: config.stdin,
        memory_limit: limits.memory.try_into().unwrap_or(0),
        millicpus: limits.millicpus(),
        usage: None,
    }
}

fn owner(by_cli: bool) -> String {
    if by_cli { "cli" } else { "kubelet" }.into()
}

fn usage(totals: Totals) -> api::Usage {
    let Totals {
        at,
        cpu_nanoseconds,
        cpu_periods,
        throttled_periods,
        memory,
        memory_limit,
        pressure,
        disk_read,
        disk_written,
        received,
        sent,
    } = totals;
    api::Usage {
        at,
        cpu_nanoseconds,
        cpu_periods,
        throttled_periods,
        memory,
        memory_limit,
        pressure,
        disk_read,
        disk_written,
        received,
        sent,
    }
}
