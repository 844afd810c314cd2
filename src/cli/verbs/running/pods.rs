//! The requests about a whole pod that these verbs share.

use std::time::Instant;

use anyhow::Result;
use futures_util::future::join_all;
use tonic::Streaming;

use super::keeper::{Home, Plan, Role};
use crate::admin::api::{App, Event, Id, Pod, Removal, Stop};
use crate::cli::support::{Client, names, note, units};

/// How long an app has after its stop signal, unless a flag or a manifest says otherwise.
pub const GRACE_SECONDS: u32 = 10;
/// How long a sidecar has even if the other apps have used up the grace period, as with kubelet.
const LEAST_SIDECAR_SECONDS: u32 = 2;

/// Returns the answer, or `None` if what was asked about has been removed.
pub fn unless_gone<T>(answer: tonic::Result<tonic::Response<T>>) -> tonic::Result<Option<T>> {
    match answer {
        Ok(response) => Ok(Some(response.into_inner())),
        Err(status) if status.code() == tonic::Code::NotFound => Ok(None),
        Err(status) => Err(status),
    }
}

/// Returns a pod as it is now, unless it has been removed.
pub async fn get(client: &mut Client, id: &str) -> tonic::Result<Option<Pod>> {
    unless_gone(client.get_pod(Id { id: id.into() }).await)
}

/// Returns the latest attempt of the app with this name.
pub fn latest<'a>(pod: &'a Pod, name: &str) -> Option<&'a App> {
    let attempts = pod.apps.iter().filter(|app| app.name == name);
    attempts.max_by_key(|app| app.attempt)
}

/// Waits for the next event of one pod.
pub async fn next_event(events: &mut Streaming<Event>, pod_id: &str) -> tonic::Result<Event> {
    while let Some(event) = events.message().await? {
        if event.pod_id == pod_id {
            return Ok(event);
        }
    }
    Err(tonic::Status::unavailable("the daemon has gone"))
}

/// Stops all of a pod's apps together, and then the pod.
pub async fn stop(client: &mut Client, id: &str, grace_seconds: u32) -> tonic::Result<()> {
    let stop = Stop {
        id: id.into(),
        grace_seconds,
    };
    unless_gone(client.stop_pod(stop).await)?;
    Ok(())
}

/// Stops a pod. Its sidecars run until its other apps have ended, and its keeper is paused
/// meanwhile, unless it is in the middle of a step.
pub async fn stop_in_order(client: &mut Client, id: &str, seconds: Option<u32>) -> Result<()> {
    let home = Home::find(client, id).await.ok();
    let plan = home.as_ref().and_then(|home| home.plan().ok().flatten());
    let (Some(home), Some(plan)) = (home, plan) else {
        return Ok(stop(client, id, seconds.unwrap_or(GRACE_SECONDS)).await?);
    };

    let _pause = home.try_pause_keeper();
    let grace_seconds = seconds.unwrap_or(plan.grace_seconds);
    let Some(pod) = get(client, id).await? else {
        return Ok(());
    };
    let start = Instant::now();
    let mut stops = Vec::new();
    for app in names::current_apps(&pod) {
        if plan.role_of(&app.name) != Role::Sidecar {
            let mut client = client.clone();
            let stop = Stop {
                id: app.id.clone(),
                grace_seconds,
            };
            stops.push(async move { client.stop_app(stop).await });
        }
    }
    // Failures are ignored, since stopping the pod also ends an app that would not stop.
    join_all(stops).await;
    let _ = stop_sidecars(client, &pod, &plan, grace_seconds, start).await;
    Ok(stop(client, id, 0).await?)
}

/// Stops a pod's sidecars one by one, of which the last is first. They share what is left of a grace
/// period that began at `start`.
pub async fn stop_sidecars(
    client: &mut Client,
    pod: &Pod,
    plan: &Plan,
    grace_seconds: u32,
    start: Instant,
) -> Result<()> {
    for planned in plan.apps.iter().rev() {
        if planned.role == Role::Sidecar
            && let Some(app) = latest(pod, &planned.name)
        {
            let seconds_left = grace_seconds.saturating_sub(start.elapsed().as_secs().try_into()?);
            let stop = Stop {
                id: app.id.clone(),
                grace_seconds: seconds_left.max(LEAST_SIDECAR_SECONDS).min(grace_seconds),
            };
            unless_gone(client.stop_app(stop).await)?;
        }
    }
    Ok(())
}

/// Removes a pod, unless somebody else has.
pub async fn remove(client: &mut Client, id: &str) -> tonic::Result<()> {
    let removal = Removal {
        id: id.into(),
        abandon_network: false,
    };
    unless_gone(client.remove_pod(removal).await)?;
    Ok(())
}

/// Tells the user which limit an app has run into, if it ran out of memory. `subject` names it.
pub fn note_out_of_memory(subject: &str, app: &App) {
    let limit = match app.out_of_memory.as_str() {
        "" => return,
        "app" if app.memory_limit != 0 => {
            format!("at its limit of {}", units::bytes(app.memory_limit))
        }
        "node" => "as the node had none left".into(),
        _ => "at the pod's limit".into(),
    };
    note(&format!("{subject} ran out of memory {limit}"));
}
