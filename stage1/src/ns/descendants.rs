//! Finding what a command started, by parentage.

use std::collections::BTreeMap;
use std::fs;

use anyhow::Result;
use linux::cgroup::Cgroup;
use nix::unistd::Pid;

/// Kills the processes of `cgroup` that descend from `ancestor`. False once there are none.
pub fn kill(cgroup: &Cgroup, ancestor: Pid) -> Result<bool> {
    let parents: BTreeMap<_, _> = cgroup
        .members()?
        .into_iter()
        .filter_map(|pid| Some((pid, parent_of(pid)?)))
        .collect();
    let depth = |pid: &Pid| {
        let lineage = std::iter::successors(parents.get(pid), |parent| parents.get(parent));
        lineage
            .take(parents.len())
            .position(|parent| *parent == ancestor)
    };
    let mut doomed: Vec<_> = parents
        .keys()
        .filter_map(|pid| Some((depth(pid)?, *pid)))
        .collect();
    // Parents go first, or a shell would take its child's death as the cue for its next command.
    doomed.sort_unstable();
    let doomed: Vec<_> = doomed.into_iter().map(|(_, pid)| pid).collect();
    doomed
        .chunks(256)
        .try_for_each(|pids| cgroup.kill_members(pids))?;
    Ok(!doomed.is_empty())
}

fn parent_of(pid: Pid) -> Option<Pid> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The command's name comes first, in parentheses, and may hold anything.
    let after_name = stat.rsplit(|byte| *byte == b')').next()?;
    str::from_utf8(after_name)
        .ok()?
        .split_whitespace()
        .nth(1)?
        .parse()
        .ok()
        .map(Pid::from_raw)
}
