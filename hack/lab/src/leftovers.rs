//! Finds everything that a pod can leave behind on a node.

use crate::shell::{sh, until};

/// Each kind of leftover, with a script that lists those of that kind.
pub const PROBES: [(&str, &str); 8] = [
    (
        "unit",
        "systemctl list-units --all --plain --no-legend 'nacelle-*' 2>/dev/null",
    ),
    (
        "process",
        "pgrep -a 'nacelle-(stage1|init)'; grep -slE 'nacelle-[0-9a-f]{12}|/cri-containerd-[0-9a-f]{64}' /proc/[0-9]*/cgroup",
    ),
    (
        "mount",
        "grep -E 'nsfs|/var/lib/nacelle|/var/lib/kubelet/pods' /proc/1/mountinfo",
    ),
    (
        "cgroup",
        "find /sys/fs/cgroup -type d -name 'nacelle-*' -o -type d -name 'cri-containerd-*' 2>/dev/null",
    ),
    ("link", "ip -brief link show type veth | grep -v ^eth0"),
    (
        "lease",
        "find /var/lib/cni/networks -type f ! -name lock ! -name 'last_reserved*' 2>/dev/null",
    ),
    ("rule", "iptables-save -t nat 2>/dev/null | grep CNI-DN-"),
    (
        "file",
        "find /var/lib/nacelle/{pods,drafts} /run/nacelle/supervisors /run/netns \
         -mindepth 1 -maxdepth 1 2>/dev/null",
    ),
];

/// Returns one line for each leftover, which begins with its kind.
pub fn find() -> Vec<String> {
    sh(&script(&PROBES)).lines().map(String::from).collect()
}

/// Returns a script that prints one line for each leftover that these probes find.
pub fn script(probes: &[(&str, &str)]) -> String {
    let mut script = String::from("set +e +o pipefail\n");
    for (kind, probe) in probes {
        script += &format!("{{ {probe}; }} | sed 's/^/{kind}: /'\n");
    }
    script
}

/// Asserts that nothing is left. It waits only for processes, because a supervisor that has exited
/// takes a moment to be reaped.
#[track_caller]
pub fn assert_none() {
    let found = until("no zombie is left", || {
        let found = find();
        let are_all_processes = found.iter().all(|line| line.starts_with("process"));
        if !found.is_empty() && are_all_processes {
            Err(found)
        } else {
            Ok(found)
        }
    });
    assert!(found.is_empty(), "left behind:\n{}", found.join("\n"));
}

/// Waits until nothing is left. Use it after a crash, when the daemon may still be cleaning up.
#[track_caller]
pub fn wait_for_none() {
    until("nothing is left", || {
        let found = find();
        if found.is_empty() { Ok(()) } else { Err(found) }
    });
}
