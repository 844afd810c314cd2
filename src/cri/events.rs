//! Events, as CRI describes them.

use super::{Stream, api, containers, sandboxes};
use crate::pod::{Change, Event, Pods};

pub fn stream(pods: &Pods) -> Stream<api::ContainerEventResponse> {
    crate::grpc::events(pods, |event| {
        (!event.pod.config.by_cli
            && event
                .app
                .as_ref()
                .is_none_or(|app| !app.record.config.by_cli))
        .then(|| describe(event))
    })
}

fn describe(
    Event {
        change,
        at,
        pod,
        app,
    }: Event,
) -> api::ContainerEventResponse {
    let kind = match change {
        Change::Created => api::ContainerEventType::ContainerCreatedEvent,
        Change::Started => api::ContainerEventType::ContainerStartedEvent,
        Change::Stopped => api::ContainerEventType::ContainerStoppedEvent,
        Change::Removed => api::ContainerEventType::ContainerDeletedEvent,
    };
    api::ContainerEventResponse {
        container_id: app.map_or_else(|| pod.id.clone(), |app| app.id.clone()),
        container_event_type: kind.into(),
        created_at: at,
        pod_sandbox_status: Some(sandboxes::status(&pod)),
        containers_statuses: pod
            .apps()
            .iter()
            .filter(|app| !app.record.config.by_cli)
            .map(|app| containers::status(app))
            .collect(),
    }
}
