//! An error that may pass costs no pod, app or exit code, and damage costs only its own pod.

use std::thread;
use std::time::Duration;

use lab::api::{
    ContainerState, NetworkConfig, RuntimeConfig, StatusRequest, UpdateContainerResourcesRequest,
    UpdateRuntimeConfigRequest,
};
use lab::client::Pod;
use lab::image::{Image, Layer};
use lab::inject::{MALFORMED_FRAME, answer_next_connection, break_reads, mend_reads};
use lab::node::assert_refused;
use lab::request::{app, idle, pod};
use lab::runtime::{bridge, set_network};
use lab::{Code, Init, Node, call, eventually, in_node, sh};
use serde_json::json;

const STORE: &str = "/var/lib/nacelle";
const EIO: &[&str] = &["Input/output error"];

fn pod_file(pod: &Pod, name: &str) -> String {
    format!("{STORE}/pods/{}/{name}", pod.id)
}

fn app_file(pod: &Pod, id: &str, name: &str) -> String {
    pod_file(pod, &format!("apps/{id}/{name}"))
}

fn is_alive(pid: i64) -> bool {
    std::fs::exists(format!("/proc/{pid}")).unwrap()
}

fn set_aside() -> String {
    sh(&format!("ls {STORE}/damaged"))
}

/// Returns the message of the condition that reports unread records, if there is one.
fn recovery_problem(node: &Node) -> Option<String> {
    let response = call!(node.runtime.status(StatusRequest::default())).unwrap();
    let conditions = response.status.unwrap().conditions;
    let found = conditions
        .into_iter()
        .find(|condition| condition.r#type == "PodsRecovered")?;
    Some(found.message)
}

fn wait_until_all_is_read(node: &Node) {
    eventually("every record is read", || recovery_problem(node).is_none());
}

/// Runs `call`, and for its first moments keeps the process `pid` from opening any file.
fn while_short_of_descriptors(pid: impl std::fmt::Display, call: impl FnOnce() + Send) {
    let limit = sh(&format!(
        "prlimit --pid {pid} --nofile --output SOFT --noheadings"
    ));
    sh(&format!("prlimit --pid {pid} --nofile=0:"));
    thread::scope(|scope| {
        scope.spawn(call);
        thread::sleep(Duration::from_millis(500));
        sh(&format!("prlimit --pid {pid} --nofile={}:", limit.trim()));
    });
}

#[test]
fn a_lack_of_descriptors_costs_no_stop_signal_and_no_exit_code() {
    in_node(Init::Systemd, |node| {
        let web = node.run_pod(pod("web"));
        let script = "trap 'exit 3' TERM; echo up; sleep 1000 & wait";
        let graceful = node.add(&web, app("graceful", script));
        let killed = node.add(&web, idle("killed"));
        node.wait_for_output(&graceful, "up\n");

        while_short_of_descriptors(node.supervisor_pid(&web), || {
            assert_eq!(node.exec(&killed, "hostname"), "web");
        });

        while_short_of_descriptors(node.daemon_pid(), || node.stop(&graceful, 100));
        assert_eq!(node.status(&graceful).exit_code, 3);

        while_short_of_descriptors(node.daemon_pid(), || node.try_stop_pod(&web.id).unwrap());
        assert_eq!(node.status(&killed).exit_code, 137);
    });
}

#[test]
fn a_resize_that_cannot_be_recorded_changes_nothing() {
    in_node(Init::Systemd, |node| {
        let web = node.run_host_network_pod();
        let id = node
            .try_create(&web, idle("app").limited_to_mib(64))
            .unwrap();
        let limit_in_spec = || {
            let spec = app_file(&web, &id, "config.json");
            sh(&format!("jq .linux.resources.memory.limit {spec}"))
        };
        let before = limit_in_spec();

        break_reads(&app_file(&web, &id, "app.json"));
        let request = UpdateContainerResourcesRequest {
            container_id: id.clone(),
            linux: Some(idle("app").limited_to_mib(32).resources().clone()),
            ..Default::default()
        };
        let outcome = call!(node.runtime.update_container_resources(request));
        mend_reads(&app_file(&web, &id, "app.json"));
        assert_refused(outcome, Code::Unknown, EIO);
        assert_eq!(limit_in_spec(), before);
    });
}

#[test]
fn an_unread_pod_keeps_its_apps_and_their_layers() {
    in_node(Init::Systemd, |node| {
        let image = Image::busybox().layer(Layer::default().file("mark", "held"));
        let image_id = node.publish("lab/app:latest", &image);
        let web = node.run_pod(pod("web"));
        let id = node.add(&web, idle("app").of_image("lab/app"));
        let pid = node.pid(&id);
        node.remove_image(&image_id);

        break_reads(&pod_file(&web, "pod.json"));
        node.restart_daemon(&[]);
        assert_eq!(node.pods(), []);
        assert!(recovery_problem(node).unwrap().contains(&web.id));
        assert_refused(node.try_stop_pod(&web.id), Code::Unavailable, EIO);
        assert_refused(node.try_remove(&id), Code::Unavailable, EIO);

        // Removing an app starts a collection of layers.
        let other = node.run_pod(pod("other"));
        assert_eq!(node.output_of(&other, app("app", "echo fine")), "fine");
        node.remove_pod(&other.id);

        mend_reads(&pod_file(&web, "pod.json"));
        wait_until_all_is_read(node);
        assert!(node.is_ready(&web));
        assert_eq!(node.pid(&id), pid);
        assert_eq!(node.exec(&id, "cat /mark"), "held");
        assert_eq!(set_aside(), "");
    });
}

#[test]
fn an_unread_pod_is_not_started_a_second_time() {
    in_node(Init::Systemd, |node| {
        let like_kubelets = |name: &str| {
            let slice = format!("kubepods-poduid_{name}.slice");
            pod(name).with(|it| it.linux().cgroup_parent = slice)
        };
        let database = node.run_pod(like_kubelets("database"));
        break_reads(&pod_file(&database, "pod.json"));
        node.restart_daemon(&[]);

        let again = node.try_run_pod(like_kubelets("database"));
        assert_refused(again.map(drop), Code::Unavailable, &["running already"]);
        node.run_pod(like_kubelets("other"));

        mend_reads(&pod_file(&database, "pod.json"));
        wait_until_all_is_read(node);
    });
}

#[test]
fn an_unread_app_runs_on_and_its_exit_is_not_missed() {
    in_node(Init::Systemd, |node| {
        let web = node.run_host_network_pod();
        let neighbour = node.add(&web, idle("neighbour"));
        for name in ["app.json", "status"] {
            let id = node.add(&web, idle(name));
            let pid = node.pid(&id);

            break_reads(&app_file(&web, &id, name));
            node.restart_daemon(&[]);
            assert!(is_alive(pid));
            assert!(node.apps().iter().all(|listed| listed.id != id));
            assert_refused(node.try_status(&id), Code::Unavailable, EIO);
            assert_refused(node.try_create(&web, idle(name)), Code::Unavailable, EIO);
            assert_eq!(node.exec(&neighbour, "echo fine"), "fine");

            mend_reads(&app_file(&web, &id, name));
            sh(&format!("kill -KILL {pid}"));
            wait_until_all_is_read(node);
            assert_eq!(node.wait_for_exit(&id).exit_code, 137);
        }
        assert_eq!(set_aside(), "");
    });
}

#[test]
fn an_unread_app_of_a_pod_that_was_stopped_meanwhile_has_exited() {
    in_node(Init::Systemd, |node| {
        let web = node.run_host_network_pod();
        let id = node.add(&web, idle("app"));
        break_reads(&app_file(&web, &id, "app.json"));
        node.restart_daemon(&[]);
        node.try_stop_pod(&web.id).unwrap();

        mend_reads(&app_file(&web, &id, "app.json"));
        wait_until_all_is_read(node);
        assert_eq!(node.status(&id).state(), ContainerState::ContainerExited);
    });
}

#[test]
fn an_unreadable_status_file_does_not_replace_an_exit_code() {
    in_node(Init::Systemd, |node| {
        let web = node.run_host_network_pod();
        let id = node.add(&web, idle("app"));
        let status = app_file(&web, &id, "status");

        // This is an exit that the supervisor recorded, and was killed before it could report.
        let recorded = r#"'.finished_at = .started_at + 1 | .exit_code = 7'"#;
        sh(&format!(
            "line=$(tail -n 1 {status} | jq --compact-output {recorded}); printf '\\n%s' \"$line\" >>{status}"
        ));
        break_reads(&status);
        sh(&format!("kill -KILL {}", node.supervisor_pid(&web)));
        node.try_stop_pod(&web.id).unwrap();

        mend_reads(&status);
        assert_eq!(node.wait_for_exit(&id).exit_code, 7);
    });
}

#[test]
fn a_start_that_fails_on_a_read_error_can_be_repeated() {
    in_node(Init::Systemd, |node| {
        let web = node.run_host_network_pod();
        let id = node.try_create(&web, app("app", "echo up")).unwrap();
        // Only a daemon that has not created the app reads this file.
        node.restart_daemon(&[]);
        break_reads(&app_file(&web, &id, "start.pb"));
        assert_refused(node.try_start(&id), Code::Unavailable, EIO);

        mend_reads(&app_file(&web, &id, "start.pb"));
        node.try_start(&id).unwrap();
        node.wait_for_output(&id, "up\n");
    });
}

#[test]
fn a_pod_whose_apps_directory_is_a_file_is_set_aside_and_the_others_are_served() {
    in_node(Init::Systemd, |node| {
        let sound = node.run_pod(pod("sound"));
        let kept = node.add(&sound, idle("app"));
        let damaged = node.run_pod(pod("damaged"));
        let pid = node.pid(&node.add(&damaged, idle("app")));

        let apps = pod_file(&damaged, "apps");
        sh(&format!("mv {apps} {apps}.moved; touch {apps}"));
        node.restart_daemon(&[]);
        assert_eq!(node.exec(&kept, "hostname"), "sound");
        assert_eq!(node.pods().len(), 1);
        eventually("it is set aside", || set_aside().contains(&damaged.id));
        eventually("its app is gone", || !is_alive(pid));
    });
}

#[test]
fn a_malformed_frame_or_a_closed_connection_is_not_a_supervisors_death() {
    in_node(Init::Systemd, |node| {
        let web = node.run_pod(pod("web"));
        for (name, answer) in [("malformed", MALFORMED_FRAME), ("closed", &[])] {
            let id = node.add(&web, idle(name));
            node.kill_daemon();
            let answered = answer_next_connection(&web.id, answer);
            node.start_daemon(&[]);
            answered.join().unwrap();

            // Only a new watch can tell the daemon of this exit.
            sh(&format!("kill -KILL {}", node.pid(&id)));
            assert_eq!(node.wait_for_exit(&id).exit_code, 137);
            assert!(node.is_ready(&web));
        }
    });
}

#[test]
fn the_pod_cidrs_are_not_forgotten_after_a_read_error() {
    in_node(Init::Systemd, |node| {
        let mut plugin = bridge();
        plugin["capabilities"] = json!({"ipRanges": true});
        plugin["ipam"] = json!({"type": "host-local"});
        set_network(&[plugin]);
        let pod_cidr = "10.77.0.0/24".into();
        let runtime_config = Some(RuntimeConfig {
            network_config: Some(NetworkConfig { pod_cidr }),
        });
        let request = UpdateRuntimeConfigRequest { runtime_config };
        call!(node.runtime.update_runtime_config(request)).unwrap();

        let file = format!("{STORE}/pod-cidr.json");
        break_reads(&file);
        node.restart_daemon(&[]);
        let refused = node.try_run_pod(pod("web"));
        assert_refused(refused.map(drop), Code::Unavailable, EIO);

        mend_reads(&file);
        let web = node.run_pod(pod("web"));
        assert!(node.address(&web).starts_with("10.77.0."));
    });
}
