//! Finding the pod or the app that a person means.

use anyhow::{Result, bail};

use crate::admin::api::{App, Pod};

pub fn of_pod(pod: &Pod) -> String {
    format!("{}/{}", pod.namespace, pod.name)
}

pub fn of_app(pod: &Pod, app: &App) -> String {
    format!("{}/{}", of_pod(pod), app.name)
}

pub fn short(id: &str) -> &str {
    let id = id.rsplit(':').next().unwrap_or(id);
    id.get(..12).unwrap_or(id)
}

/// The latest attempt of each of its apps.
pub fn current(pod: &Pod) -> Vec<&App> {
    pod.apps
        .iter()
        .filter(|app| {
            !pod.apps
                .iter()
                .any(|other| other.name == app.name && other.created_at > app.created_at)
        })
        .collect()
}

pub fn pod<'a>(pods: &'a [Pod], name: &str) -> Result<&'a Pod> {
    match find(pods, name, false)? {
        Some((pod, _)) => Ok(pod),
        None => bail!("there is no pod {name:?}"),
    }
}

pub fn pod_or_app<'a>(pods: &'a [Pod], name: &str) -> Result<(&'a Pod, Option<&'a App>)> {
    find(pods, name, true)?.ok_or_else(|| anyhow::anyhow!("there is no pod or app {name:?}"))
}

/// A pod stands for its only app, or its only running one.
pub fn app<'a>(pods: &'a [Pod], name: &str) -> Result<(&'a Pod, &'a App)> {
    let (pod, named) = pod_or_app(pods, name)?;
    let all = named.map_or_else(|| current(pod), |app| vec![app]);
    let running: Vec<_> = all
        .iter()
        .copied()
        .filter(|app| app.state == "running")
        .collect();
    match (&all[..], &running[..]) {
        (&[app], _) | (_, &[app]) => Ok((pod, app)),
        ([], _) => bail!("the pod {} has no app", of_pod(pod)),
        _ => bail!(
            "{name} could be:\n{}",
            candidates(all.into_iter().map(|app| (pod, Some(app))))
        ),
    }
}

/// Names come before IDs, since a name may be hexadecimal, and pods before apps. Earlier attempts answer to IDs only.
fn find<'a>(
    pods: &'a [Pod],
    name: &str,
    or_app: bool,
) -> Result<Option<(&'a Pod, Option<&'a App>)>> {
    let is_latest = |pod: &&Pod| {
        pod.state == "ready"
            || !pods
                .iter()
                .any(|other| of_pod(other) == of_pod(pod) && other.created_at > pod.created_at)
    };
    let ends_with_name = |full: String| format!("/{full}").ends_with(&format!("/{name}"));
    let has_id = |id: &str| !name.is_empty() && id.starts_with(name);
    let apps_of = |pod: &'a Pod, apps: Vec<&'a App>| {
        apps.into_iter()
            .filter(move |_| or_app)
            .map(move |app| (pod, Some(app)))
    };
    let latest = || pods.iter().filter(is_latest);
    let everything = pods.iter().flat_map(|pod| {
        [(pod, None)]
            .into_iter()
            .chain(apps_of(pod, pod.apps.iter().collect()))
    });
    let tiers: [Vec<_>; 3] = [
        latest()
            .filter(|pod| ends_with_name(of_pod(pod)))
            .map(|pod| (pod, None))
            .collect(),
        latest()
            .flat_map(|pod| apps_of(pod, current(pod)))
            .filter(|(pod, app)| app.is_some_and(|app| ends_with_name(of_app(pod, app))))
            .collect(),
        everything
            .filter(|(pod, app)| has_id(app.map_or(&pod.id, |app| &app.id)))
            .collect(),
    ];
    match tiers
        .into_iter()
        .find(|found| !found.is_empty())
        .unwrap_or_default()[..]
    {
        [] => Ok(None),
        [one] => Ok(Some(one)),
        ref several => bail!("{name} could be:\n{}", candidates(several.iter().copied())),
    }
}

fn candidates<'a>(found: impl Iterator<Item = (&'a Pod, Option<&'a App>)>) -> String {
    let line = |(pod, app): (&Pod, Option<&App>)| match app {
        Some(app) => format!("{}  {}", short(&app.id), of_app(pod, app)),
        None => format!("{}  {}", short(&pod.id), of_pod(pod)),
    };
    found.map(line).collect::<Vec<_>>().join("\n")
}
