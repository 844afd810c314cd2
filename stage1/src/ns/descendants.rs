//! Finds the processes that a command has started, by their parentage, and kills them.

use std::collections::BTreeMap;
use std::fs;

use anyhow::Result;
use linux::cgroup::Cgroup;
use nix::unistd::Pid;

/// Kills the processes in `cgroup` that descend from `ancestor`. Returns whether there were any.
pub fn kill(cgroup: &Cgroup, ancestor: Pid) -> Result<bool> {
    let parents: BTreeMap<_, _> = cgroup
        .members()?
        .into_iter()
        .filter_map(|pid| Some((pid, parent_of(pid)?)))
        .collect();

    let mut by_depth: Vec<_> = parents
        .keys()
        .filter_map(|&pid| Some((depth_below(ancestor, pid, &parents)?, pid)))
        .collect();
    // Parents are killed first. Otherwise a shell would run its next command when its child died.
    by_depth.sort_unstable();

    let descendants: Vec<_> = by_depth.into_iter().map(|(_, pid)| pid).collect();
    for batch in descendants.chunks(256) {
        cgroup.kill_members(batch)?;
    }
    Ok(!descendants.is_empty())
}

/// Returns how many processes lie between `ancestor` and `pid`, or `None` if `pid` does not descend
/// from it.
fn depth_below(ancestor: Pid, pid: Pid, parents: &BTreeMap<Pid, Pid>) -> Option<usize> {
    let lineage = std::iter::successors(parents.get(&pid), |parent| parents.get(parent));
    lineage
        .take(parents.len())
        .position(|parent| *parent == ancestor)
}

fn parent_of(pid: Pid) -> Option<Pid> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The command's name is in parentheses, and may contain anything. The state and the parent's
    // PID follow it.
    let after_name = stat.rsplit(|byte| *byte == b')').next()?;
    let parent = str::from_utf8(after_name).ok()?.split_whitespace().nth(1)?;
    parent.parse().ok().map(Pid::from_raw)
}
