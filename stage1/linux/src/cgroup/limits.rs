//! An OCI `linux.resources`, as writes to cgroup files. What it leaves out stays as it is.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use oci_spec::runtime::{LinuxCpu, LinuxHugepageLimit, LinuxMemory, LinuxResources};
use protocol::bail_with_code;
use protocol::error::{Code, ContextWithCode};

use super::{Cgroup, Controller, write};

type Setting = (PathBuf, String);

impl Cgroup {
    /// All of the limits, or none: after an error, what was written is put back.
    pub fn limit(&self, resources: &LinuxResources) -> Result<()> {
        let mut undo: Vec<Setting> = Vec::new();
        for (file, value) in self.settings(resources)? {
            let previous = fs::read_to_string(&file);
            if let Err(cause) = write(&file, &value) {
                for (file, value) in undo.iter().rev() {
                    let _ = write(file, value);
                }
                let code = if previous.is_ok() {
                    Code::InvalidArgument
                } else {
                    Code::FailedPrecondition
                };
                let name = file.file_name().unwrap_or_default().display();
                return Err(cause)
                    .context_with_code(code, || format!("set the cgroup's {name} to {value}"));
            }
            undo.extend(previous.map(|previous| (file, previous)));
        }
        Ok(())
    }

    fn settings(&self, resources: &LinuxResources) -> Result<Vec<Setting>> {
        let mut settings = Vec::new();
        if let Some(cpu) = resources.cpu() {
            self.cpu(cpu, &mut settings)?;
        }
        if let Some(memory) = resources.memory() {
            self.memory(memory, &mut settings)?;
        }
        for limit in resources.hugepage_limits().iter().flatten() {
            self.hugepages(limit, &mut settings)?;
        }
        let mut unified: Vec<_> = resources.unified().iter().flatten().collect();
        unified.sort();
        for (name, value) in unified {
            let file = self.unified_file(name)?;
            // A file such as io.max takes one line in each write.
            let lines = if value.contains('\n') {
                value.lines().collect()
            } else {
                vec![value.as_str()]
            };
            settings.extend(lines.into_iter().map(|line| (file.clone(), line.into())));
        }
        Ok(settings)
    }

    fn cpu(&self, cpu: &LinuxCpu, settings: &mut Vec<Setting>) -> Result<()> {
        for (file, list) in [("cpuset.cpus", cpu.cpus()), ("cpuset.mems", cpu.mems())] {
            if let Some(list) = list {
                let (Controller::V1(dir) | Controller::V2(dir)) = self.controller("cpuset")?;
                settings.push((dir.join(file), list.clone()));
            }
        }
        if (cpu.shares(), cpu.quota(), cpu.period()) == (None, None, None) {
            return Ok(());
        }
        match self.controller("cpu")? {
            Controller::V1(dir) => {
                settings.extend(
                    cpu.shares()
                        .map(|shares| (dir.join("cpu.shares"), shares.to_string())),
                );
                // v1 checks each write against the parent's share, so the old quota must not meet the new period.
                let quota_file = dir.join("cpu.cfs_quota_us");
                if let Some(period) = cpu
                    .period()
                    .filter(|period| number_in(&dir, "cpu.cfs_period_us") != Some(*period))
                {
                    settings.extend(cpu.quota().map(|_| (quota_file.clone(), "-1".into())));
                    settings.push((dir.join("cpu.cfs_period_us"), period.to_string()));
                }
                settings.extend(
                    cpu.quota()
                        .map(|quota| (quota_file, quota.max(-1).to_string())),
                );
            }
            Controller::V2(dir) => {
                settings.extend(
                    cpu.shares()
                        .map(|shares| (dir.join("cpu.weight"), weight(shares).to_string())),
                );
                if cpu.quota().is_some() || cpu.period().is_some() {
                    let current = fs::read_to_string(dir.join("cpu.max")).unwrap_or_default();
                    let (quota, period) =
                        current.trim().split_once(' ').unwrap_or(("max", "100000"));
                    let quota = cpu.quota().map_or_else(|| quota.into(), or_max);
                    let period = cpu
                        .period()
                        .map_or_else(|| period.into(), |period| period.to_string());
                    settings.push((dir.join("cpu.max"), format!("{quota} {period}")));
                }
            }
        }
        Ok(())
    }

    /// `swap` is memory and swap together, as in v1. A kernel that does not account swap has no file for it, and
    /// then only the memory is limited.
    fn memory(&self, memory: &LinuxMemory, settings: &mut Vec<Setting>) -> Result<()> {
        let (limit, total) = (memory.limit(), memory.swap());
        match self.controller("memory")? {
            Controller::V1(dir) => {
                let total_file = dir.join("memory.memsw.limit_in_bytes");
                let total = total.filter(|_| total_file.exists());
                // The total may never be below the limit, not even between two writes.
                settings.extend(total.and(limit).map(|_| (total_file.clone(), "-1".into())));
                settings.extend(
                    limit.map(|limit| (dir.join("memory.limit_in_bytes"), limit.to_string())),
                );
                settings.extend(total.map(|total| (total_file, total.to_string())));
            }
            Controller::V2(dir) => {
                let swap_file = dir.join("memory.swap.max");
                if let Some(total) = total.filter(|_| swap_file.exists()) {
                    let swap = match limit {
                        _ if total < 0 => -1,
                        Some(limit) if (0..=total).contains(&limit) => total - limit,
                        _ => bail_with_code!(
                            InvalidArgument,
                            "a memory and swap limit of {total} needs a memory limit within it"
                        ),
                    };
                    settings.push((swap_file, or_max(swap)));
                }
                settings.extend(limit.map(|limit| (dir.join("memory.max"), or_max(limit))));
            }
        }
        Ok(())
    }

    /// kubelet sends a limit for every page size, also to nodes without the controller. Those run the app without one.
    fn hugepages(&self, limit: &LinuxHugepageLimit, settings: &mut Vec<Setting>) -> Result<()> {
        let size = limit.page_size();
        if !size.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            bail_with_code!(InvalidArgument, "{size:?} is not a huge page size");
        }
        let (dir, suffix) = match self.controller("hugetlb") {
            Ok(Controller::V1(dir)) => (dir, "limit_in_bytes"),
            Ok(Controller::V2(dir)) => (dir, "max"),
            Err(_) => return Ok(()),
        };
        let (faults, reservations) = (
            format!("hugetlb.{size}.{suffix}"),
            format!("hugetlb.{size}.rsvd.{suffix}"),
        );
        for file in [dir.join(faults), dir.join(reservations)] {
            if file.exists() {
                settings.push((file, limit.limit().to_string()));
            }
        }
        Ok(())
    }

    fn unified_file(&self, name: &str) -> Result<PathBuf> {
        let controller = name
            .split_once('.')
            .map_or("", |(controller, _)| controller);
        if name.contains('/')
            || ![
                "cpu", "cpuset", "hugetlb", "io", "memory", "misc", "pids", "rdma",
            ]
            .contains(&controller)
        {
            bail_with_code!(
                InvalidArgument,
                "the unified setting {name:?} is not a controller's file"
            );
        }
        match self
            .controller(controller)
            .with_context(|| format!("set {name}"))?
        {
            Controller::V2(dir) => Ok(dir.join(name)),
            Controller::V1(_) => {
                bail_with_code!(
                    FailedPrecondition,
                    "set {name}: the {controller} controller is on cgroup v1"
                )
            }
        }
    }
}

fn number_in(dir: &Path, file: &str) -> Option<u64> {
    fs::read_to_string(dir.join(file)).ok()?.trim().parse().ok()
}

fn or_max(value: i64) -> String {
    if value < 0 {
        "max".into()
    } else {
        value.to_string()
    }
}

/// The curve through the minimum, default and maximum of v1's shares and v2's weight, which runc and crun use too.
fn weight(shares: u64) -> f64 {
    let log = f64::from(u32::try_from(shares).unwrap_or(u32::MAX).clamp(2, 262_144)).log2();
    // The small offset keeps rounding noise from pushing the three exact points up by one.
    (10f64.powf((log * log + 125.0 * log) / 612.0 - 7.0 / 34.0) - 1e-9).ceil()
}

#[cfg(test)]
mod tests {
    use protocol::Hierarchy;
    use serde_json::json;

    use super::*;

    /// The writes for `resources`, in a v2 cgroup that has `files`.
    fn v2_writes(files: &[(&str, &str)], resources: serde_json::Value) -> Result<Vec<String>> {
        let dir = tempfile::tempdir().unwrap();
        files
            .iter()
            .for_each(|(name, text)| fs::write(dir.path().join(name), text).unwrap());
        let v2 = Hierarchy {
            mount_point: dir.path().to_str().unwrap().into(),
            v2: true,
            controllers: vec![],
        };
        let settings =
            Cgroup::new([v2].into(), "/").settings(&serde_json::from_value(resources).unwrap())?;
        Ok(settings
            .iter()
            .map(|(file, value)| format!("{}={value}", file.file_name().unwrap().display()))
            .collect())
    }

    #[test]
    fn weight_meets_the_three_fixed_points() {
        let weights = [0, 2, 102, 1024, 262_144, u64::MAX].map(|shares| weight(shares).to_string());
        assert_eq!(weights, ["1", "1", "17", "100", "10000", "10000"]);
    }

    #[test]
    fn v2_takes_swap_apart_from_memory_and_keeps_the_period() {
        let files = [("memory.swap.max", "max"), ("cpu.max", "max 50000\n")];
        let resources = json!({"cpu": {"quota": 2000}, "memory": {"limit": 100, "swap": 130}, "unified": {"memory.high": "90"}});
        let expected = [
            "cpu.max=2000 50000",
            "memory.swap.max=30",
            "memory.max=100",
            "memory.high=90",
        ];
        assert_eq!(v2_writes(&files, resources).unwrap(), expected);
    }

    #[test]
    fn huge_pages_and_swap_are_limited_only_where_the_kernel_can() {
        let pages = |limit| json!({"hugepageLimits": [{"pageSize": "2MB", "limit": limit}]});
        assert!(v2_writes(&[], pages(4096)).unwrap().is_empty());
        assert_eq!(
            v2_writes(&[("hugetlb.2MB.max", "max")], pages(4096)).unwrap(),
            ["hugetlb.2MB.max=4096"]
        );
        assert_eq!(
            v2_writes(&[], json!({"memory": {"limit": 9, "swap": 20}})).unwrap(),
            ["memory.max=9"]
        );
    }

    #[test]
    fn unified_keys_cannot_leave_the_cgroup_or_move_processes() {
        for key in [
            "cgroup.procs",
            "memory.max/../../memory.max",
            "../memory.max",
            "tasks",
        ] {
            assert!(
                v2_writes(&[], json!({"unified": {key: "1"}})).is_err(),
                "{key}"
            );
        }
    }
}
