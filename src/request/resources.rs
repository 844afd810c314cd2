//! The limits that a caller gives an app or a pod.

use std::collections::BTreeMap;

/// Limits in the units of the request. A field that is zero or empty is not set.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Resources {
    pub cpu_shares: i64,
    /// The microseconds of CPU time in each period. A negative value means no limit.
    pub cpu_quota: i64,
    pub cpu_period: i64,
    /// The CPUs that may be used, as a list such as `0-3,7`.
    pub cpus: String,
    pub memory_nodes: String,
    pub memory: i64,
    /// The limit on memory and swap together. If only `memory` is set, there is no swap.
    pub memory_and_swap: i64,
    pub oom_score_adj: i64,
    /// The limits in bytes, by page size.
    pub hugepages: BTreeMap<String, u64>,
    /// Values for cgroup v2 files, by file name.
    pub unified: BTreeMap<String, String>,
}

impl Resources {
    /// Returns these limits, with each field that `patch` sets replaced.
    ///
    /// A patch that sets the memory limit always replaces the swap limit too. The OOM score is
    /// kept, because that of a running process does not change.
    pub fn patched(&self, patch: &Self) -> Self {
        let memory_and_swap = if patch.memory == 0 {
            new_if_set(&patch.memory_and_swap, &self.memory_and_swap)
        } else {
            patch.memory_and_swap
        };

        let mut hugepages = self.hugepages.clone();
        hugepages.extend(patch.hugepages.clone());
        let mut unified = self.unified.clone();
        unified.extend(patch.unified.clone());

        Self {
            cpu_shares: new_if_set(&patch.cpu_shares, &self.cpu_shares),
            cpu_quota: new_if_set(&patch.cpu_quota, &self.cpu_quota),
            cpu_period: new_if_set(&patch.cpu_period, &self.cpu_period),
            cpus: new_if_set(&patch.cpus, &self.cpus),
            memory_nodes: new_if_set(&patch.memory_nodes, &self.memory_nodes),
            memory: new_if_set(&patch.memory, &self.memory),
            memory_and_swap,
            oom_score_adj: self.oom_score_adj,
            hugepages,
            unified,
        }
    }

    /// Returns the CPU quota in thousandths of a CPU, or 0 if there is no quota.
    pub fn millicpus(&self) -> u64 {
        let millicpus = self
            .cpu_quota
            .saturating_mul(1000)
            .checked_div(self.cpu_period)
            .unwrap_or(0);
        u64::try_from(millicpus).unwrap_or(0)
    }
}

/// Returns `new`, or `old` if `new` is zero or empty.
fn new_if_set<T: Clone + Default + PartialEq>(new: &T, old: &T) -> T {
    if *new == T::default() {
        old.clone()
    } else {
        new.clone()
    }
}
