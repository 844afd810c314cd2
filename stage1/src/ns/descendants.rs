//! Finds the processes that commands have started, by their parentage, and kills them.
//!
//! Finding them means reading every process of the app. So one **sweep** serves all the commands
//! that are being killed, and sweeps are spaced out, which leaves the supervisor time for its other
//! work however many probes time out.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::time::{Duration, Instant};

use anyhow::Result;
use linux::cgroup::Cgroup;
use nix::unistd::Pid;
use protocol::error::warn;

/// The pause after a sweep is this many times as long as the sweep took, within these bounds.
const PAUSE_FACTOR: u32 = 4;
const MIN_PAUSE: Duration = Duration::from_millis(2);
const MAX_PAUSE: Duration = Duration::from_secs(1);

/// Runs a pod's sweeps, and knows when the next may begin.
pub struct Sweeper {
    next_sweep: Instant,
}

impl Sweeper {
    /// Returns a sweeper whose first sweep may begin at once.
    pub fn new() -> Self {
        Self {
            next_sweep: Instant::now(),
        }
    }

    /// Returns the earliest time for the next sweep.
    pub fn next_sweep(&self) -> Instant {
        self.next_sweep
    }

    /// Kills the descendants of `reapers`, each of which comes with its app's cgroup. Returns the
    /// reapers that had any.
    pub fn sweep(&mut self, reapers: &[(Pid, &Cgroup)]) -> BTreeSet<Pid> {
        let began = Instant::now();
        let ancestors = reapers.iter().map(|(pid, _)| *pid).collect();
        let cgroups: BTreeMap<_, _> = reapers
            .iter()
            .map(|(_, cgroup)| (cgroup.path(), *cgroup))
            .collect();

        let mut with_descendants = BTreeSet::new();
        for cgroup in cgroups.into_values() {
            match kill_descendants(cgroup, &ancestors) {
                Ok(found) => with_descendants.extend(found),
                Err(error) => warn(&error),
            }
        }

        let pause = (began.elapsed() * PAUSE_FACTOR).clamp(MIN_PAUSE, MAX_PAUSE);
        self.next_sweep = Instant::now() + pause;
        with_descendants
    }
}

/// Kills the processes in `cgroup` that descend from one of `ancestors`. Returns the ancestors that
/// had any.
fn kill_descendants(cgroup: &Cgroup, ancestors: &BTreeSet<Pid>) -> Result<BTreeSet<Pid>> {
    let mut children: BTreeMap<Pid, Vec<Pid>> = BTreeMap::new();
    for pid in cgroup.members()? {
        if let Some(parent) = parent_of(pid) {
            children.entry(parent).or_default().push(pid);
        }
    }

    let mut with_descendants = BTreeSet::new();
    let mut descendants = Vec::new();
    for ancestor in ancestors {
        if let Some(own_children) = children.remove(ancestor) {
            with_descendants.insert(*ancestor);
            descendants.extend(own_children);
        }
    }
    // Parents come first. Otherwise a shell would run its next command when its child died.
    let mut index = 0;
    while let Some(parent) = descendants.get(index) {
        descendants.extend(children.remove(parent).unwrap_or_default());
        index += 1;
    }

    for batch in descendants.chunks(256) {
        cgroup.kill_members(batch)?;
    }
    Ok(with_descendants)
}

fn parent_of(pid: Pid) -> Option<Pid> {
    // The PID, the name, the state and the parent's PID come first, so one short read gets them.
    let mut start = [0; 128];
    let file = fs::File::open(format!("/proc/{pid}/stat")).ok()?;
    let length = rustix::io::read(file, &mut start).ok()?;

    // The name is in parentheses, and may contain anything.
    let after_name = start[..length].rsplit(|byte| *byte == b')').next()?;
    let parent = str::from_utf8(after_name).ok()?.split_whitespace().nth(1)?;
    parent.parse().ok().map(Pid::from_raw)
}
