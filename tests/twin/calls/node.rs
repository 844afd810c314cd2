//! Notes the runtime's status, its events, and the calls that are about all pods.

use std::sync::mpsc::{self, Receiver};

use lab::api::*;
use lab::call;
use lab::twin::Side;

use super::note_code;

/// Notes the conditions and the features in the runtime's status.
pub fn note_runtime_status(side: &Side) {
    let status = call!(side.runtime.status(StatusRequest::default())).unwrap();
    for condition in status.status.unwrap().conditions {
        side.note(format!("condition {}", condition.r#type), condition.status);
    }

    let features = status.features.unwrap();
    side.note(
        "feature: supplemental groups policy",
        features.supplemental_groups_policy,
    );
    side.note(
        "feature: user namespaces on the host's network",
        features.user_namespaces_host_network,
    );
    side.note("feature: mount options", features.mount_options);

    let default_handler = status
        .runtime_handlers
        .iter()
        .find(|handler| handler.name.is_empty());
    side.note(
        "features of the default handler",
        format!("{:?}", default_handler.map(|handler| handler.features)),
    );
}

/// Subscribes to the runtime's events, and returns once they are arriving.
pub fn subscribe_to_events(side: &Side) -> Receiver<ContainerEventResponse> {
    // The call has a thread of its own, because containerd does not answer it before the first
    // event.
    let (sender, events) = mpsc::channel();
    let cri = lab::Cri::clone(side);
    std::thread::spawn(move || {
        let mut stream = call!(cri.runtime.get_container_events(GetEventsRequest {})).unwrap();
        while let Ok(Some(event)) = cri.block_on(stream.message()) {
            let _ = sender.send(event);
        }
    });

    lab::eventually("events come", || {
        side.remove_pod(&side.run_host_network_pod().id);
        events.try_recv().is_ok()
    });

    events
}

/// Notes the codes of the calls that list or stream all pods or apps, and of a checkpoint.
pub fn note_calls_about_all_pods(side: &Side) {
    let request = ListPodSandboxStatsRequest::default();
    let outcome = call!(side.runtime.list_pod_sandbox_stats(request));
    note_code(side, "ListPodSandboxStats", outcome);

    let request = ListMetricDescriptorsRequest {};
    let outcome = call!(side.runtime.list_metric_descriptors(request));
    note_code(side, "ListMetricDescriptors", outcome);

    let request = ListPodSandboxMetricsRequest {};
    let outcome = call!(side.runtime.list_pod_sandbox_metrics(request));
    note_code(side, "ListPodSandboxMetrics", outcome);

    let request = StreamPodSandboxesRequest::default();
    let outcome = call!(side.runtime.stream_pod_sandboxes(request));
    note_code(side, "StreamPodSandboxes", outcome);

    let request = StreamContainersRequest::default();
    let outcome = call!(side.runtime.stream_containers(request));
    note_code(side, "StreamContainers", outcome);

    let checkpoint = CheckpointContainerRequest {
        container_id: "absent".into(),
        ..Default::default()
    };
    let outcome = call!(side.runtime.checkpoint_container(checkpoint));
    note_code(side, "CheckpointContainer", outcome);
}

/// Notes the types of a pod's events and of its app's, up to the pod's deletion.
pub fn note_events(
    side: &Side,
    events: &Receiver<ContainerEventResponse>,
    pod_id: &str,
    app_id: &str,
) {
    let mut of_pod = Vec::new();
    let mut of_app = Vec::new();
    while of_pod.last() != Some(&ContainerEventType::ContainerDeletedEvent) {
        let event = events.recv_timeout(lab::shell::hang_timeout()).unwrap();
        if event.container_id == pod_id {
            of_pod.push(event.container_event_type());
        } else if event.container_id == app_id {
            of_app.push(event.container_event_type());
        }
    }
    side.note("events of a pod", format!("{of_pod:?}"));
    side.note("events of an app", format!("{of_app:?}"));
}
