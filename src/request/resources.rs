//! An app's limits, in the units that they were asked in. Zero or empty means that nothing was said.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Resources {
    pub cpu_shares: i64,
    /// Microseconds in each period; negative is unlimited.
    pub cpu_quota: i64,
    pub cpu_period: i64,
    pub cpus: String,
    pub memory_nodes: String,
    pub memory: i64,
    /// Unsaid beside a memory limit, it means no swap.
    pub memory_and_swap: i64,
    pub oom_score_adj: i64,
    /// Bytes, by page size.
    pub hugepages: BTreeMap<String, u64>,
    /// cgroup v2 files.
    pub unified: BTreeMap<String, String>,
}

impl Resources {
    /// With what `patch` says in place of what was said before. A running process's OOM score does not change.
    pub fn patched(&self, patch: &Self) -> Self {
        fn pick<T: Clone + Default + PartialEq>(new: &T, old: &T) -> T {
            if *new == T::default() {
                old.clone()
            } else {
                new.clone()
            }
        }
        let memory_and_swap = if patch.memory == 0 {
            pick(&patch.memory_and_swap, &self.memory_and_swap)
        } else {
            patch.memory_and_swap
        };
        Self {
            cpu_shares: pick(&patch.cpu_shares, &self.cpu_shares),
            cpu_quota: pick(&patch.cpu_quota, &self.cpu_quota),
            cpu_period: pick(&patch.cpu_period, &self.cpu_period),
            cpus: pick(&patch.cpus, &self.cpus),
            memory_nodes: pick(&patch.memory_nodes, &self.memory_nodes),
            memory: pick(&patch.memory, &self.memory),
            memory_and_swap,
            oom_score_adj: self.oom_score_adj,
            hugepages: self
                .hugepages
                .clone()
                .into_iter()
                .chain(patch.hugepages.clone())
                .collect(),
            unified: self
                .unified
                .clone()
                .into_iter()
                .chain(patch.unified.clone())
                .collect(),
        }
    }

    /// 0 without a quota.
    pub fn millicpus(&self) -> u64 {
        self.cpu_quota
            .saturating_mul(1000)
            .checked_div(self.cpu_period)
            .unwrap_or(0)
            .try_into()
            .unwrap_or(0)
    }
}
