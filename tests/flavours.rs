//! Tests flavours' manifests, the fly flavour, and flavours from outside this project.

use lab::api::{ContainerState, StatusRequest};
use lab::cluster::{Cluster, container};
use lab::node::{assert_refused, built};
use lab::request::{app, idle, pod};
use lab::shell::{repository, write};
use lab::{Code, Init, call, in_node, sh};
use serde_json::json;

#[test]
fn fly_is_off_until_it_has_a_manifest_and_then_runs_under_kubelet() {
    in_node(Init::Systemd, |node| {
        assert_refused(
            node.try_run_pod_as("fly", pod("agent").on_host_network()),
            Code::InvalidArgument,
            &["no runtime handler \"fly\""],
        );

        write(
            "/etc/nacelle/stage1.d/fly.toml",
            std::fs::read(repository().join("dist/stage1.d/fly.toml")).unwrap(),
        );
        assert_refused(
            node.try_run_pod_as("fly", pod("agent")),
            Code::InvalidArgument,
            &["set hostNetwork"],
        );

        let cluster = Cluster::start(json!({}));
        cluster.add_runtime_class("fly");
        cluster.run(
            "agent",
            json!({
                "runtimeClassName": "fly",
                "hostNetwork": true,
                "containers": [container("app", "exec sleep 1000")],
            }),
        );

        // The app has the host's namespaces, but its image's files.
        let namespaces =
            "for kind in cgroup ipc net pid uts; do readlink /proc/self/ns/$kind; done";
        assert_eq!(
            cluster.kubectl(&format!(
                "exec agent -- sh -c '{namespaces}; test ! -e /etc/os-release'"
            )),
            sh(namespaces)
        );
        cluster.kubectl("delete pod agent");
    });
}

#[test]
fn an_outside_flavour_needs_no_change_in_the_daemon() {
    in_node(Init::Systemd, |node| {
        let example = built("examples/chroot_flavour");
        write(
            "/etc/nacelle/stage1.d/chroot.toml",
            format!("executable = {example:?}\nfeatures = ['host-kernel', 'host-namespaces']"),
        );

        let web = node
            .try_run_pod_as("chroot", pod("web").on_host_network())
            .unwrap();
        assert_eq!(
            node.output_of(
                &web,
                app("app", "cat /etc/group | head -n 1; test ! -e /proc/1")
            ),
            "root:x:0:"
        );

        let id = node.add(&web, app("waiter", "echo up; exec sleep 1000"));
        node.wait_for_output(&id, "up\n");

        // A running pod does not need its flavour's manifest.
        std::fs::remove_dir_all("/etc/nacelle/stage1.d").unwrap();
        node.restart_daemon(&[]);
        assert_eq!(node.status(&id).state(), ContainerState::ContainerRunning);
        assert_refused(
            node.try_exec(&id, &["true"], 0),
            Code::Unimplemented,
            &["only starts and stops apps"],
        );

        node.stop(&id, 100);
        assert_eq!(node.status(&id).exit_code, 143);

        // A pod without a record is cleaned up. The daemon leaves one if it dies after it has
        // started the unit, and before it has written anything.
        node.kill_daemon();
        std::fs::remove_dir_all(format!("/var/lib/nacelle/pods/{}", web.id)).unwrap();
        node.start_daemon(&[]);
        lab::leftovers::wait_for_none();
    });
}

#[test]
fn an_outside_flavour_can_reuse_the_supervisor_with_an_engine_of_its_own() {
    in_node(Init::Systemd, |node| {
        let example = built("examples/audit_flavour");
        write(
            "/etc/nacelle/stage1.d/audit.toml",
            format!("executable = {example:?}\nfeatures = ['host-kernel', 'own-namespaces']"),
        );
        let web = node.try_run_pod_as("audit", pod("web")).unwrap();
        let id = node.add(&web, app("waiter", "echo up; exec sleep 1000"));
        node.wait_for_output(&id, "up\n");

        let answer = node.try_exec(&id, &["echo", "hello"], 0).unwrap();
        assert_eq!(answer.stdout, b"hello\n");

        let record = std::fs::read(format!("/var/lib/nacelle/pods/{}/audit.log", web.id)).unwrap();
        let record: serde_json::Value = serde_json::from_slice(&record).unwrap();
        assert_eq!(record, json!({"app": id, "args": ["echo", "hello"]}));
    });
}

#[test]
fn a_broken_manifest_disables_only_its_flavour_and_no_annotation_selects_one() {
    in_node(Init::Systemd, |node| {
        write(
            "/etc/nacelle/stage1.d/broken.toml",
            "\u{feff}\r\nfeatures = ['wings']\r\n",
        );
        write(
            "/etc/nacelle/stage1.d/absent.toml",
            "executable = '/var/absent'\nfeatures = ['own-namespaces']",
        );
        assert_refused(
            node.try_run_pod_as("broken", pod("web")),
            Code::FailedPrecondition,
            &["broken.toml:2: features: unknown variant `wings`"],
        );
        assert_refused(
            node.try_run_pod_as("absent", pod("web")),
            Code::FailedPrecondition,
            &["find /var/absent"],
        );
        assert_refused(
            node.try_run_pod_as("../config", pod("web")),
            Code::InvalidArgument,
            &["no runtime handler"],
        );

        let handlers = call!(node.runtime.status(StatusRequest::default()))
            .unwrap()
            .runtime_handlers;
        let mut listed = Vec::new();
        for handler in &handlers {
            let features = handler.features.unwrap();
            listed.push((handler.name.as_str(), features.recursive_read_only_mounts));
        }

        assert_eq!(listed, [("", true), ("absent", false), ("ns", true)]);

        // The flavour `absent` cannot run, so this pod starts only if its annotations are ignored.
        let hints = ["io.kubernetes.cri.runtime-handler", "nacelle/stage1"]
            .map(|key| (key.to_owned(), "absent".to_owned()));
        node.add(
            &node.run_pod(pod("web").with(|pod| pod.annotations = hints.into())),
            idle("app"),
        );
    });
}
