//! Notes the statuses of apps and pods, and what each filter of a list finds.

use std::collections::HashMap;

use lab::api::*;
use lab::call;
use lab::client::Pod;
use lab::request::{app, idle, volume};
use lab::twin::Side;

use super::{code, note_code, resize};

/// Notes each field of an app's status, except for its ID and the values of its times.
fn note_status(side: &Side, state: &str, id: &str) {
    let status = side.status(id);
    let note = |field: &str, value: &dyn std::fmt::Debug| {
        side.note(format!("{field}: {state}"), format!("{value:?}"))
    };
    note(
        "state",
        &(
            status.state(),
            status.exit_code,
            &status.reason,
            &status.message,
        ),
    );
    note(
        "times",
        &[status.created_at, status.started_at, status.finished_at].map(|time| time > 0),
    );
    note("metadata", &status.metadata);
    note("labels", &(&status.labels, &status.annotations));
    note("image", &status.image);
    note("image's IDs", &(&status.image_ref, &status.image_id));
    note("mounts", &status.mounts);
    note("log path", &status.log_path);
    note("resources", &status.resources);
    note("user", &status.user);
    note("stop signal", &status.stop_signal());
}

/// Returns labels that have only this tier.
pub fn labelled(tier: &str) -> HashMap<String, String> {
    [("tier".to_owned(), tier.to_owned())].into()
}

/// Notes the statuses of an app in `front` that keeps running, and of one in `back` that exits.
/// Returns their IDs, in that order.
pub fn note_app_statuses(side: &Side, front: &Pod, back: &Pod) -> (String, String) {
    let config = idle("running")
        .limited_to_mib(64)
        .mounting(volume("/var/data/b", "/data/b"))
        .mounting(volume("/var/data", "/data"))
        .with(|app| {
            app.labels = labelled("a");
            app.annotations = labelled("b");
            app.image.as_mut().unwrap().user_specified_image = "busybox".into();
            app.resources().cpu_shares = 256;
            app.resources().oom_score_adj = 900;
        });
    let running = side.try_create(front, config).unwrap();
    note_status(side, "created", &running);
    side.try_start(&running).unwrap();
    note_status(side, "running", &running);

    let quota = LinuxContainerResources {
        cpu_quota: 50_000,
        cpu_period: 100_000,
        ..Default::default()
    };
    resize(side, &running, quota.clone()).unwrap();
    note_status(side, "resized", &running);

    let exited = side.add(
        back,
        app("exited", "exit 3").with(|app| app.stop_signal = Signal::Sigrtminplus3.into()),
    );
    side.wait_for_exit(&exited);
    side.expect(
        "resizing an app that has exited",
        code(resize(side, &exited, quota)),
        "Ok",
    );

    note_status(side, "exited", &exited);

    (running, exited)
}

/// Notes the names of the apps that match `filter`, or the code of the call's error.
fn note_listed(side: &Side, key: &str, filter: ContainerFilter) {
    let request = ListContainersRequest {
        filter: Some(filter),
    };
    let names = match call!(side.runtime.list_containers(request)) {
        Ok(response) => {
            let apps = response.containers.into_iter();
            Ok(Vec::from_iter(apps.map(|app| app.metadata.unwrap().name)))
        }
        Err(status) => Err(status.code()),
    };
    side.note(format!("ListContainers: {key}"), format!("{names:?}"));
}

/// Notes how calls treat a prefix that several IDs share. `ids` are those of the existing apps.
pub fn note_ambiguous_id(side: &Side, pod: &Pod, mut ids: Vec<String>) {
    // Create apps until two IDs have the same first digit, which takes at most 17 IDs.
    let existing = ids.len();
    let ambiguous = loop {
        let id = side
            .try_create(pod, idle(&format!("spare-{}", ids.len())))
            .unwrap();
        let digit = id[..1].to_owned();
        let is_shared = ids.iter().any(|other| other.starts_with(&digit));
        ids.push(id);
        if is_shared {
            break digit;
        }
    };

    let filter = ContainerFilter {
        id: ambiguous.clone(),
        ..Default::default()
    };
    note_listed(side, "ambiguous ID", filter);
    note_code(
        side,
        "ContainerStatus: ambiguous",
        side.try_status(&ambiguous),
    );
    note_code(
        side,
        "RemoveContainer: ambiguous",
        side.try_remove(&ambiguous),
    );

    for id in &ids[existing..] {
        side.remove(id);
    }
}

/// Notes which apps each kind of filter finds. `running` is an app that is not in `back`.
pub fn note_app_filters(side: &Side, back: &Pod, running: &str) {
    let by_ids = |id: &str, pod_id: &str| ContainerFilter {
        id: id.into(),
        pod_sandbox_id: pod_id.into(),
        ..Default::default()
    };

    note_listed(side, "abbreviated ID", by_ids(&running[..10], ""));
    note_listed(side, "unknown ID", by_ids("absent", ""));
    note_listed(side, "abbreviated pod", by_ids("", &back.id[..10]));
    note_listed(side, "another pod's", by_ids(running, &back.id));

    let by_tier = |tier: &str| ContainerFilter {
        label_selector: labelled(tier),
        ..Default::default()
    };

    note_listed(side, "label", by_tier("a"));
    note_listed(side, "empty label", by_tier(""));

    let by_state = ContainerFilter {
        state: Some(ContainerStateValue {
            state: ContainerState::ContainerExited.into(),
        }),
        ..Default::default()
    };
    note_listed(side, "state", by_state);
}

/// Notes an app's entry in the list of apps, and which apps have statistics.
pub fn note_list_entries(side: &Side, running: &str) {
    let apps = side.apps();
    let entry = apps.into_iter().find(|app| app.id == running).unwrap();
    side.note(
        "entry of a list",
        format!(
            "{:?}",
            (
                entry.image,
                entry.image_ref,
                entry.image_id,
                entry.annotations
            )
        ),
    );

    let request = ListContainerStatsRequest::default();
    let stats = call!(side.runtime.list_container_stats(request))
        .unwrap()
        .stats;
    let mut names = Vec::from_iter(
        stats
            .into_iter()
            .map(|it| it.attributes.unwrap().metadata.unwrap().name),
    );
    names.sort();
    side.note("ListContainerStats", names.join(" "));
}

/// Stops `back`, and notes the statuses of both pods and the lists that are filtered by state.
pub fn note_pod_statuses(side: &Side, front: &Pod, back: &Pod) {
    let request = PodSandboxStatusRequest {
        pod_sandbox_id: front.id.clone(),
        verbose: true,
    };
    let response = call!(side.runtime.pod_sandbox_status(request)).unwrap();
    let info: serde_json::Value = response.info["info"].parse().unwrap();
    side.note(
        "addresses for crictl inspectp",
        &info["cniResult"]["Interfaces"]["eth0"]["IPConfigs"],
    );

    side.try_stop_pod(&back.id).unwrap();
    for (name, pod) in [("ready", front), ("stopped", back)] {
        let status = PodSandboxStatus {
            id: String::new(),
            created_at: 0,
            ..side.pod_status(pod)
        };
        side.note(format!("PodSandboxStatus: {name}"), format!("{status:?}"));

        let state = Some(PodSandboxStateValue {
            state: status.state,
        });
        let filter = Some(PodSandboxFilter {
            state,
            ..Default::default()
        });
        let request = ListPodSandboxRequest { filter };
        let found = call!(side.runtime.list_pod_sandbox(request)).unwrap().items;
        side.note(
            format!("ListPodSandbox: {name}"),
            format!("{:?}", Vec::from_iter(found.iter().map(|it| &it.metadata))),
        );
    }
}
