//! What processes take, as the kernel counts it.

use std::time::Duration;

use lab::sh;

/// A figure from one of a process's files in `/proc`.
pub fn figure(pid: impl std::fmt::Display, file: &str, key: &str) -> Option<f64> {
    let text = std::fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?;
    text.lines().find_map(|line| {
        line.strip_prefix(key)?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    })
}

pub fn daemon_pid() -> String {
    sh("systemctl show --value --property MainPID runtime")
}

/// Of every process in the node but the apps and this one: the runtime's, systemd's, the journal's and the bus's.
pub fn settled_pss_kib() -> f64 {
    std::thread::sleep(Duration::from_secs(3));
    let pss = |pid: u32| {
        std::fs::read_to_string(format!("/proc/{pid}/comm"))
            .ok()
            .filter(|name| name != "sleep\n" && pid != std::process::id())?;
        let pss = figure(pid, "smaps_rollup", "Pss:");
        // One that has ended since has no memory at all.
        assert!(
            pss.is_some() || figure(pid, "status", "VmRSS:").is_none(),
            "cannot read the memory of {pid}"
        );
        pss
    };
    std::fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| pss(entry.ok()?.file_name().to_str()?.parse().ok()?))
        .sum()
}
