//! Pods owe the daemon nothing, and the daemon needs nothing from a supervisor.

use lab::api::{ContainerState, ListContainerStatsRequest, PortMapping};
use lab::request::{app, idle, pod, volume};
use lab::runtime::{bridge, set_network};
use lab::shell::{program, write};
use lab::{Init, Node, call, eventually, in_node, leftovers, sh};
use serde_json::json;

fn now() -> i64 {
    std::time::UNIX_EPOCH
        .elapsed()
        .unwrap()
        .as_nanos()
        .try_into()
        .unwrap()
}

fn numbers(last: usize) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

fn survives_sigkill(node: &mut Node) {
    let (web, host) = (node.run_pod(pod("web")), node.quick_pod());
    let cues = || volume("/var/cues", "/cues");
    let count = "i=0; until [ -e /cues/enough ]; do echo $((i += 1)); [ $((i % 50)) != 0 ] || usleep 1000; done; echo $i >&2";
    let counter = node.add(&web, app("counter", count).mounting(cues()));
    let quit = "until [ -e /cues/quit ]; do usleep 5000; done; seq 50000; printf tail; exit 7";
    let quitter = node.add(&host, app("quitter", quit).mounting(cues()));
    let waiting = node.try_create(&web, app("waiting", "echo late")).unwrap();
    let (pods, apps) = (node.pods(), node.apps());
    let (status, pid, address) = (
        node.status(&counter),
        node.pid(&counter),
        node.address(&web),
    );
    let quitters_pid = node.pid(&quitter);

    node.kill_daemon();
    let (died_at, size) = (now(), || std::fs::metadata(&status.log_path).unwrap().len());
    let size_at_death = size();
    write("/var/cues/quit", "");
    eventually("the quitter is gone", || {
        !std::fs::exists(format!("/proc/{quitters_pid}")).unwrap()
    });
    eventually("more than a pipe holds is logged", || {
        size() > size_at_death + (2 << 20)
    });
    let back_at = now();
    node.start_daemon(&[]);

    assert_eq!(node.pods(), pods);
    assert_eq!(
        node.apps().iter().map(|it| &it.id).collect::<Vec<_>>(),
        apps.iter().map(|it| &it.id).collect::<Vec<_>>()
    );
    assert_eq!(
        (
            node.status(&counter),
            node.pid(&counter),
            node.address(&web)
        ),
        (status.clone(), pid, address)
    );
    let exited = node.status(&quitter);
    assert_eq!(
        (exited.state(), exited.exit_code, exited.reason.as_str()),
        (ContainerState::ContainerExited, 7, "Error")
    );
    assert!((died_at..back_at).contains(&exited.finished_at));
    assert!(node.log(&quitter).stdout == numbers(50000) + "tail");

    assert_eq!(node.exec(&counter, "hostname"), "web");
    node.try_start(&waiting).unwrap();
    node.wait_for_output(&waiting, "late\n");
    write("/var/cues/enough", "");
    assert_eq!(node.wait_for_exit(&counter).exit_code, 0);
    let log = node.log(&counter);
    assert!(
        log.stdout == numbers(log.stderr.trim().parse().unwrap()),
        "a line is missing or doubled"
    );
    node.restart_daemon(&[]);
    assert_eq!(node.status(&quitter), exited);
}

#[test]
fn units_survive_sigkill_of_the_daemon() {
    in_node(Init::Systemd, survives_sigkill);
}

#[test]
fn detached_supervisors_survive_sigkill_of_the_daemon() {
    in_node(Init::None, survives_sigkill);
}

#[test]
fn a_pod_that_was_half_made_is_undone() {
    in_node(Init::Systemd, |node| {
        program(
            "/var/cni/stall",
            "[ $CNI_COMMAND = DEL ] || { touch /run/stalled; sleep 1; }",
        );
        node.restart_daemon(&["--cni-bin-dir", "/var/cni", "--cni-bin-dir", "/usr/lib/cni"]);
        set_network(&[bridge(), json!({"type": "stall"})]);
        let cri = (*node).clone();
        let caller = std::thread::spawn(move || cri.try_run_pod(pod("half")));
        eventually("the plugin runs", || {
            std::fs::exists("/run/stalled").unwrap()
        });
        node.restart_daemon(&["--cni-bin-dir", "/var/cni", "--cni-bin-dir", "/usr/lib/cni"]);
        caller.join().unwrap().unwrap_err();
        eventually("it is undone", || node.pods().is_empty());
        leftovers::assert_none();
    });
}

#[test]
fn a_damaged_record_costs_its_own_pod_alone() {
    in_node(Init::Systemd, |node| {
        let port = PortMapping {
            host_port: 8080,
            container_port: 80,
            ..Default::default()
        };
        let (sound, damaged) = (
            node.run_pod(pod("sound")),
            node.run_pod(pod("damaged").with(|it| it.port_mappings = vec![port])),
        );
        let (kept, _) = (
            node.add(&sound, idle("app")),
            node.add(&damaged, idle("app")),
        );
        let (of_cli, forgotten) = (
            lab::cli::said("nacelle run --empty"),
            node.add(&sound, idle("forgotten")),
        );
        let pid = node.pid(&forgotten);
        sh(&format!(
            "cd /var/lib/nacelle/pods; truncate --size 40 {{{},{of_cli}}}/pod.json */apps/{forgotten}/app.json",
            damaged.id
        ));
        node.restart_daemon(&[]);
        assert_eq!(
            node.pods().iter().map(|it| &it.id).collect::<Vec<_>>(),
            [&sound.id]
        );
        assert_eq!(node.exec(&kept, "hostname"), "sound");
        eventually("they are set aside", || {
            sh("ls /var/lib/nacelle/damaged | wc -l") == "3"
        });
        eventually("the forgotten app is gone", || {
            !std::fs::exists(format!("/proc/{pid}")).unwrap()
        });
    });
}

fn supervisor_dies(node: &mut Node) {
    let doomed = node.run_pod(pod("doomed"));
    let id = node.add(&doomed, idle("app"));
    let pid = node.pid(&id);
    sh(&format!("kill -KILL {}", node.supervisor_pid(&doomed)));
    let status = node.wait_for_exit(&id);
    assert_eq!(
        (
            status.exit_code,
            status.reason.as_str(),
            node.is_ready(&doomed)
        ),
        (255, "Unknown", false)
    );
    eventually("the app is gone", || {
        !std::fs::exists(format!("/proc/{pid}")).unwrap()
    });
}

#[test]
fn a_unit_whose_supervisor_dies_is_not_ready() {
    in_node(Init::Systemd, supervisor_dies);
}

#[test]
fn a_detached_supervisor_that_dies_takes_its_apps_along() {
    in_node(Init::None, supervisor_dies);
}

#[test]
fn a_frozen_supervisor_holds_up_nothing() {
    in_node(Init::Systemd, |node| {
        let frozen = node.run_pod(pod("frozen"));
        let id = node.add(&frozen, idle("app"));
        sh(&format!("kill -STOP {}", node.supervisor_pid(&frozen)));
        node.restart_daemon(&[]);
        assert!(node.is_ready(&frozen));
        assert_eq!(node.status(&id).state(), ContainerState::ContainerRunning);
        assert_eq!(
            call!(
                node.runtime
                    .list_container_stats(ListContainerStatsRequest::default())
            )
            .unwrap()
            .stats
            .len(),
            1
        );
        assert_eq!(
            node.output_of(&node.quick_pod(), app("other", "echo fine")),
            "fine"
        );
    });
}

#[test]
fn the_state_directory_cannot_be_changed_under_running_pods() {
    in_node(Init::Systemd, |node| {
        let quick = node.quick_pod();
        node.kill_daemon();
        assert!(
            lab::cli::refusal("nacelle daemon --state /run/other")
                .contains("pods are running with the state directory /run/nacelle")
        );
        node.start_daemon(&[]);
        node.remove_pod(&quick.id);
        node.restart_daemon(&["--state", "/run/other"]);
    });
}
