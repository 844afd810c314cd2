//! Finds the cgroup hierarchies that are mounted.

use std::fs;

use anyhow::{Context, Result, ensure};
use protocol::Hierarchy;

const ROOT: &str = "/sys/fs/cgroup";

/// Returns the hierarchies at or directly below `/sys/fs/cgroup`. Fails if there is none.
pub fn mounted_hierarchies() -> Result<Vec<Hierarchy>> {
    let read = |path| fs::read(path).with_context(|| format!("read {path}"));
    let mounts = read("/proc/self/mounts")?;
    let membership = read("/proc/self/cgroup")?;

    let mut hierarchies = parse(
        &String::from_utf8_lossy(&mounts),
        &String::from_utf8_lossy(&membership),
    );
    hierarchies.retain(|hierarchy| {
        fs::exists(format!("{}/cgroup.procs", hierarchy.mount_point)).unwrap_or(false)
    });
    ensure!(
        !hierarchies.is_empty(),
        "no cgroup hierarchy is mounted at {ROOT}"
    );
    Ok(hierarchies)
}

/// Returns whether cgroup v2 has the option `nsdelegate`. With it, a process cannot change the
/// limits of the cgroup that is the root of its cgroup namespace.
pub fn has_nsdelegate() -> Result<bool> {
    let mounts = fs::read("/proc/self/mounts").context("read /proc/self/mounts")?;
    for line in String::from_utf8_lossy(&mounts).lines() {
        if let [_, _, "cgroup2", options, ..] = line.split(' ').collect::<Vec<_>>()[..] {
            return Ok(options.split(',').any(|option| option == "nsdelegate"));
        }
    }
    Ok(false)
}

/// Finds the hierarchies in the text of `/proc/self/mounts` and `/proc/self/cgroup`.
fn parse(mounts: &str, membership: &str) -> Vec<Hierarchy> {
    let controller_lists: Vec<_> = membership
        .lines()
        .filter_map(|line| line.split(':').nth(1))
        .collect();
    let mut found: Vec<Hierarchy> = Vec::new();
    for line in mounts.lines() {
        let [_, mount_point, kind, options, ..] = line.split(' ').collect::<Vec<_>>()[..] else {
            continue;
        };
        if mount_point == ROOT {
            // This mount hides whatever was mounted there before.
            found.clear();
        } else if mount_point
            .rsplit_once('/')
            .is_none_or(|(parent, _)| parent != ROOT)
        {
            continue;
        }

        let is_mounted = |names: &&&str| {
            names
                .split(',')
                .all(|name| options.split(',').any(|option| option == name))
        };
        let controllers = match (kind, controller_lists.iter().find(is_mounted)) {
            ("cgroup2", _) => Vec::new(),
            ("cgroup", Some(names)) => names.split(',').map(String::from).collect(),
            _ => continue,
        };
        found.retain(|earlier| earlier.controllers != controllers);
        found.push(Hierarchy {
            mount_point: mount_point.into(),
            v2: kind == "cgroup2",
            controllers,
        });
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary(mounts: &str, membership: &str) -> Vec<String> {
        let describe = |found: Hierarchy| {
            let controllers = found.controllers.join("+");
            format!("{} {} {controllers}", found.mount_point, found.v2)
        };
        parse(mounts, membership)
            .into_iter()
            .map(describe)
            .collect()
    }

    #[test]
    fn hybrid_with_joint_controllers_and_strays() {
        let mounts = "cgroup /sys/fs/cgroup/covered cgroup rw,pids 0 0\n\
                      tmpfs /sys/fs/cgroup tmpfs ro 0 0\n\
                      cgroup /sys/fs/cgroup/cpu,cpuacct cgroup rw,nosuid,cpu,cpuacct 0 0\n\
                      cgroup /sys/fs/cgroup/systemd cgroup rw,xattr,name=systemd 0 0\n\
                      cgroup2 /sys/fs/cgroup/unified cgroup2 rw,nsdelegate 0 0\n\
                      none /run/cilium/cgroupv2 cgroup2 rw 0 0\n";
        let found = summary(
            mounts,
            "3:pids:/\n2:cpu,cpuacct:/\n1:name=systemd:/\n0::/\n",
        );
        let expected = [
            "/sys/fs/cgroup/cpu,cpuacct false cpu+cpuacct",
            "/sys/fs/cgroup/systemd false name=systemd",
            "/sys/fs/cgroup/unified true ",
        ];
        assert_eq!(found, expected);
    }

    #[test]
    fn unified() {
        assert_eq!(
            summary(
                "cgroup2 /sys/fs/cgroup cgroup2 rw 0 0\n",
                "0::/init.scope\n"
            ),
            ["/sys/fs/cgroup true "]
        );
    }
}
