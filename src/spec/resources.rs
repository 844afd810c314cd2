//! An app's limits, in the units that they were asked in. Zero or empty means that nothing was said.

use std::collections::BTreeMap;

use anyhow::Result;
use oci_spec::runtime::{LinuxCpu, LinuxHugepageLimitBuilder, LinuxMemory, LinuxResources};
use serde::{Deserialize, Serialize};
use stage1::failure;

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
            if *new == T::default() { old.clone() } else { new.clone() }
        }
        let memory_and_swap =
            if patch.memory == 0 { pick(&patch.memory_and_swap, &self.memory_and_swap) } else { patch.memory_and_swap };
        Self {
            cpu_shares: pick(&patch.cpu_shares, &self.cpu_shares),
            cpu_quota: pick(&patch.cpu_quota, &self.cpu_quota),
            cpu_period: pick(&patch.cpu_period, &self.cpu_period),
            cpus: pick(&patch.cpus, &self.cpus),
            memory_nodes: pick(&patch.memory_nodes, &self.memory_nodes),
            memory: pick(&patch.memory, &self.memory),
            memory_and_swap,
            oom_score_adj: self.oom_score_adj,
            hugepages: self.hugepages.clone().into_iter().chain(patch.hugepages.clone()).collect(),
            unified: self.unified.clone().into_iter().chain(patch.unified.clone()).collect(),
        }
    }

    /// 0 without a quota.
    pub fn millicpus(&self) -> u64 {
        self.cpu_quota.saturating_mul(1000).checked_div(self.cpu_period).unwrap_or(0).try_into().unwrap_or(0)
    }

    /// What these controllers can enforce, and a controller that the rest would need.
    pub(super) fn within(&self, controllers: &[String]) -> (Self, Option<String>) {
        let (mut rest, mut lacking) = (self.clone(), None);
        let mut without = |controller: &str, strip: &dyn Fn(&mut Self)| {
            if !controllers.iter().any(|it| it == controller) {
                let before = rest.clone();
                strip(&mut rest);
                if rest != before {
                    lacking = Some(controller.to_owned());
                }
            }
        };
        without("cpu", &|it| (it.cpu_shares, it.cpu_quota, it.cpu_period) = (0, 0, 0));
        without("cpuset", &|it| (it.cpus, it.memory_nodes) = Default::default());
        without("memory", &|it| (it.memory, it.memory_and_swap) = (0, 0));
        without("hugetlb", &|it| it.hugepages.retain(|_, limit| *limit == 0));
        for key in self.unified.keys() {
            without(key.split('.').next().unwrap_or_default(), &|it| drop(it.unified.remove(key)));
        }
        (rest, lacking)
    }

    pub(super) fn to_oci(&self) -> Result<LinuxResources> {
        let said = |value: i64| (value != 0).then_some(value.max(-1));
        let positive = |name: &str, value: i64| {
            let value = u64::try_from(value).map_err(|_| failure!(InvalidArgument, "the {name} cannot be {value}"));
            value.map(|value| (value != 0).then_some(value))
        };
        let list = |list: &String| (!list.is_empty()).then(|| list.clone());

        let mut cpu = LinuxCpu::default();
        cpu.set_shares(positive("CPU shares", self.cpu_shares)?).set_period(positive("CPU period", self.cpu_period)?);
        cpu.set_quota(said(self.cpu_quota)).set_cpus(list(&self.cpus)).set_mems(list(&self.memory_nodes));
        let mut memory = LinuxMemory::default();
        memory.set_limit(said(self.memory)).set_swap(said(self.memory_and_swap).or(said(self.memory)));
        let hugepages = self.hugepages.iter().map(|(size, limit)| {
            LinuxHugepageLimitBuilder::default()
                .page_size(size)
                .limit(i64::try_from(*limit).unwrap_or(i64::MAX))
                .build()
        });

        let mut resources = LinuxResources::default();
        resources.set_cpu(Some(cpu)).set_memory(Some(memory).filter(|memory| *memory != LinuxMemory::default()));
        resources.set_hugepage_limits(Some(hugepages.collect::<Result<_, _>>()?));
        resources.set_unified(Some(self.unified.clone().into_iter().collect()));
        Ok(resources)
    }

    pub(super) fn oom_score(&self) -> Result<i32> {
        let score = i32::try_from(self.oom_score_adj).ok().filter(|score| (-1000..=1000).contains(score));
        score
            .ok_or_else(|| failure!(InvalidArgument, "the OOM score adjustment {} is out of range", self.oom_score_adj))
    }
}
