//! Notes the code of every call, for apps and pods in every state.

use lab::api::*;
use lab::call;
use lab::client::Pod;
use lab::request::{app, idle, pod};
use lab::twin::Side;

use super::{code, resize};

/// Makes every call that takes an app's ID, and notes the codes under the name `state`. The calls
/// that change the app come last.
fn note_app_calls(side: &Side, state: &str, id: &str) {
    let note = |call: &str, code: String| side.note(format!("code of {call}: {state}"), code);

    note("ContainerStatus", code(side.try_status(id)));
    let stats = ContainerStatsRequest {
        container_id: id.into(),
    };
    note(
        "ContainerStats",
        code(call!(side.runtime.container_stats(stats))),
    );

    note("ExecSync", code(side.try_exec(id, &["true"], 0)));
    let exec = ExecRequest {
        container_id: id.into(),
        cmd: vec!["true".into()],
        stdout: true,
        ..Default::default()
    };
    note("Exec", code(call!(side.runtime.exec(exec.clone()))));
    let no_stream = ExecRequest {
        stdout: false,
        ..exec
    };
    note(
        "Exec with no stream",
        code(call!(side.runtime.exec(no_stream))),
    );
    let attach = AttachRequest {
        container_id: id.into(),
        stdout: true,
        ..Default::default()
    };
    note("Attach", code(call!(side.runtime.attach(attach))));

    let reopen = ReopenContainerLogRequest {
        container_id: id.into(),
    };
    note(
        "ReopenContainerLog",
        code(call!(side.runtime.reopen_container_log(reopen))),
    );
    let shares = LinuxContainerResources {
        cpu_shares: 512,
        ..Default::default()
    };
    note("UpdateContainerResources", code(resize(side, id, shares)));

    note("StopContainer", code(side.try_stop(id, -1)));
    note("StartContainer after a stop", code(side.try_start(id)));
    note("RemoveContainer", code(side.try_remove(id)));
}

/// Makes every call that takes a pod's ID, and notes the codes under the name `state`. The calls
/// that change the pod come last.
fn note_pod_calls(side: &Side, state: &str, pod: &Pod) {
    let note = |call: &str, code: String| side.note(format!("code of {call}: {state}"), code);
    let pod_sandbox_id = || pod.id.clone();

    note("PodSandboxStatus", code(side.try_pod_status(&pod.id)));
    let stats = PodSandboxStatsRequest {
        pod_sandbox_id: pod_sandbox_id(),
    };
    note(
        "PodSandboxStats",
        code(call!(side.runtime.pod_sandbox_stats(stats))),
    );

    let forward = PortForwardRequest {
        pod_sandbox_id: pod_sandbox_id(),
        port: vec![80],
    };
    note(
        "PortForward",
        code(call!(side.runtime.port_forward(forward))),
    );

    let update = UpdatePodSandboxResourcesRequest {
        pod_sandbox_id: pod_sandbox_id(),
        ..Default::default()
    };
    note(
        "UpdatePodSandboxResources",
        code(call!(side.runtime.update_pod_sandbox_resources(update))),
    );

    note(
        "CreateContainer and StartContainer",
        code(side.try_add(pod, idle("late"))),
    );
    note("StopPodSandbox", code(side.try_stop_pod(&pod.id)));
    let remove = RemovePodSandboxRequest {
        pod_sandbox_id: pod_sandbox_id(),
    };
    note(
        "RemovePodSandbox",
        code(call!(side.runtime.remove_pod_sandbox(remove))),
    );
}

/// Notes the calls for an app in each state, and for IDs that are no app's.
pub fn note_app_calls_in_every_state(side: &Side, web: &Pod) {
    note_app_calls(side, "unknown", &"f".repeat(64));
    note_app_calls(side, "empty ID", "");
    note_app_calls(side, "a pod's ID", &web.id);

    let created = side.try_create(web, idle("created")).unwrap();
    note_app_calls(side, "created", &created);
    let running = side.add(web, idle("running"));
    note_app_calls(side, "running", &running);
    let abbreviated = side.add(web, idle("abbreviated"));
    note_app_calls(side, "abbreviated", &abbreviated[..10]);

    let exited = side.add(web, app("exited", "true"));
    side.wait_for_exit(&exited);
    note_app_calls(side, "exited", &exited);
}

/// Notes the calls for a pod in each state, and for IDs that are no pod's. This removes `web`.
pub fn note_pod_calls_in_every_state(side: &Side, web: &Pod) {
    let with_id = |id: &str| Pod {
        id: id.into(),
        ..web.clone()
    };

    note_pod_calls(side, "unknown", &with_id(&"f".repeat(64)));
    note_pod_calls(side, "empty ID", &with_id(""));
    note_pod_calls(side, "abbreviated", &with_id(&web.id[..10]));

    let stopped = side.run_pod(pod("stopped"));
    side.try_stop_pod(&stopped.id).unwrap();
    note_pod_calls(side, "stopped", &stopped);
}
