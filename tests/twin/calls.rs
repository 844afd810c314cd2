//! CRI's answers and error codes.

use lab::api::*;
use lab::request::{app, idle, pod, volume};
use lab::twin::{Side, twin};
use lab::{Status, call, sh};

fn code<T>(outcome: Result<T, Status>) -> String {
    outcome.map_or_else(|status| format!("{:?}", status.code()), |_| "Ok".into())
}

/// Makes every call that takes a container's ID, those that change its state last.
fn note_app_calls(side: &Side, state: &str, id: &str) {
    let note = |call: &str, code: String| side.note(format!("code of {call}: {state}"), code);
    let container_id = || id.to_owned();
    note("ContainerStatus", code(side.try_status(id)));
    note(
        "ContainerStats",
        code(call!(side.runtime.container_stats(ContainerStatsRequest {
            container_id: container_id()
        }))),
    );
    note("ExecSync", code(side.try_exec(id, &["true"], 0)));
    let exec = ExecRequest {
        container_id: container_id(),
        cmd: vec!["true".into()],
        stdout: true,
        ..Default::default()
    };
    note("Exec", code(call!(side.runtime.exec(exec.clone()))));
    note(
        "Exec with no stream",
        code(call!(side.runtime.exec(ExecRequest {
            stdout: false,
            ..exec
        }))),
    );
    let attach = AttachRequest {
        container_id: container_id(),
        stdout: true,
        ..Default::default()
    };
    note("Attach", code(call!(side.runtime.attach(attach))));
    let reopen = ReopenContainerLogRequest {
        container_id: container_id(),
    };
    note(
        "ReopenContainerLog",
        code(call!(side.runtime.reopen_container_log(reopen))),
    );
    note(
        "UpdateContainerResources",
        code(resize(
            side,
            id,
            LinuxContainerResources {
                cpu_shares: 512,
                ..Default::default()
            },
        )),
    );
    note("StopContainer", code(side.try_stop(id, -1)));
    note("StartContainer after a stop", code(side.try_start(id)));
    note("RemoveContainer", code(side.try_remove(id)));
}

/// Likewise for a sandbox's ID.
fn note_pod_calls(side: &Side, state: &str, pod: &lab::client::Pod) {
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
        let web = side.quick_pod();
        note_app_calls(side, "unknown", &"f".repeat(64));
        note_app_calls(side, "empty ID", "");
        note_app_calls(side, "a pod's ID", &web.id);
        note_app_calls(
            side,
            "created",
            &side.try_create(&web, idle("created")).unwrap(),
        );
        note_app_calls(side, "running", &side.add(&web, idle("running")));
        note_app_calls(
            side,
            "abbreviated",
            &side.add(&web, idle("abbreviated"))[..10],
        );
        let exited = side.add(&web, app("exited", "true"));
        side.wait_for_exit(&exited);
        note_app_calls(side, "exited", &exited);

        let with_id = |id: &str| lab::client::Pod {
            id: id.into(),
            ..web.clone()
        };
        note_pod_calls(side, "unknown", &with_id(&"f".repeat(64)));
        note_pod_calls(side, "empty ID", &with_id(""));
        note_pod_calls(side, "abbreviated", &with_id(&web.id[..10]));
        let stopped = side.run_pod(pod("stopped"));
        side.try_stop_pod(&stopped.id).unwrap();
        note_pod_calls(side, "stopped", &stopped);
    });
}

#[test]
fn repeated_and_incomplete_requests() {
    twin(|side| {
        let note = |call: &str, code: String| side.note(format!("code of {call}"), code);
        let web = side.quick_pod();
        note(
            "RunPodSandbox: repeated",
            code(side.try_run_pod(web.config.clone())),
        );
        note(
            "RunPodSandbox: name taken",
            code(side.try_run_pod(pod("quick"))),
        );
        note(
            "RunPodSandbox: no configuration",
            code(call!(
                side.runtime
                    .run_pod_sandbox(RunPodSandboxRequest::default())
            )),
        );
        note(
            "RunPodSandbox: unknown handler",
            code(side.try_run_pod_as("absent", pod("handled"))),
        );
        let bare = |metadata| PodSandboxConfig {
            metadata,
            ..Default::default()
        };
        note(
            "RunPodSandbox: no metadata",
            code(side.try_run_pod(bare(None))),
        );
        note(
            "RunPodSandbox: empty metadata",
            code(side.try_run_pod(bare(Some(PodSandboxMetadata::default())))),
        );

        let id = side.try_create(&web, idle("app")).unwrap();
        note(
            "CreateContainer: repeated",
            code(side.try_create(&web, idle("app"))),
        );
        note(
            "CreateContainer: name taken",
            code(side.try_create(&web, app("app", "true"))),
        );
        side.try_start(&id).unwrap();
        note("StartContainer: repeated", code(side.try_start(&id)));
        note("ExecSync: no command", code(side.try_exec(&id, &[], 0)));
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
            let added = side.try_add(&web, config);
            side.note(
                format!("log path: {name}"),
                added
                    .as_ref()
                    .map(|id| side.status(id).log_path)
                    .unwrap_or_default(),
            );
            note(
                &format!("CreateContainer and StartContainer: {name}"),
                code(added),
            );
        }
        let config = Some(idle("h"));
        let request = CreateContainerRequest {
            pod_sandbox_id: web.id.clone(),
            config,
            sandbox_config: None,
        };
        note(
            "CreateContainer: no sandbox_config",
            code(call!(side.runtime.create_container(request))),
        );

        for pod_cidr in ["", "10.1.0.0/24, fd00::/64", "10.1.0.0", "10.1.0.0/33"] {
            let runtime_config = Some(RuntimeConfig {
                network_config: Some(NetworkConfig {
                    pod_cidr: pod_cidr.into(),
                }),
            });
            let updated = call!(
                side.runtime
                    .update_runtime_config(UpdateRuntimeConfigRequest { runtime_config })
            );
            note(&format!("UpdateRuntimeConfig: {pod_cidr:?}"), code(updated));
        }
        let version = call!(side.runtime.version(VersionRequest::default())).unwrap();
        side.note(
            "versions",
            format!("{} {}", version.version, version.runtime_api_version),
        );
        let config = call!(side.runtime.runtime_config(RuntimeConfigRequest {})).unwrap();
        side.note("RuntimeConfig", format!("{config:?}"));
    });
}

/// Each field on its own, but for the IDs and the values of the times.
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

#[test]
fn statuses_and_filters() {
    twin(|side| {
        let labelled = |tier: &str| [("tier".to_owned(), tier.to_owned())].into();
        let front = side.run_pod(
            pod("front").with(|pod| (pod.labels, pod.annotations) = (labelled("a"), labelled("b"))),
        );
        let back = side.quick_pod();
        let config = idle("running")
            .limited_to_mib(64)
            .mounting(volume("/var/data/b", "/data/b"))
            .mounting(volume("/var/data", "/data"))
            .with(|app| (app.labels, app.annotations) = (labelled("a"), labelled("b")))
            .with(|app| app.image.as_mut().unwrap().user_specified_image = "busybox".into())
            .with(|app| (app.resources().cpu_shares, app.resources().oom_score_adj) = (256, 900));
        let running = side.try_create(&front, config).unwrap();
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
            &back,
            app("exited", "exit 3").with(|app| app.stop_signal = Signal::Sigrtminplus3.into()),
        );
        side.wait_for_exit(&exited);
        side.expect(
            "resizing an app that has exited",
            code(resize(side, &exited, quota)),
            "Ok",
        );
        note_status(side, "exited", &exited);

        // Among 17 IDs, two begin alike.
        let mut ids = vec![running.clone(), exited];
        let ambiguous = loop {
            let id = side
                .try_create(&back, idle(&format!("spare-{}", ids.len())))
                .unwrap();
            if ids.iter().any(|other| other[..1] == id[..1]) {
                ids.push(id.clone());
                break id[..1].to_owned();
            }
            ids.push(id);
        };
        let listed = |key: &str, filter: ContainerFilter| {
            let found = call!(side.runtime.list_containers(ListContainersRequest {
                filter: Some(filter)
            }));
            let names = found.map(|it| {
                Vec::from_iter(
                    it.containers
                        .into_iter()
                        .map(|app| app.metadata.unwrap().name),
                )
            });
            side.note(
                format!("ListContainers: {key}"),
                format!("{:?}", names.map_err(|status| status.code())),
            );
        };
        listed(
            "ambiguous ID",
            ContainerFilter {
                id: ambiguous.clone(),
                ..Default::default()
            },
        );
        side.note(
            "code of ContainerStatus: ambiguous",
            code(side.try_status(&ambiguous)),
        );
        side.note(
            "code of RemoveContainer: ambiguous",
            code(side.try_remove(&ambiguous)),
        );
        ids[2..].iter().for_each(|id| side.remove(id));

        listed(
            "abbreviated ID",
            ContainerFilter {
                id: running[..10].into(),
                ..Default::default()
            },
        );
        listed(
            "unknown ID",
            ContainerFilter {
                id: "absent".into(),
                ..Default::default()
            },
        );
        listed(
            "abbreviated pod",
            ContainerFilter {
                pod_sandbox_id: back.id[..10].into(),
                ..Default::default()
            },
        );
        listed(
            "another pod's",
            ContainerFilter {
                id: running.clone(),
                pod_sandbox_id: back.id.clone(),
                ..Default::default()
            },
        );
        listed(
            "label",
            ContainerFilter {
                label_selector: labelled("a"),
                ..Default::default()
            },
        );
        listed(
            "empty label",
            ContainerFilter {
                label_selector: labelled(""),
                ..Default::default()
            },
        );
        let state = Some(ContainerStateValue {
            state: ContainerState::ContainerExited.into(),
        });
        listed(
            "state",
            ContainerFilter {
                state,
                ..Default::default()
            },
        );
        let entry = side
            .apps()
            .into_iter()
            .find(|app| app.id == running)
            .unwrap();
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

        let stats = call!(
            side.runtime
                .list_container_stats(ListContainerStatsRequest::default())
        )
        .unwrap()
        .stats;
        let mut names = Vec::from_iter(
            stats
                .into_iter()
                .map(|it| it.attributes.unwrap().metadata.unwrap().name),
        );
        names.sort();
        side.note("ListContainerStats", names.join(" "));

        let request = PodSandboxStatusRequest {
            pod_sandbox_id: front.id.clone(),
            verbose: true,
        };
        let info: serde_json::Value = call!(side.runtime.pod_sandbox_status(request))
            .unwrap()
            .info["info"]
            .parse()
            .unwrap();
        side.note(
            "addresses for crictl inspectp",
            &info["cniResult"]["Interfaces"]["eth0"]["IPConfigs"],
        );

        side.try_stop_pod(&back.id).unwrap();
        for (name, pod) in [("ready", &front), ("stopped", &back)] {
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
            let found = call!(
                side.runtime
                    .list_pod_sandbox(ListPodSandboxRequest { filter })
            )
            .unwrap()
            .items;
            side.note(
                format!("ListPodSandbox: {name}"),
                format!("{:?}", Vec::from_iter(found.iter().map(|it| &it.metadata))),
            );
        }
    });
}

#[test]
fn stops_exits_and_what_the_journal_keeps_of_them() {
    twin(|side| {
        let web = side.quick_pod();
        let ending = |id: &str| {
            let status = side.wait_for_exit(id);
            format!(
                "{} {} {:?}",
                status.exit_code,
                status.reason,
                side.log(id).stdout
            )
        };
        // Only nacelle's lines are known by their words. containerd has the same facts in its own.
        let is_logged = |id: &str, words: &[&str]| {
            let says_it = |line: &str| {
                line.contains(&id[..12]) && words.iter().all(|word| line.contains(word))
            };
            if side.is_nacelle() {
                lab::eventually(&format!("the journal says {words:?}"), || {
                    side.journal().lines().any(says_it)
                });
            }
        };
        let trapping = |action: &str| {
            format!(
                "trap '{action}' TERM; trap 'exit 8' USR1; echo up; while :; do sleep 0.05; done"
            )
        };
        let stopped = |config: ContainerConfig, grace: i64| {
            let id = side.add(&web, config);
            side.wait_for_output(&id, "up\n");
            side.stop(&id, grace);
            id
        };

        let polite = stopped(app("polite", &trapping("exit 7")), 30);
        side.expect("stopped politely", ending(&polite), r#"7 Error "up\n""#);
        let caller = format!(
            "by={}[{}]",
            sh(&format!("cat /proc/{}/comm", std::process::id())),
            std::process::id()
        );
        is_logged(
            &polite,
            &["Stop requested", &caller, "grace_seconds=30", "signal=15"],
        );
        is_logged(&polite, &["Stopped", "exit_code=7", "reason=Error"]);

        let stubborn = stopped(app("stubborn", &trapping("echo no")), 1);
        side.expect(
            "killed after the grace",
            ending(&stubborn),
            r#"137 Error "up\nno\n""#,
        );
        is_logged(&stubborn, &["Killing", "grace_seconds=1"]);
        side.note(
            "killed without grace",
            ending(&stopped(app("graceless", &trapping("exit 7")), 0)),
        );
        let own_signal =
            app("own", &trapping("exit 7")).with(|app| app.stop_signal = Signal::Sigusr1.into());
        side.note(
            "stopped by its own signal",
            ending(&stopped(own_signal, 30)),
        );

        side.note(
            "completed",
            ending(&side.add(&web, app("completed", "true"))),
        );
        side.note(
            "exit code 137",
            ending(&side.add(&web, app("mimic", "exit 137"))),
        );
        // containerd needs a moment to begin watching for OOM kills.
        let hog = "sleep 0.5; dd if=/dev/zero of=/dev/null bs=128M count=1";
        let killed = side.add(
            &web,
            app("hog", &format!("{hog}; sleep 0.5; exit 137")).limited_to_mib(32),
        );
        side.expect("out of memory", ending(&killed), r#"137 OOMKilled """#);
        is_logged(
            &killed,
            &[
                "Stopped",
                "exit_code=137",
                "reason=OOMKilled",
                "memory_limit_of=\"app\"",
            ],
        );
        let survivor = side.add(
            &web,
            app("survivor", &format!("{hog}; sleep 0.5")).limited_to_mib(32),
        );
        side.note("outlived an OOM kill of its child", ending(&survivor));

        side.try_stop_pod(&web.id).unwrap();
        is_logged(&web.id, &["Stop requested", &caller]);
    });
}

#[test]
fn events_and_calls_about_the_whole_node() {
    twin(|side| {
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

        // containerd sends no headers before the first event, so the call is made beside the rest.
        let (sender, events) = std::sync::mpsc::channel();
        let cri = lab::Cri::clone(side);
        std::thread::spawn(move || {
            let mut stream = call!(cri.runtime.get_container_events(GetEventsRequest {})).unwrap();
            while let Ok(Some(event)) = cri.block_on(stream.message()) {
                let _ = sender.send(event);
            }
        });
        lab::eventually("events come", || {
            side.remove_pod(&side.quick_pod().id);
            events.try_recv().is_ok()
        });

        let web = side.run_pod(pod("web"));
        let id = side.add(&web, idle("app"));
        let note = |call: &str, code: String| side.note(format!("code of {call}"), code);
        note(
            "ListPodSandboxStats",
            code(call!(side.runtime.list_pod_sandbox_stats(
                ListPodSandboxStatsRequest::default()
            ))),
        );
        note(
            "ListMetricDescriptors",
            code(call!(
                side.runtime
                    .list_metric_descriptors(ListMetricDescriptorsRequest {})
            )),
        );
        note(
            "ListPodSandboxMetrics",
            code(call!(
                side.runtime
                    .list_pod_sandbox_metrics(ListPodSandboxMetricsRequest {})
            )),
        );
        note(
            "StreamPodSandboxes",
            code(call!(
                side.runtime
                    .stream_pod_sandboxes(StreamPodSandboxesRequest::default())
            )),
        );
        note(
            "StreamContainers",
            code(call!(
                side.runtime
                    .stream_containers(StreamContainersRequest::default())
            )),
        );
        let checkpoint = CheckpointContainerRequest {
            container_id: "absent".into(),
            ..Default::default()
        };
        note(
            "CheckpointContainer",
            code(call!(side.runtime.checkpoint_container(checkpoint))),
        );
        side.stop(&id, 0);
        side.remove(&id);
        side.remove_pod(&web.id);

        let (mut of_pod, mut of_app) = (Vec::new(), Vec::new());
        while of_pod.last() != Some(&ContainerEventType::ContainerDeletedEvent) {
            let event = events.recv_timeout(lab::shell::patience()).unwrap();
            if event.container_id == web.id {
                of_pod.push(event.container_event_type());
            } else if event.container_id == id {
                of_app.push(event.container_event_type());
            }
        }
        side.note("events of a pod", format!("{of_pod:?}"));
        side.note("events of an app", format!("{of_app:?}"));
    });
}
