//! Pods that have a great many processes.

use lab::load::pods::{hanging_probe_children, pod_with_limits, start_hanging_probes};
use lab::request::{app, idle, volume};
use lab::shell::write;
use lab::{Init, eventually, in_node, sh};

#[test]
fn killing_200_probes_does_not_read_every_process_for_each() {
    in_node(Init::Systemd, |node| {
        let web = node.run_host_network_pod();
        let id = node.add(&web, idle("app"));
        let neighbour = node.add(&web, idle("neighbour"));
        let supervisor = node.supervisor_pid(&web);
        let reads = || {
            let script = format!("sed -n 's/syscr: //p' /proc/{supervisor}/task/{supervisor}/io");
            sh(&script).parse::<u64>().unwrap()
        };

        let probes = start_hanging_probes(node, &id, 0);
        eventually("the probes run", || hanging_probe_children() == 200);

        // To a supervisor, a timeout is a caller that hangs up. Here all of them do so at once.
        let before = reads();
        sh(&format!("kill -STOP {supervisor}"));
        node.restart_daemon(&[]);
        sh(&format!("kill -CONT {supervisor}"));
        assert_eq!(node.exec(&neighbour, "echo alive"), "alive");
        eventually("the probes are gone", || {
            hanging_probe_children() == 0 && sh("pgrep --count nacelle-stage1") == "1"
        });

        // The app had 600 processes, so reading each of them for each probe would be 120,000 reads.
        let count = reads() - before;
        println!("the supervisor made {count} reads");
        assert!(count < 60_000, "{count} reads");
        for probe in probes {
            probe.join().unwrap().unwrap_err();
        }
    });
}

#[test]
fn a_fork_bomb_stays_in_its_pod_and_can_be_stopped() {
    in_node(Init::Systemd, |node| {
        let tight = pod_with_limits(node, "TasksMax=100");
        let neighbour = node.add(&node.run_host_network_pod(), idle("neighbour"));
        let pids_file = |name: &str| {
            sh(&format!(
                "cat $(find /sys/fs/cgroup -path '*/tight.slice/{name}')"
            ))
        };
        assert_eq!(pids_file("pids.max"), "100");

        // Each process starts two more, and then stays. The first one only waits.
        let script = "bomb() { bomb & bomb & exec sleep 1000; }
            (until [ -e /cues/go ]; do sleep 0.05; done; bomb) &
            exec sleep 1000";
        let config = app("bomb", script).mounting(volume("/var/cues", "/cues"));
        let id = node.add(&tight, config);
        write("/var/cues/go", "");
        eventually("the pod has reached its limit", || {
            node.log(&id).stderr.contains("can't fork")
        });

        assert_eq!(node.exec(&neighbour, "echo alive"), "alive");
        node.stop(&id, 0);
        assert_eq!(node.status(&id).exit_code, 137);
        assert_eq!(pids_file("pids.current"), "1");
        assert_eq!(node.output_of(&tight, app("next", "echo alive")), "alive");
    });
}
