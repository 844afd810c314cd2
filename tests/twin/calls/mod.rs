//! Compares CRI's responses and error codes.

mod exits;
mod node;
mod requests;
mod states;
mod statuses;

use lab::api::*;
use lab::request::{idle, pod};
use lab::twin::{Side, twin};
use lab::{Status, call};

use self::exits::{assert_logged, caller, note_exits, note_stops};
use self::node::{
    note_calls_about_all_pods, note_events, note_runtime_status, subscribe_to_events,
};
use self::requests::{
    note_incomplete_app_requests, note_odd_pod_requests, note_repeated_app_requests,
    note_runtime_config,
};
use self::states::{note_app_calls_in_every_state, note_pod_calls_in_every_state};
use self::statuses::{
    labelled, note_ambiguous_id, note_app_filters, note_app_statuses, note_list_entries,
    note_pod_statuses,
};

/// Returns the name of a call's gRPC code.
fn code<T>(outcome: Result<T, Status>) -> String {
    match outcome {
        Ok(_) => "Ok".into(),
        Err(status) => format!("{:?}", status.code()),
    }
}

/// Notes the gRPC code of a call.
fn note_code<T>(side: &Side, call: &str, outcome: Result<T, Status>) {
    side.note(format!("code of {call}"), code(outcome));
}

/// Changes an app's limits.
fn resize(side: &Side, id: &str, linux: LinuxContainerResources) -> Result<(), Status> {
    let request = UpdateContainerResourcesRequest {
        container_id: id.into(),
        linux: Some(linux),
        ..Default::default()
    };
    call!(side.runtime.update_container_resources(request)).map(drop)
}

#[test]
fn every_call_in_every_state() {
    twin(|side| {
        let web = side.run_host_network_pod();
        note_app_calls_in_every_state(side, &web);
        note_pod_calls_in_every_state(side, &web);
    });
}

#[test]
fn repeated_and_incomplete_requests() {
    twin(|side| {
        let web = side.run_host_network_pod();
        note_odd_pod_requests(side, &web);
        note_repeated_app_requests(side, &web);
        note_incomplete_app_requests(side, &web);
        note_runtime_config(side);
    });
}

#[test]
fn statuses_and_filters() {
    twin(|side| {
        let front = side.run_pod(pod("front").with(|pod| {
            pod.labels = labelled("a");
            pod.annotations = labelled("b");
        }));
        let back = side.run_host_network_pod();
        let (running, exited) = note_app_statuses(side, &front, &back);

        note_ambiguous_id(side, &back, vec![running.clone(), exited]);
        note_app_filters(side, &back, &running);
        note_list_entries(side, &running);
        note_pod_statuses(side, &front, &back);
    });
}

#[test]
fn stops_exits_and_what_the_journal_keeps_of_them() {
    twin(|side| {
        let web = side.run_host_network_pod();
        note_stops(side, &web);
        note_exits(side, &web);

        side.try_stop_pod(&web.id).unwrap();
        assert_logged(side, &web.id, &["Stop requested", &caller()]);
    });
}

#[test]
fn events_and_calls_about_the_whole_node() {
    twin(|side| {
        note_runtime_status(side);

        let events = subscribe_to_events(side);
        let web = side.run_pod(pod("web"));
        let id = side.add(&web, idle("app"));
        note_calls_about_all_pods(side);

        side.stop(&id, 0);
        side.remove(&id);
        side.remove_pod(&web.id);
        note_events(side, &events, &web.id, &id);
    });
}
