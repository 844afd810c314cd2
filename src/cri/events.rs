//! Events, as CRI describes them.

use futures_util::stream;
use tonic::Status;

use super::{Stream, api, containers, sandboxes};
use crate::pod::{Change, Event, Pods};

pub fn stream(pods: &Pods) -> Stream<api::ContainerEventResponse> {
    Box::pin(stream::unfold(pods.subscribe(), |mut events| async {
        // An error ends the stream, so nobody is left with a gap that they do not know of.
        let next =
            events.recv().await.map(describe).map_err(|_| Status::data_loss("events came faster than they were read"));
        Some((next, events))
    }))
}

fn describe(Event { change, at, pod, app }: Event) -> api::ContainerEventResponse {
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
        containers_statuses: pod.apps().iter().map(|app| containers::status(app)).collect(),
    }
}
