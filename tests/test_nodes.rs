//! The test nodes themselves, which must leave nothing on the machine that runs them.

use std::process::Command;

use lab::shell::repository;

/// Freezes a process in a cgroup of its own, and prints the node's name once it is frozen.
const FREEZE: &str = "
    sleep infinity >/dev/null 2>&1 &
    if [ -d /sys/fs/cgroup/freezer ]; then
        cd /sys/fs/cgroup/freezer && mkdir frozen && cd frozen
        echo $! >cgroup.procs
        echo FROZEN >freezer.state
        until grep -q FROZEN freezer.state; do sleep 0.1; done
    else
        cd /sys/fs/cgroup && mkdir frozen && cd frozen
        echo $! >cgroup.procs
        echo 1 >cgroup.freeze
        until grep -q 'frozen 1' cgroup.events; do sleep 0.1; done
    fi
    printf %s $NACELLE_NODE";

#[test]
fn a_node_with_a_frozen_process_is_removed() {
    let output = Command::new(repository().join("hack/node"))
        .args(["run", "--no-systemd", "sh", "-ec", FREEZE])
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");

    let name = String::from_utf8(output.stdout).unwrap();
    assert!(!name.is_empty());
    // Other tests' cgroups come and go during the search, which makes `find` fail.
    let left = lab::sh(&format!("find /sys/fs/cgroup -name node-{name} || true"));
    assert_eq!(left, "");
}
