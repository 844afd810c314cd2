//! Notes the responses to requests that are repeated or incomplete.

use lab::api::*;
use lab::call;
use lab::client::Pod;
use lab::request::{app, idle, pod};
use lab::twin::Side;

use super::note_code;

/// Notes the codes for a request that repeats that of `web`, and for those that are incomplete.
pub fn note_odd_pod_requests(side: &Side, web: &Pod) {
    note_code(
        side,
        "RunPodSandbox: repeated",
        side.try_run_pod(web.config.clone()),
    );
    note_code(
        side,
        "RunPodSandbox: name taken",
        side.try_run_pod(pod("quick")),
    );

    let empty = RunPodSandboxRequest::default();
    note_code(
        side,
        "RunPodSandbox: no configuration",
        call!(side.runtime.run_pod_sandbox(empty)),
    );
    note_code(
        side,
        "RunPodSandbox: unknown handler",
        side.try_run_pod_as("absent", pod("handled")),
    );

    let bare = |metadata| PodSandboxConfig {
        metadata,
        ..Default::default()
    };

    note_code(
        side,
        "RunPodSandbox: no metadata",
        side.try_run_pod(bare(None)),
    );
    note_code(
        side,
        "RunPodSandbox: empty metadata",
        side.try_run_pod(bare(Some(PodSandboxMetadata::default()))),
    );
}

/// Notes the codes for creating and starting an app twice, and for an exec with no command.
pub fn note_repeated_app_requests(side: &Side, web: &Pod) {
    let id = side.try_create(web, idle("app")).unwrap();
    note_code(
        side,
        "CreateContainer: repeated",
        side.try_create(web, idle("app")),
    );
    note_code(
        side,
        "CreateContainer: name taken",
        side.try_create(web, app("app", "true")),
    );

    side.try_start(&id).unwrap();
    note_code(side, "StartContainer: repeated", side.try_start(&id));
    note_code(side, "ExecSync: no command", side.try_exec(&id, &[], 0));
}

/// Notes the codes and the log paths for requests that each lack something.
pub fn note_incomplete_app_requests(side: &Side, web: &Pod) {
    for (name, config) in [
        ("no metadata", idle("a").with(|app| app.metadata = None)),
        (
            "empty metadata",
            idle("b").with(|app| app.metadata = Some(ContainerMetadata::default())),
        ),
        ("no image", idle("c").with(|app| app.image = None)),
        ("absent image", idle("d").of_image("absent")),
        ("no linux", idle("e").with(|app| app.linux = None)),
        ("no log", idle("f").with(|app| app.log_path.clear())),
        (
            "log in a new directory",
            idle("g").with(|app| app.log_path = "/g/./0.log".into()),
        ),
    ] {
        let added = side.try_add(web, config);
        let log_path = match &added {
            Ok(id) => side.status(id).log_path,
            Err(_) => String::new(),
        };
        side.note(format!("log path: {name}"), log_path);

        note_code(
            side,
            &format!("CreateContainer and StartContainer: {name}"),
            added,
        );
    }

    let config = Some(idle("h"));
    let request = CreateContainerRequest {
        pod_sandbox_id: web.id.clone(),
        config,
        sandbox_config: None,
    };
    note_code(
        side,
        "CreateContainer: no sandbox_config",
        call!(side.runtime.create_container(request)),
    );
}

/// Notes which pod CIDRs the runtime accepts, and its versions and configuration.
pub fn note_runtime_config(side: &Side) {
    for pod_cidr in ["", "10.1.0.0/24, fd00::/64", "10.1.0.0", "10.1.0.0/33"] {
        let runtime_config = Some(RuntimeConfig {
            network_config: Some(NetworkConfig {
                pod_cidr: pod_cidr.into(),
            }),
        });
        let request = UpdateRuntimeConfigRequest { runtime_config };
        let updated = call!(side.runtime.update_runtime_config(request));
        note_code(side, &format!("UpdateRuntimeConfig: {pod_cidr:?}"), updated);
    }

    let version = call!(side.runtime.version(VersionRequest::default())).unwrap();
    side.note(
        "versions",
        format!("{} {}", version.version, version.runtime_api_version),
    );

    let config = call!(side.runtime.runtime_config(RuntimeConfigRequest {})).unwrap();
    side.note("RuntimeConfig", format!("{config:?}"));
}
