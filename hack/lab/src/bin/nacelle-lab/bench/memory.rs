//! Reads how much memory processes use, as the kernel counts it.

use std::fmt::Display;
use std::time::Duration;

use lab::sh;

/// Returns the number that follows `key` in one of a process's files in `/proc`.
pub fn proc_value(pid: impl Display, file: &str, key: &str) -> Option<f64> {
    let text = std::fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?;
    let rest = text.lines().find_map(|line| line.strip_prefix(key))?;
    rest.split_whitespace().next()?.parse().ok()
}

/// Returns the PID of the runtime's daemon.
pub fn daemon_pid() -> String {
    sh("systemctl show --value --property MainPID runtime")
}

/// Waits for the node to become idle, and returns the total PSS of all of its processes but the
/// apps and this one. That leaves the runtime, systemd, the journal and D-Bus.
pub fn settled_pss_kib() -> f64 {
    std::thread::sleep(Duration::from_secs(3));
    let mut total = 0.0;
    for entry in std::fs::read_dir("/proc").unwrap().flatten() {
        if let Ok(pid) = entry.file_name().to_string_lossy().parse()
            && is_counted(pid)
        {
            total += pss_kib(pid);
        }
    }
    total
}

/// Returns whether a process still exists, and is neither an app nor this process. All idle apps
/// run `sleep`.
fn is_counted(pid: u32) -> bool {
    match std::fs::read_to_string(format!("/proc/{pid}/comm")) {
        Ok(name) => name != "sleep\n" && pid != std::process::id(),
        Err(_) => false,
    }
}

/// Returns the total PSS of the daemon and its children, which are its unpackers.
pub fn pss_with_children_kib(daemon: &str) -> f64 {
    let mut total = proc_value(daemon, "smaps_rollup", "Pss:").unwrap();
    for task in std::fs::read_dir(format!("/proc/{daemon}/task"))
        .unwrap()
        .flatten()
    {
        let children = std::fs::read_to_string(task.path().join("children")).unwrap_or_default();
        for child in children.split_whitespace() {
            // Until its exec, a child has the daemon's name and reports the daemon's memory.
            let name = std::fs::read_to_string(format!("/proc/{child}/comm")).unwrap_or_default();
            if !name.starts_with("tokio") {
                total += proc_value(child, "smaps_rollup", "Pss:").unwrap_or(0.0);
            }
        }
    }
    total
}

fn pss_kib(pid: u32) -> f64 {
    if let Some(pss) = proc_value(pid, "smaps_rollup", "Pss:") {
        return pss;
    }
    // A process may lack a PSS only because it has just ended, and then it has no RSS either.
    assert!(
        proc_value(pid, "status", "VmRSS:").is_none(),
        "cannot read the memory of {pid}"
    );
    0.0
}
