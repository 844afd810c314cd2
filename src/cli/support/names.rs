//! Names pods and apps, and finds the one that a user means.

use std::collections::HashMap;

use anyhow::{Result, anyhow, bail};

use crate::admin::api::{App, Pod};

/// A pod, or one of its apps.
type Target<'a> = (&'a Pod, Option<&'a App>);

/// What a name may refer to.
#[derive(Clone, Copy, PartialEq)]
enum Search {
    Pods,
    PodsAndApps,
}

/// Returns `NAMESPACE/NAME`.
pub fn of_pod(pod: &Pod) -> String {
    format!("{}/{}", pod.namespace, pod.name)
}

/// Returns `NAMESPACE/POD/APP`.
pub fn of_app(pod: &Pod, app: &App) -> String {
    format!("{}/{}", of_pod(pod), app.name)
}

/// Returns the first 12 digits of an ID or a digest.
pub fn short_id(id: &str) -> &str {
    let digits = id.rsplit(':').next().unwrap_or(id);
    digits.get(..12).unwrap_or(digits)
}

/// Returns the latest attempt of each of the pod's apps.
pub fn current_apps(pod: &Pod) -> Vec<&App> {
    pod.apps
        .iter()
        .filter(|app| is_current_app(pod, app))
        .collect()
}

/// Returns the one pod that `name` refers to.
pub fn find_pod<'a>(pods: &'a [Pod], name: &str) -> Result<&'a Pod> {
    match find(pods, name, Search::Pods)? {
        Some((pod, _)) => Ok(pod),
        None => bail!("there is no pod {name:?}"),
    }
}

/// Returns the one pod or app that `name` refers to. An app comes with its pod.
pub fn find_pod_or_app<'a>(pods: &'a [Pod], name: &str) -> Result<Target<'a>> {
    match find(pods, name, Search::PodsAndApps)? {
        Some(target) => Ok(target),
        None => bail!("there is no pod or app {name:?}"),
    }
}

/// Returns the one app that `name` refers to, with its pod. A pod's name stands for its only app,
/// or for its only running one.
pub fn find_app<'a>(pods: &'a [Pod], name: &str) -> Result<(&'a Pod, &'a App)> {
    let (pod, named_app) = find_pod_or_app(pods, name)?;
    if let Some(app) = named_app {
        return Ok((pod, app));
    }

    let apps = current_apps(pod);
    match apps[..] {
        [] => bail!("the pod {} has no app", of_pod(pod)),
        [app] => return Ok((pod, app)),
        _ => {}
    }

    let running: Vec<_> = apps.iter().filter(|app| app.state == "running").collect();
    if let [app] = running[..] {
        return Ok((pod, app));
    }

    let candidates: Vec<_> = apps.into_iter().map(|app| (pod, Some(app))).collect();
    Err(ambiguity_error(name, &candidates))
}

/// Returns the app that `name` refers to, for a verb that only looks into it. A pod's name stands
/// for its default app, and the user is told if there was a choice.
pub fn find_default_app<'a>(pods: &'a [Pod], name: &str) -> Result<&'a App> {
    let (pod, named_app) = find_pod_or_app(pods, name)?;
    if let Some(app) = named_app {
        return Ok(app);
    }

    let apps = current_apps(pod);
    let Some(chosen) = default_app(pod, &apps) else {
        bail!("the pod {} has no app", of_pod(pod));
    };
    let mut others = Vec::new();
    for app in apps {
        if app.id != chosen.id && app.state == "running" {
            others.push(app.name.as_str());
        }
    }
    if !others.is_empty() {
        super::note(&format!(
            "using the app {}; the pod also runs {}",
            chosen.name,
            others.join(", ")
        ));
    }
    Ok(chosen)
}

/// Returns the app that kubectl's annotation names. kubectl's next choice is the first in the pod's
/// spec, which CRI does not pass on. So this takes the app that is named as the pod is, or else the
/// oldest that runs, or else the last that ran.
fn default_app<'a>(pod: &Pod, apps: &[&'a App]) -> Option<&'a App> {
    let is_named_as_pod = |app: &App| {
        let rest = pod.name.strip_prefix(&app.name);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
    };
    let mut running = apps.iter().filter(|app| app.state == "running");
    let annotated = apps.iter().find(|app| app.name == pod.default_app);
    let namesake = running.clone().find(|app| is_named_as_pod(app));
    annotated
        .or(namesake)
        .or(running.next())
        .or(apps.last())
        .copied()
}

/// Returns the attempt before `app`, which may be in an earlier pod of the same name. While an app
/// that has failed waits for its restart, that is the app itself, as for kubectl.
pub fn previous_attempt<'a>(pods: &'a [Pod], pod: &Pod, app: &'a App) -> Option<&'a App> {
    if app.owner == "kubelet" && app.state == "exited" && (app.exit_code != 0 || app.attempt != 0) {
        return Some(app);
    }
    let namesakes = pods
        .iter()
        .filter(|other| other.namespace == pod.namespace && other.name == pod.name);
    namesakes
        .flat_map(|pod| &pod.apps)
        .filter(|other| other.name == app.name && other.created_at < app.created_at)
        .max_by_key(|other| other.created_at)
}

/// Tries the names of pods, then the names of apps, and then IDs. Names come before IDs because a
/// name may be hexadecimal. Earlier attempts are found only by their IDs.
fn find<'a>(pods: &'a [Pod], name: &str, search: Search) -> Result<Option<Target<'a>>> {
    let mut found = pods_named(pods, name);
    if found.is_empty() && search == Search::PodsAndApps {
        found = apps_named(pods, name);
    }
    if found.is_empty() && !name.is_empty() {
        found = with_id_prefix(pods, name, search);
    }

    match found[..] {
        [] => Ok(None),
        [target] => Ok(Some(target)),
        _ => Err(ambiguity_error(name, &found)),
    }
}

fn pods_named<'a>(pods: &'a [Pod], name: &str) -> Vec<Target<'a>> {
    current_pods(pods)
        .filter(|pod| ends_with_name(&of_pod(pod), name))
        .map(|pod| (pod, None))
        .collect()
}

fn apps_named<'a>(pods: &'a [Pod], name: &str) -> Vec<Target<'a>> {
    let mut found = Vec::new();
    for pod in current_pods(pods) {
        for app in current_apps(pod) {
            if ends_with_name(&of_app(pod, app), name) {
                found.push((pod, Some(app)));
            }
        }
    }
    found
}

fn with_id_prefix<'a>(pods: &'a [Pod], prefix: &str, search: Search) -> Vec<Target<'a>> {
    let mut found = Vec::new();
    for pod in pods {
        if pod.id.starts_with(prefix) {
            found.push((pod, None));
        }
        if search == Search::PodsAndApps {
            for app in pod.apps.iter().filter(|app| app.id.starts_with(prefix)) {
                found.push((pod, Some(app)));
            }
        }
    }
    found
}

/// Returns whether `name` is the last of the parts of `full_name`, or its last several.
pub fn ends_with_name(full_name: &str, name: &str) -> bool {
    format!("/{full_name}").ends_with(&format!("/{name}"))
}

/// Returns the pods that are ready, or that are the latest with their name.
pub fn current_pods(pods: &[Pod]) -> impl Iterator<Item = &Pod> {
    let mut latest = HashMap::new();
    for pod in pods {
        let newest = latest.entry((&pod.namespace, &pod.name)).or_insert(0);
        *newest = pod.created_at.max(*newest);
    }
    pods.iter().filter(move |pod| {
        pod.state == "ready" || latest[&(&pod.namespace, &pod.name)] == pod.created_at
    })
}

fn is_current_app(pod: &Pod, app: &App) -> bool {
    !pod.apps
        .iter()
        .any(|other| other.name == app.name && other.created_at > app.created_at)
}

fn ambiguity_error(name: &str, candidates: &[Target<'_>]) -> anyhow::Error {
    let mut lines = Vec::new();
    for (pod, app) in candidates {
        lines.push(match app {
            Some(app) => format!("{}  {}", short_id(&app.id), of_app(pod, app)),
            None => format!("{}  {}", short_id(&pod.id), of_pod(pod)),
        });
    }
    anyhow!("{name} could be:\n{}", lines.join("\n"))
}
