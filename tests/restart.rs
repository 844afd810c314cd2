//! Pods keep running when the daemon dies, and the daemon keeps serving when a supervisor dies or
//! freezes.

use lab::api::{ContainerState, ListContainerStatsRequest, PortMapping};
use lab::request::{app, idle, pod, volume};
use lab::runtime::{bridge, set_network};
use lab::shell::{write, write_script};
use lab::{Init, Node, call, eventually, in_node, leftovers, sh};
use serde_json::json;

/// Returns the time as CRI gives it, in nanoseconds since 1970.
fn now() -> i64 {
    std::time::UNIX_EPOCH
        .elapsed()
        .unwrap()
        .as_nanos()
        .try_into()
        .unwrap()
}

/// Returns what `seq LAST` prints.
fn numbers(last: usize) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

fn app_ids(node: &Node) -> Vec<String> {
    node.apps().into_iter().map(|app| app.id).collect()
}

fn is_running(pid: i64) -> bool {
    std::fs::exists(format!("/proc/{pid}")).unwrap()
}

/// Prints numbered lines until `/cues/enough` exists, and then their count on standard error.
const COUNT_UNTIL_CUE: &str = "i=0
    until [ -e /cues/enough ]; do
        echo $((i += 1))
        [ $((i % 50)) != 0 ] || usleep 1000
    done
    echo $i >&2";

/// Waits until `/cues/quit` exists. Then prints 50,000 lines and part of another, and exits with 7.
const EXIT_ON_CUE: &str =
    "until [ -e /cues/quit ]; do usleep 5000; done; seq 50000; printf tail; exit 7";

/// Kills the daemon under three apps: one that keeps printing, one that exits while the daemon is
/// dead, and one that has not been started. Asserts that the next daemon has lost nothing of them.
fn survives_sigkill(node: &mut Node) {
    let web = node.run_pod(pod("web"));
    let host = node.run_host_network_pod();
    let cues = || volume("/var/cues", "/cues");
    let counter = node.add(&web, app("counter", COUNT_UNTIL_CUE).mounting(cues()));
    let exiting = node.add(&host, app("exiting", EXIT_ON_CUE).mounting(cues()));
    let waiting = node.try_create(&web, app("waiting", "echo late")).unwrap();
    let pods = node.pods();
    let apps = app_ids(node);
    let status = node.status(&counter);
    let pid = node.pid(&counter);
    let address = node.address(&web);
    let exiting_pid = node.pid(&exiting);
    let log_size = || std::fs::metadata(&status.log_path).unwrap().len();

    node.kill_daemon();
    let died_at = now();
    let size_at_death = log_size();
    write("/var/cues/quit", "");
    eventually("the exiting app is gone", || !is_running(exiting_pid));
    eventually("more than a pipe holds is logged", || {
        log_size() > size_at_death + (2 << 20)
    });
    let back_at = now();
    node.start_daemon(&[]);

    assert_eq!(node.pods(), pods);
    assert_eq!(app_ids(node), apps);
    assert_eq!(node.status(&counter), status);
    assert_eq!(node.pid(&counter), pid);
    assert_eq!(node.address(&web), address);
    let exited = node.status(&exiting);
    assert_eq!(exited.state(), ContainerState::ContainerExited);
    assert_eq!(exited.exit_code, 7);
    assert_eq!(exited.reason, "Error");
    assert!((died_at..back_at).contains(&exited.finished_at));
    assert!(node.log(&exiting).stdout == numbers(50000) + "tail");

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
    assert_eq!(node.status(&exiting), exited);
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
        write_script(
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
        let healthy = node.run_pod(pod("healthy"));
        let damaged = node.run_pod(pod("damaged").with(|pod| pod.port_mappings = vec![port]));
        let of_cli = lab::cli::stdout_of("nacelle run --empty");
        let kept = node.add(&healthy, idle("app"));
        let unlisted = node.add(&healthy, idle("unlisted"));
        node.add(&damaged, idle("app"));
        let pid = node.pid(&unlisted);
        sh(&format!(
            "cd /var/lib/nacelle/pods
             truncate --size 40 {{{},{of_cli}}}/pod.json */apps/{unlisted}/app.json",
            damaged.id
        ));
        node.restart_daemon(&[]);
        assert_eq!(
            node.pods().iter().map(|pod| &pod.id).collect::<Vec<_>>(),
            [&healthy.id]
        );
        assert_eq!(node.exec(&kept, "hostname"), "healthy");
        eventually("they are set aside", || {
            sh("ls /var/lib/nacelle/damaged | wc -l") == "3"
        });
        eventually("the unlisted app is gone", || !is_running(pid));
    });
}

/// Kills a supervisor, and asserts that its app is killed too and reported with an unknown exit.
fn supervisor_dies(node: &mut Node) {
    let killed = node.run_pod(pod("killed"));
    let id = node.add(&killed, idle("app"));
    let pid = node.pid(&id);
    sh(&format!("kill -KILL {}", node.supervisor_pid(&killed)));
    let status = node.wait_for_exit(&id);
    assert_eq!(status.exit_code, 255);
    assert_eq!(status.reason, "Unknown");
    assert!(!node.is_ready(&killed));
    eventually("the app is gone", || !is_running(pid));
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
        let request = ListContainerStatsRequest::default();
        let response = call!(node.runtime.list_container_stats(request)).unwrap();
        assert_eq!(response.stats.len(), 1);
        assert_eq!(
            node.output_of(&node.run_host_network_pod(), app("other", "echo fine")),
            "fine"
        );
    });
}

#[test]
fn the_state_directory_cannot_be_changed_under_running_pods() {
    in_node(Init::Systemd, |node| {
        let host_pod = node.run_host_network_pod();
        node.kill_daemon();
        let message = lab::cli::error_of("nacelle daemon --state /run/other");
        assert!(
            message.contains("pods are running with the state directory /run/nacelle"),
            "{message}"
        );
        node.start_daemon(&[]);
        node.remove_pod(&host_pod.id);
        node.restart_daemon(&["--state", "/run/other"]);
    });
}
