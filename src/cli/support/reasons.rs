//! Says in words why a pod or an app is not running.

use nix::sys::signal::Signal;

use super::{names, units};
use crate::admin::api::{App, Pod, PodList, Setback, StopRequest};

/// The state of a pod that kubelet has asked for, and that could not be started yet.
pub const PENDING: &str = "pending";
/// The exit code of a process that a signal has ended is this, plus the signal's number.
const SIGNAL_CODES: i32 = 128;

/// Returns a stand-in, with no ID, for each pod that is known only by its setbacks.
pub fn pending_pods(list: &PodList) -> Vec<Pod> {
    let mut pending: Vec<Pod> = Vec::new();
    for setback in &list.setbacks {
        let is_known = list
            .pods
            .iter()
            .chain(&pending)
            .any(|pod| is_of(setback, pod));
        if !is_known && let Some((namespace, name)) = setback.pod.split_once('/') {
            pending.push(Pod {
                namespace: namespace.into(),
                name: name.into(),
                state: PENDING.into(),
                owner: "kubelet".into(),
                created_at: setback.at,
                ..Pod::default()
            });
        }
    }
    pending
}

fn is_of(setback: &Setback, pod: &Pod) -> bool {
    setback.pod.split_once('/') == Some((&pod.namespace, &pod.name))
}

/// Returns what holds a pod up, apart from its apps' exits.
pub fn of_pod(pod: &Pod, setbacks: &[Setback]) -> Vec<String> {
    let mut reasons: Vec<_> = pod.failure.lines().map(String::from).collect();
    if pod.state == "failed" && reasons.is_empty() {
        reasons.push("its supervisor was killed, or the node has restarted".into());
    }
    for setback in setbacks.iter().filter(|setback| is_of(setback, pod)) {
        let age = units::age(setback.at);
        if setback.error.is_empty() {
            reasons.push(format!("{}, for {age} now", summary_of_setback(setback)));
        } else {
            let summary = summary_of_setback(setback);
            reasons.push(format!("{summary}; tried {age} ago: {}", setback.error));
        }
    }
    reasons
}

fn summary_of_setback(setback: &Setback) -> String {
    let subject = &setback.subject;
    match (setback.step.as_str(), setback.error.is_empty()) {
        ("pull", true) => format!("pulling {subject}"),
        ("pull", false) => format!("cannot pull {subject}"),
        ("create", true) => format!("creating the app {subject}"),
        ("create", false) => format!("cannot create the app {subject}"),
        (_, true) => "starting the pod".into(),
        (_, false) => "cannot start the pod".into(),
    }
}

/// Returns why an app has ended, or what has befallen one that runs.
pub fn of_app(app: &App) -> Vec<String> {
    let mut reasons: Vec<_> = app.failure.lines().map(String::from).collect();
    let has_exited = app.state == "exited";
    let signal = Signal::try_from(app.exit_code.saturating_sub(SIGNAL_CODES)).ok();

    if !app.out_of_memory.is_empty() {
        reasons.push(describe_out_of_memory(app));
    } else if app.oom_kills != 0 {
        reasons.push(format!(
            "out of memory: the kernel has killed {} of its processes",
            app.oom_kills
        ));
    }
    if let Some(request) = &app.stop_request {
        reasons.push(describe_stop_request(app, request));
    }
    if reasons.is_empty()
        && has_exited
        && let Some(signal) = signal
    {
        reasons.push(format!(
            "its exit code is that of {signal}, which this daemon was not asked to send"
        ));
    }
    reasons
}

fn describe_out_of_memory(app: &App) -> String {
    match app.out_of_memory.as_str() {
        "pod" => "out of memory, at the pod's limit".into(),
        "node" => "out of memory on the node, within the app's and the pod's limits".into(),
        _ => format!(
            "out of memory, at the app's own limit of {}",
            units::bytes(app.memory_limit)
        ),
    }
}

fn describe_stop_request(app: &App, request: &StopRequest) -> String {
    let signal = match Signal::try_from(request.signal) {
        Ok(signal) => signal.to_string(),
        Err(_) => format!("signal {}", request.signal),
    };
    let age = units::age(request.at);
    let mut text = format!("{} had {signal} sent to it, {age} ago", request.by);

    let seconds_to_exit = (app.finished_at - request.at) / 1_000_000_000;
    let has_outlasted_grace =
        u64::try_from(seconds_to_exit).is_ok_and(|taken| taken >= request.grace_seconds);
    let was_killed = app.exit_code == SIGNAL_CODES + Signal::SIGKILL as i32;
    if request.grace_seconds != 0 && has_outlasted_grace && was_killed {
        text += &format!(
            "; it had not ended after {}s, and got SIGKILL",
            request.grace_seconds
        );
    }
    text
}

/// Returns the first thing that is wrong with a pod in a few words, or nothing if all is well.
pub fn summary(pod: &Pod, setbacks: &[Setback]) -> String {
    if let Some(setback) = setbacks.iter().find(|setback| is_of(setback, pod)) {
        return summary_of_setback(setback);
    }
    if pod.state == "failed" {
        return "its supervisor has ended".into();
    }
    let apps = names::current_apps(pod);
    let Some(app) = apps.iter().find(|app| app.exit_code != 0) else {
        return String::new();
    };

    let name = &app.name;
    if !app.out_of_memory.is_empty() {
        format!("{name} ran out of memory")
    } else if app.started_at == 0 {
        format!("{name} could not start")
    } else if let Some(request) = &app.stop_request {
        format!("{name} was stopped by {}", request.by)
    } else if app.attempt != 0 {
        format!("{name} exited again, with {}", app.exit_code)
    } else {
        format!("{name} exited with {}", app.exit_code)
    }
}
