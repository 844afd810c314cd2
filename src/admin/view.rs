//! Describes pods and apps in the admin API's messages. The CLI also uses this, on the records,
//! when the daemon is down.

use protocol::Limit;

use super::api;
use crate::pod::metrics::Totals;
use crate::pod::{App, Change, Event, Pod, Setback, Step, StopRequest};
use crate::request::Port;
use crate::services::Services;
use crate::support::disk;

pub const DEFAULT_APP: &str = "kubectl.kubernetes.io/default-container";

/// Describes a pod as `pod` does, and also says whether its supervisor is of an older build. It
/// reads files, so it blocks.
pub fn live_pod(services: &Services, pod: &Pod, with_usage: bool) -> api::Pod {
    api::Pod {
        older_supervisor: pod
            .supervisor_pid()
            .is_some_and(|pid| services.launcher.is_older(pid)),
        ..self::pod(pod, with_usage)
    }
}

/// Describes a pod and its apps, of which the oldest is first. Only what is running has a usage.
pub fn pod(pod: &Pod, with_usage: bool) -> api::Pod {
    let config = &pod.config;
    let mut apps = pod.apps();
    apps.sort_by_key(|app| app.created_at);

    let state = if pod.is_ready() {
        "ready"
    } else if pod.stop_has_begun() {
        "stopped"
    } else {
        "failed"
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
        ports: config.ports.iter().map(port).collect(),
        port_addresses: config
            .ports
            .iter()
            .map(|port| port.host_ip.clone())
            .collect(),
        labels: config.labels.clone(),
        default_app: config
            .annotations
            .get(DEFAULT_APP)
            .cloned()
            .unwrap_or_default(),
        unit: unit_name(&pod.cgroup_path),
        cgroup: pod.cgroup_path.clone(),
        supervisor_pid: pod.supervisor_pid().unwrap_or(0),
        older_supervisor: false,
        failure: pod_failure(pod),
        apps: apps.iter().map(|app| self::app(app, with_usage)).collect(),
        usage: if with_usage && pod.is_ready() {
            Some(usage(pod.totals()))
        } else {
            None
        },
    }
}

fn port(port: &Port) -> String {
    format!(
        "{}:{}/{}",
        port.host_port, port.container_port, port.protocol
    )
}

/// Returns the name of the systemd unit that has this cgroup. It is empty if there is none.
fn unit_name(cgroup_path: &str) -> String {
    match cgroup_path.rsplit('/').next() {
        Some(name) if name.ends_with(".service") => name.into(),
        _ => String::new(),
    }
}

fn pod_failure(pod: &Pod) -> String {
    if pod.is_ready() {
        String::new()
    } else {
        pod.exit_reason().unwrap_or_default()
    }
}

/// Describes an event. Its app, if it has one, is described as it is now.
pub fn event(event: Event) -> api::Event {
    let Event {
        change,
        at,
        pod,
        app,
    } = event;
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
        app: app.as_deref().map(|app| self::app(app, false)),
    }
}

fn app(app: &App, with_usage: bool) -> api::App {
    let usage = if with_usage && app.is_running() {
        Some(usage(app.totals()))
    } else {
        None
    };
    let config = &app.config;
    let status = app.status();
    let limits = app.resources();

    let state = if status.has_exited() {
        "exited"
    } else if status.is_running() {
        "running"
    } else {
        "created"
    };
    let out_of_memory = if status.oom_killed {
        limit_name(status.exceeded())
    } else {
        ""
    };
    api::App {
        id: app.id.clone(),
        name: config.name.name.clone(),
        attempt: config.name.attempt,
        state: state.into(),
        owner: owner(config.by_cli),
        image: app.image_name(),
        image_id: app.image_id.to_string(),
        created_at: app.created_at,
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
        stop_request: app.stop_request().map(stop_request),
        oom_kills: if usage.is_some() {
            app.oom_kills()
        } else {
            status.oom_kills
        },
        usage,
    }
}

fn stop_request(request: StopRequest) -> api::StopRequest {
    api::StopRequest {
        by: request.by,
        at: request.at,
        signal: request.signal,
        grace_seconds: request.grace.as_secs(),
    }
}

/// Describes a step that keeps a pod from running.
pub fn setback(setback: Setback) -> api::Setback {
    let (step, subject) = match setback.step {
        Step::StartPod => ("start", String::new()),
        Step::Pull(image) => ("pull", image),
        Step::CreateApp(name) => ("create", name),
    };
    api::Setback {
        pod: setback.pod,
        step: step.into(),
        subject,
        at: setback.at,
        error: setback.error.unwrap_or_default(),
    }
}

fn limit_name(limit: Limit) -> &'static str {
    match limit {
        Limit::Pod => "pod",
        Limit::Node => "node",
        Limit::App | Limit::Unspecified => "app",
    }
}

fn owner(by_cli: bool) -> String {
    let name = if by_cli { "cli" } else { "kubelet" };
    name.into()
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
