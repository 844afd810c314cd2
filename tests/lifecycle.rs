//! Tests what kubelet relies on in CRI's responses: states, filters, repeated calls and signals.

use std::collections::HashMap;
use std::time::Duration;

use lab::api::*;
use lab::node::assert_refused;
use lab::request::{app, idle, pod, volume};
use lab::runtime::{bridge, set_network};
use lab::shell::write_script;
use lab::{Code, Init, Node, call, eventually, in_node, sh};
use serde_json::json;

#[test]
fn what_is_gone_is_not_found_and_can_be_stopped_and_removed() {
    in_node(Init::Systemd, |node| {
        let web = node.run_pod(pod("web"));
        let id = node.add(&web, idle("app"));
        node.try_stop_pod(&web.id).unwrap();
        assert!(!node.is_ready(&web));
        assert_eq!(node.address(&web), "");
        assert_eq!(node.status(&id).exit_code, 137);
        assert_refused(
            node.try_create(&web, idle("late")),
            Code::FailedPrecondition,
            &["the pod is not running"],
        );

        // In the second round, each of these calls names something that is gone.
        for _ in 0..2 {
            node.remove_pod(&web.id);
            node.stop(&id, 0);
            node.remove(&id);
            node.remove_image("busybox");
        }

        let of_app = ContainerStatusRequest {
            container_id: id,
            verbose: false,
        };
        assert_refused(
            call!(node.runtime.container_status(of_app)),
            Code::NotFound,
            &["not found"],
        );

        let of_pod = PodSandboxStatusRequest {
            pod_sandbox_id: web.id,
            verbose: false,
        };
        assert_refused(
            call!(node.runtime.pod_sandbox_status(of_pod)),
            Code::NotFound,
            &["not found"],
        );
        assert_eq!(node.image("busybox"), None);
    });
}

#[test]
fn a_retry_after_a_deadline_joins_the_first_attempt() {
    in_node(Init::Systemd, |node| {
        write_script(
            "/var/cni/slow",
            "[ $CNI_COMMAND = DEL ] || \
             { echo >>/run/adds; until [ -e /run/go ]; do sleep 0.02; done; }",
        );
        node.restart_daemon(&["--cni-bin-dir", "/var/cni", "--cni-bin-dir", "/usr/lib/cni"]);
        set_network(&[bridge(), json!({"type": "slow"})]);

        // The first call times out while the plugin waits for /run/go. The second must wait for the
        // same pod, and not run the plugin again.
        let mut short_lived = lab::Request::new(RunPodSandboxRequest {
            config: Some(pod("web")),
            ..Default::default()
        });
        short_lived.set_timeout(Duration::from_millis(500));
        call!(node.runtime.run_pod_sandbox(short_lived)).unwrap_err();
        sh("(sleep 0.3; touch /run/go) >/dev/null 2>&1 &");
        let web = node.run_pod(pod("web"));
        assert_eq!(node.pods().len(), 1);
        assert_eq!(sh("wc -l </run/adds"), "1");

        // A different request under the same name is no retry.
        assert_refused(
            node.try_run_pod(pod("web").on_host_network()),
            Code::AlreadyExists,
            &[&web.id],
        );

        // The creation of an app can be repeated until the app has started.
        let id = node.try_create(&web, idle("app")).unwrap();
        assert_eq!(node.try_create(&web, idle("app")).unwrap(), id);

        node.try_start(&id).unwrap();
        assert_refused(
            node.try_create(&web, idle("app")),
            Code::AlreadyExists,
            &[&id],
        );
    });
}

/// Returns labels that have this tier, and a value with awkward characters.
fn labels(tier: &str) -> HashMap<String, String> {
    [
        ("tier".to_owned(), tier.to_owned()),
        ("odd".into(), "a\n\"b\" ü".into()),
    ]
    .into()
}

/// Returns the IDs of the apps that match a filter. An empty `pod_id` matches every pod.
fn list_apps(node: &Node, pod_id: &str, state: Option<ContainerState>, tier: &str) -> Vec<String> {
    let filter = Some(ContainerFilter {
        pod_sandbox_id: pod_id.into(),
        state: state.map(|state| ContainerStateValue {
            state: state.into(),
        }),
        label_selector: labels(tier),
        id: String::new(),
    });
    let request = ListContainersRequest { filter };
    let found = call!(node.runtime.list_containers(request)).unwrap();
    found.containers.into_iter().map(|app| app.id).collect()
}

#[test]
fn statuses_echo_the_request_and_filters_combine() {
    in_node(Init::Systemd, |node| {
        let front = node.run_pod(
            pod("front")
                .on_host_network()
                .with(|pod| pod.labels = labels("front")),
        );
        let back = node.run_pod(pod("back").with(|pod| pod.annotations = labels("back")));
        let config = idle("app")
            .mounting(volume("/var/data", "/data"))
            .with(|app| {
                app.labels = labels("a");
                app.annotations = labels("b");
            });
        let running = node.add(&front, config.clone());
        let created = node.try_create(&back, config.clone()).unwrap();
        node.restart_daemon(&[]);

        assert_eq!(node.pod_status(&back).annotations, labels("back"));

        let namespaces = node.pod_status(&front).linux.unwrap().namespaces.unwrap();
        assert_eq!(namespaces.options.unwrap().network(), NamespaceMode::Node);

        let status = node.status(&running[..12]);
        let image = node.image("busybox").unwrap();
        assert_eq!(status.labels, config.labels);
        assert_eq!(status.annotations, config.annotations);
        assert_eq!(status.mounts, config.mounts);
        assert_eq!(status.image_id, image.id);
        assert_eq!(status.image_ref, image.repo_digests[0]);
        assert_eq!(
            status.image.unwrap().image,
            "docker.io/library/busybox:latest"
        );
        assert_eq!(node.status(&created).log_path, "/var/log/pods/back/app.log");

        let is_created = Some(ContainerState::ContainerCreated);
        let is_running = Some(ContainerState::ContainerRunning);
        assert_eq!(list_apps(node, "", is_created, "a"), [created]);
        assert_eq!(list_apps(node, &front.id, None, "a"), [running]);
        assert!(list_apps(node, &front.id, None, "b").is_empty());
        assert!(list_apps(node, &back.id, is_running, "a").is_empty());

        let filter = Some(PodSandboxFilter {
            label_selector: labels("front"),
            ..Default::default()
        });
        let request = ListPodSandboxRequest { filter };
        let found = call!(node.runtime.list_pod_sandbox(request)).unwrap().items;
        assert_eq!(
            found.iter().map(|it| &it.id).collect::<Vec<_>>(),
            [&front.id]
        );
    });
}

/// Two calls stop the same app. The app gets one signal, and is killed when the shorter grace
/// period ends.
#[test]
fn a_stop_signals_once_and_the_shortest_deadline_kills() {
    in_node(Init::Systemd, |node| {
        let script = "trap 'echo signalled' USR2; echo up; while :; do sleep 0.05; done";
        let id = node.add(
            &node.run_host_network_pod(),
            app("app", script).with(|app| app.stop_signal = Signal::Sigusr2.into()),
        );
        node.wait_for_output(&id, "up\n");

        std::thread::scope(|scope| {
            scope.spawn(|| node.stop(&id, 1000));
            node.wait_for_output(&id, "signalled\n");
            node.stop(&id, 1);
        });

        let status = node.status(&id);
        assert_eq!(status.exit_code, 137);
        assert_eq!(status.stop_signal(), Signal::Sigusr2);
        assert_eq!(status.reason, "Error");
        assert_eq!(node.log(&id).stdout, "up\nsignalled\n");
    });
}

#[test]
fn command_and_environment_are_layered_on_the_images() {
    in_node(Init::Systemd, |node| {
        let image = lab::image::Image::busybox()
            .with("Entrypoint", json!(["echo", "entry"]))
            .with("Cmd", json!(["cmd"]))
            .with("WorkingDir", "/made/here")
            .with("Env", json!(["A=image", "B=image"]));
        node.publish("lab/layered:latest", &image);
        let web = node.run_pod(pod("web"));

        let run = |command: &[&str], args: &[&str]| {
            let strings = |words: &[&str]| words.iter().map(|word| word.to_string()).collect();
            let envs = [("B", &b"asked"[..]), ("RAW", b"\xff\xfe")].map(|(key, value)| KeyValue {
                key: key.into(),
                value: value.into(),
            });
            let config = ContainerConfig {
                command: strings(command),
                args: strings(args),
                envs: envs.into(),
                ..idle("app")
            };
            node.output_of(&web, config.of_image("lab/layered"))
        };

        assert_eq!(run(&[], &[]), "entry cmd");
        assert_eq!(run(&[], &["arg"]), "entry arg");
        assert_eq!(run(&["pwd"], &[]), "/made/here");
        assert_eq!(
            run(
                &["sh", "-c"],
                &["echo $A $B $HOME $HOSTNAME $(printf %s $RAW | xxd -p)"]
            ),
            "image asked /root web fffe"
        );
    });
}

#[test]
fn pods_start_and_stop_in_parallel_and_leak_no_descriptor() {
    in_node(Init::Systemd, |node| {
        let run_and_remove = |worker: u32| {
            let web = node.run_pod(pod(&format!("web-{worker}")));
            for round in 0..10 {
                assert_eq!(
                    node.output_of(&web, app("app", &format!("echo {worker} {round}"))),
                    format!("{worker} {round}")
                );
            }
            node.remove_pod(&web.id);
        };

        // The first pod makes the daemon open the descriptors that it keeps for good.
        run_and_remove(0);
        let descriptors = || {
            std::fs::read_dir(format!("/proc/{}/fd", node.daemon_pid()))
                .unwrap()
                .count()
        };

        let before = descriptors();

        std::thread::scope(|scope| {
            for worker in 1..=16 {
                scope.spawn(move || run_and_remove(worker));
            }
        });
        eventually("the daemon has closed what it opened", || {
            descriptors() <= before
        });
    });
}
