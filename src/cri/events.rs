//! Events, as CRI describes them.

use super::{Stream, api, containers, sandboxes};
use crate::pod::{Change, Event, EventBus};

/// Streams the events from now on, except those of pods and apps that the command line made.
pub fn stream(events: &EventBus) -> Stream<api::ContainerEventResponse> {
    crate::grpc::events(events, |event| {
        if is_by_cli(&event) {
            None
        } else {
            Some(describe(event))
        }
    })
}

fn is_by_cli(event: &Event) -> bool {
    event.pod.config.by_cli || event.app.as_ref().is_some_and(|app| app.config.by_cli)
}

fn describe(event: Event) -> api::ContainerEventResponse {
    let Event {
        change,
        at,
        pod,
        app,
    } = event;
    let kind = match change {
        Change::Created => api::ContainerEventType::ContainerCreatedEvent,
        Change::Started => api::ContainerEventType::ContainerStartedEvent,
        Change::Stopped => api::ContainerEventType::ContainerStoppedEvent,
        Change::Removed => api::ContainerEventType::ContainerDeletedEvent,
    };
    let container_id = match app {
        Some(app) => app.id.clone(),
        None => pod.id.clone(),
    };

    api::ContainerEventResponse {
        container_id,
        container_event_type: kind.into(),
        created_at: at,
        pod_sandbox_status: Some(sandboxes::status(&pod)),
        containers_statuses: pod
            .apps()
            .iter()
            .filter(|app| !app.config.by_cli)
            .map(|app| containers::status(app))
            .collect(),
    }
}
