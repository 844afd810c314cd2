//! What kubelet relies on in the answers: states, filters, repeated calls, signals.

use std::time::Duration;

use lab::api::*;
use lab::node::assert_refused;
use lab::request::{app, idle, pod, volume};
use lab::runtime::{bridge, set_network};
use lab::shell::program;
use lab::{Code, Init, call, eventually, in_node, sh};
use serde_json::json;

#[test]
fn what_is_gone_is_not_found_and_can_be_stopped_and_removed() {
    in_node(Init::Systemd, |node| {
        let web = node.run_pod(pod("web"));
        let id = node.add(&web, idle("app"));
        node.try_stop_pod(&web.id).unwrap();
        assert_eq!(
            (
                node.is_ready(&web),
                node.address(&web),
                node.status(&id).exit_code
            ),
            (false, String::new(), 137)
        );
        assert_refused(
            node.try_create(&web, idle("late")),
            Code::FailedPrecondition,
            &["the pod is not running"],
        );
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
        program(
            "/var/cni/slow",
            "[ $CNI_COMMAND = DEL ] || { echo >>/run/adds; until [ -e /run/go ]; do sleep 0.02; done; }",
        );
        node.restart_daemon(&["--cni-bin-dir", "/var/cni", "--cni-bin-dir", "/usr/lib/cni"]);
        set_network(&[bridge(), json!({"type": "slow"})]);
        let mut impatient = lab::Request::new(RunPodSandboxRequest {
            config: Some(pod("web")),
            ..Default::default()
        });
        impatient.set_timeout(Duration::from_millis(500));
        call!(node.runtime.run_pod_sandbox(impatient)).unwrap_err();
        sh("(sleep 0.3; touch /run/go) >/dev/null 2>&1 &");
        let web = node.run_pod(pod("web"));
        assert_eq!((node.pods().len(), sh("wc -l </run/adds")), (1, "1".into()));

        assert_refused(
            node.try_run_pod(pod("web").on_host_network()),
            Code::AlreadyExists,
            &[&web.id],
        );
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

#[test]
fn statuses_echo_the_request_and_filters_combine() {
    in_node(Init::Systemd, |node| {
        let labels = |tier: &str| {
            [
                ("tier".to_owned(), tier.to_owned()),
                ("odd".into(), "a\n\"b\" ü".into()),
            ]
            .into()
        };
        let front = node.run_pod(
            pod("front")
                .on_host_network()
                .with(|pod| pod.labels = labels("front")),
        );
        let back = node.run_pod(pod("back").with(|pod| pod.annotations = labels("back")));
        let config = idle("app")
            .mounting(volume("/var/data", "/data"))
            .with(|app| (app.labels, app.annotations) = (labels("a"), labels("b")));
        let running = node.add(&front, config.clone());
        let created = node.try_create(&back, config.clone()).unwrap();
        node.restart_daemon(&[]);

        assert_eq!(node.pod_status(&back).annotations, labels("back"));
        assert_eq!(
            node.pod_status(&front)
                .linux
                .unwrap()
                .namespaces
                .unwrap()
                .options
                .unwrap()
                .network(),
            NamespaceMode::Node
        );
        let (status, image) = (node.status(&running[..12]), node.image("busybox").unwrap());
        assert_eq!(
            (&status.labels, &status.annotations, &status.mounts),
            (&config.labels, &config.annotations, &config.mounts)
        );
        assert_eq!(
            (&status.image_id, &status.image_ref),
            (&image.id, &image.repo_digests[0])
        );
        assert_eq!(
            status.image.unwrap().image,
            "docker.io/library/busybox:latest"
        );
        assert_eq!(node.status(&created).log_path, "/var/log/pods/back/app.log");

        let apps = |pod_id: &str, state: Option<ContainerState>, tier: &str| {
            let state = state.map(|state| ContainerStateValue {
                state: state.into(),
            });
            let filter = Some(ContainerFilter {
                pod_sandbox_id: pod_id.into(),
                state,
                label_selector: labels(tier),
                id: String::new(),
            });
            let found = call!(
                node.runtime
                    .list_containers(ListContainersRequest { filter })
            )
            .unwrap()
            .containers;
            found.into_iter().map(|app| app.id).collect::<Vec<_>>()
        };
        assert_eq!(
            apps("", Some(ContainerState::ContainerCreated), "a"),
            [created]
        );
        assert_eq!(apps(&front.id, None, "a"), [running]);
        assert!(
            apps(&front.id, None, "b").is_empty()
                && apps(&back.id, Some(ContainerState::ContainerRunning), "a").is_empty()
        );
        let filter = Some(PodSandboxFilter {
            label_selector: labels("front"),
            ..Default::default()
        });
        let found = call!(
            node.runtime
                .list_pod_sandbox(ListPodSandboxRequest { filter })
        )
        .unwrap()
        .items;
        assert_eq!(
            found.iter().map(|it| &it.id).collect::<Vec<_>>(),
            [&front.id]
        );
    });
}

#[test]
fn a_stop_signals_once_and_the_shortest_deadline_kills() {
    in_node(Init::Systemd, |node| {
        let script = "trap 'echo signalled' USR2; echo up; while :; do sleep 0.05; done";
        let id = node.add(
            &node.quick_pod(),
            app("app", script).with(|app| app.stop_signal = Signal::Sigusr2.into()),
        );
        node.wait_for_output(&id, "up\n");
        std::thread::scope(|scope| {
            scope.spawn(|| node.stop(&id, 1000));
            node.wait_for_output(&id, "signalled\n");
            node.stop(&id, 1);
        });
        let status = node.status(&id);
        assert_eq!(
            (
                status.exit_code,
                status.stop_signal(),
                status.reason.as_str()
            ),
            (137, Signal::Sigusr2, "Error")
        );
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
fn pods_come_and_go_in_parallel() {
    in_node(Init::Systemd, |node| {
        let churn = |worker: u32| {
            let web = node.run_pod(pod(&format!("web-{worker}")));
            for round in 0..10 {
                assert_eq!(
                    node.output_of(&web, app("app", &format!("echo {worker} {round}"))),
                    format!("{worker} {round}")
                );
            }
            node.remove_pod(&web.id);
        };
        churn(0);
        let descriptors = || {
            std::fs::read_dir(format!("/proc/{}/fd", node.daemon_pid()))
                .unwrap()
                .count()
        };
        let before = descriptors();
        std::thread::scope(|scope| {
            (1..=16).for_each(|worker| drop(scope.spawn(move || churn(worker))))
        });
        eventually("the daemon has closed what it opened", || {
            descriptors() <= before
        });
    });
}
