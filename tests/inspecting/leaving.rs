//! `purge`.

use lab::cli::{error_of, json, stdout_of};
use lab::request::{idle, pod};
use lab::shell::write;
use lab::{Init, Node, in_node, sh};
use serde_json::json;

/// Returns a line for each trace of nacelle on the node.
fn traces() -> String {
    // The mount table also has a test host's own /run/nacelle, which the node's /run covers. A mount
    // in the node's shows in the search for files.
    sh("{ ip -brief link; grep -v ' /run/nacelle/' /proc/self/mounts; find /sys/fs/cgroup /run /var/lib -name '*nacelle*'
          systemctl list-units --type=slice,service,scope --plain --no-legend; pgrep -l nacelle-stage1; iptables-save
        } 2>/dev/null | grep 'nacelle\\|10\\.213' | grep -v '^/dev/\\|cache' || true")
}

fn start_pods(node: &Node) {
    node.add(&node.run_pod(pod("kubelets")), idle("app"));
    stdout_of("nacelle run -d -p 8080:80 busybox -- sleep 1000");
}

#[test]
fn purge_removes_everything_whether_the_daemon_runs_or_not() {
    in_node(Init::Systemd, |node| {
        start_pods(node);
        assert!(error_of("nacelle purge").contains("all pods (2)"));
        assert!(error_of("nacelle purge --yes").contains("belongs to kubelet"));
        assert!(
            error_of("nacelle --state /run/other purge --yes --force")
                .contains("belongs to the daemon")
        );
        assert_eq!(json("list").as_array().unwrap().len(), 2);
        stdout_of("nacelle purge --yes --force");
        node.kill_daemon();
        assert_eq!(traces(), "");
        stdout_of("nacelle purge --yes");

        node.start_daemon(&[]);
        assert_eq!(json("images"), json!([]));
        node.pull("busybox");
        start_pods(node);
        write("/var/lib/nacelle/mine", "the operator's");
        node.kill_daemon();
        stdout_of("nacelle purge --yes --force");
        assert_eq!(sh("ls /var/lib/nacelle"), "mine");
        assert_eq!(traces(), "/var/lib/nacelle");
        node.start_daemon(&[]);
    });
}
