//! Tests the real-time scheduling that a pod asks for in an annotation.

use lab::api::PodSandboxConfig;
use lab::node::{assert_refused, is_emulated};
use lab::request::{idle, number, pod};
use lab::{Code, Init, in_node, sh};

fn asking(name: &str, annotations: &[(&str, &str)]) -> PodSandboxConfig {
    pod(name).with(|pod| {
        for (suffix, value) in annotations {
            pod.annotations
                .insert(format!("nacelle/real-time{suffix}"), (*value).into());
        }
    })
}

#[test]
fn a_pod_gets_no_more_than_the_operator_allows() {
    in_node(Init::Systemd, |node| {
        let refused = |node: &lab::Node, value: &str, cause: &str| {
            let web = node.run_pod(asking("web", &[("", value)]).on_host_network());
            let outcome = node.try_create(&web, idle("app"));
            assert_refused(
                outcome,
                Code::InvalidArgument,
                &["nacelle/real-time", cause],
            );
            node.remove_pod(&web.id);
        };
        refused(node, "fifo:1", "allows no real-time scheduling");
        node.restart_daemon(&["--max-real-time-priority", "20"]);
        refused(node, "fifo:21", "max-real-time-priority, 20");
        refused(node, "rr:0", "must be from 1");
        refused(node, "deadline:5", "fifo:PRIORITY or rr:PRIORITY");
    });
}

#[test]
#[ignore = "needs the test VM: a kernel without RT_GROUP_SCHED, on which a pod may hog a processor"]
fn real_time_apps_and_their_commands_have_the_policy_without_privileges() {
    assert!(is_emulated(), "this must run in the test VM; see hack/vm");
    in_node(Init::Systemd, |node| {
        node.restart_daemon(&["--max-real-time-priority", "20"]);
        let annotations = [("", "fifo:10"), (".audio", "RR: 20")];
        let policy_of = |pid: i64| {
            sh(&format!(
                "chrt --pid {pid} | sed -En 's/.*(policy|priority): //p' | xargs"
            ))
        };

        for config in [
            asking("plain", &annotations),
            asking("mapped", &annotations).in_user_namespace(),
        ] {
            let web = node.run_pod(config);
            let as_user = |name| {
                idle(name)
                    .inside(&web)
                    .with(|app| app.security().run_as_user = number(1000))
            };
            let [control, audio] = ["control", "audio"].map(|name| node.add(&web, as_user(name)));
            assert_eq!(policy_of(node.pid(&control)), "SCHED_FIFO 10");
            assert_eq!(policy_of(node.pid(&audio)), "SCHED_RR 20");
            assert_eq!(policy_of(node.supervisor_pid(&web)), "SCHED_OTHER 0");

            let script =
                "cut -d ' ' -f 40,41 /proc/self/stat; chrt -f 11 true 2>/dev/null || echo capped";
            assert_eq!(node.exec(&control, script), "10 1\ncapped");
        }
    });
}
