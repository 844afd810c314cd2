//! Everything that a pod can leave on a node.

use crate::shell::sh;

const PROBES: [(&str, &str); 8] = [
    (
        "unit",
        "systemctl list-units --all --plain --no-legend 'nacelle-*' 2>/dev/null",
    ),
    (
        "process",
        "pgrep -a 'nacelle-(stage1|init)'; grep -slE 'nacelle-[0-9a-f]{64}' /proc/[0-9]*/cgroup",
    ),
    (
        "mount",
        "grep -E 'nsfs|/var/lib/nacelle|/var/lib/kubelet/pods' /proc/1/mountinfo",
    ),
    (
        "cgroup",
        "find /sys/fs/cgroup -type d -name 'nacelle-*' 2>/dev/null",
    ),
    ("link", "ip -brief link show type veth | grep -v ^eth0"),
    (
        "lease",
        "find /var/lib/cni/networks -type f ! -name lock ! -name 'last_reserved*' 2>/dev/null",
    ),
    ("rule", "iptables-save -t nat 2>/dev/null | grep CNI-DN-"),
    (
        "file",
        "find /var/lib/nacelle/{pods,drafts} /run/nacelle/supervisors /run/netns -mindepth 1 -maxdepth 1 2>/dev/null",
    ),
];

/// One line for each, with its kind in front.
pub fn find() -> Vec<String> {
    let script: String = PROBES
        .iter()
        .map(|(kind, probe)| format!("{{ {probe}; }} | sed 's/^/{kind}: /'\n"))
        .collect();
    sh(&format!("set +e +o pipefail\n{script}"))
        .lines()
        .map(String::from)
        .collect()
}

/// A supervisor that has exited is given time to be reaped, and nothing else is.
#[track_caller]
pub fn assert_none() {
    let found = crate::shell::until("no zombie is left", || {
        let found = find();
        if !found.is_empty() && found.iter().all(|line| line.starts_with("process")) {
            Err(found)
        } else {
            Ok(found)
        }
    });
    assert!(found.is_empty(), "left behind:\n{}", found.join("\n"));
}

/// For after a crash, when an undo may still be under way.
#[track_caller]
pub fn wait_for_none() {
    crate::shell::until("nothing is left", || {
        Some(find())
            .filter(|found| !found.is_empty())
            .map_or(Ok(()), Err)
    });
}
