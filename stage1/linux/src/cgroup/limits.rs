//! Turns an OCI `linux.resources` into writes to cgroup files. A limit that it leaves out keeps its
//! value.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use oci_spec::runtime::{LinuxCpu, LinuxHugepageLimit, LinuxMemory, LinuxResources};
use protocol::bail_with_code;
use protocol::error::{Code, ContextWithCode};

use super::{Cgroup, Controller, write};

/// A cgroup file, and the value to write to it.
type Setting = (PathBuf, String);

/// The controllers whose files a unified setting may name.
const V2_CONTROLLERS: [&str; 8] = [
    "cpu", "cpuset", "hugetlb", "io", "memory", "misc", "pids", "rdma",
];

impl Cgroup {
    /// Applies the limits. After an error, the previous values are written back. That does not undo
    /// a new line in a file with one for each device, such as `io.max`.
    pub fn limit(&self, resources: &LinuxResources) -> Result<()> {
        let mut undo: Vec<Setting> = Vec::new();
        for (file, value) in self.settings(resources)? {
            let previous = fs::read_to_string(&file);
            if let Err(error) = set(&file, &value) {
                for (file, value) in undo.iter().rev() {
                    let _ = write(file, value);
                }
                return Err(error);
            }
            if let Ok(previous) = previous {
                undo.push((file, previous));
            }
        }
        Ok(())
    }

    /// Applies the limits to a cgroup that is removed after an error, so that nothing need be undone.
    pub fn limit_new(&self, resources: &LinuxResources) -> Result<()> {
        for (file, value) in self.settings(resources)? {
            set(&file, &value)?;
        }
        Ok(())
    }

    /// Returns the writes that apply `resources`, in the order in which they must be made.
    fn settings(&self, resources: &LinuxResources) -> Result<Vec<Setting>> {
        let mut settings = Vec::new();
        if let Some(cpu) = resources.cpu() {
            self.add_cpu_settings(cpu, &mut settings)?;
        }
        if let Some(memory) = resources.memory() {
            self.add_memory_settings(memory, &mut settings)?;
        }
        if let Some(pids) = resources.pids() {
            let (Controller::V1(dir) | Controller::V2(dir)) = self.controller("pids")?;
            settings.push((dir.join("pids.max"), or_max(pids.limit())));
        }
        for limit in resources.hugepage_limits().iter().flatten() {
            self.add_hugepage_settings(limit, &mut settings)?;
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

    fn add_cpu_settings(&self, cpu: &LinuxCpu, settings: &mut Vec<Setting>) -> Result<()> {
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
            Controller::V1(dir) => add_v1_cpu_settings(&dir, cpu, settings),
            Controller::V2(dir) => add_v2_cpu_settings(&dir, cpu, settings),
        }
        Ok(())
    }

    /// Adds the limits on memory and swap. `swap` counts memory and swap together, as in v1. A
    /// kernel that does not account swap has no file for it, and then only memory is limited.
    fn add_memory_settings(&self, memory: &LinuxMemory, settings: &mut Vec<Setting>) -> Result<()> {
        match self.controller("memory")? {
            Controller::V1(dir) => add_v1_memory_settings(&dir, memory, settings),
            Controller::V2(dir) => add_v2_memory_settings(&dir, memory, settings)?,
        }
        Ok(())
    }

    /// Adds a limit on huge pages, if the kernel has the controller. kubelet sends a limit for
    /// every page size even to nodes without it, and those run the app without the limit.
    fn add_hugepage_settings(
        &self,
        limit: &LinuxHugepageLimit,
        settings: &mut Vec<Setting>,
    ) -> Result<()> {
        let size = limit.page_size();
        if !is_page_size(size) {
            bail_with_code!(InvalidArgument, "{size:?} is not a huge page size");
        }
        let (dir, suffix) = match self.controller("hugetlb") {
            Ok(Controller::V1(dir)) => (dir, "limit_in_bytes"),
            Ok(Controller::V2(dir)) => (dir, "max"),
            Err(_) => return Ok(()),
        };

        let faults = format!("hugetlb.{size}.{suffix}");
        let reservations = format!("hugetlb.{size}.rsvd.{suffix}");
        for file in [dir.join(faults), dir.join(reservations)] {
            if file.exists() {
                settings.push((file, limit.limit().to_string()));
            }
        }
        Ok(())
    }

    /// Returns the path of the v2 file `name`, which must belong to a controller.
    fn unified_file(&self, name: &str) -> Result<PathBuf> {
        let Some(controller) = controller_of(name) else {
            bail_with_code!(
                InvalidArgument,
                "the unified setting {name:?} is not a controller's file"
            );
        };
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

/// Returns whether `text` can be a size of huge pages in the name of a cgroup's file.
pub fn is_page_size(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

/// Returns the controller that the v2 file `name` belongs to, if any.
pub fn controller_of(name: &str) -> Option<&str> {
    let (controller, _) = name.split_once('.')?;
    Some(controller).filter(|_| !name.contains('/') && V2_CONTROLLERS.contains(&controller))
}

/// Writes one setting. The error's code says whether the value is wrong, or the node lacks the file.
fn set(file: &Path, value: &str) -> Result<()> {
    let Err(cause) = write(file, value) else {
        return Ok(());
    };
    let name = file.file_name().unwrap_or_default().display();
    let action = format!("set the cgroup's {name} to {value}");
    if file.exists() {
        return Err(cause).context_with_code(Code::InvalidArgument, || action);
    }
    Err(cause).context_with_code(Code::FailedPrecondition, || {
        format!("{action}, which needs a kernel that has it, with its controller enabled")
    })
}

fn add_v1_cpu_settings(dir: &Path, cpu: &LinuxCpu, settings: &mut Vec<Setting>) {
    if let Some(shares) = cpu.shares() {
        settings.push((dir.join("cpu.shares"), shares.to_string()));
    }

    let quota_file = dir.join("cpu.cfs_quota_us");
    if let Some(period) = cpu.period()
        && number_in(dir, "cpu.cfs_period_us") != Some(period)
    {
        // Lift the old quota before the period changes, because v1 checks each write against the
        // parent's share.
        if cpu.quota().is_some() {
            settings.push((quota_file.clone(), "-1".into()));
        }
        settings.push((dir.join("cpu.cfs_period_us"), period.to_string()));
    }
    if let Some(quota) = cpu.quota() {
        settings.push((quota_file, quota.max(-1).to_string()));
    }
}

fn add_v2_cpu_settings(dir: &Path, cpu: &LinuxCpu, settings: &mut Vec<Setting>) {
    if let Some(shares) = cpu.shares() {
        settings.push((dir.join("cpu.weight"), weight(shares).to_string()));
    }
    if cpu.quota().is_none() && cpu.period().is_none() {
        return;
    }

    // One file holds both numbers, so the one that is not given is written back as it is.
    let current = fs::read_to_string(dir.join("cpu.max")).unwrap_or_default();
    let (old_quota, old_period) = current.trim().split_once(' ').unwrap_or(("max", "100000"));
    let quota = match cpu.quota() {
        Some(quota) => or_max(quota),
        None => old_quota.into(),
    };
    let period = match cpu.period() {
        Some(period) => period.to_string(),
        None => old_period.into(),
    };
    settings.push((dir.join("cpu.max"), format!("{quota} {period}")));
}

fn add_v1_memory_settings(dir: &Path, memory: &LinuxMemory, settings: &mut Vec<Setting>) {
    let total_file = dir.join("memory.memsw.limit_in_bytes");
    let total = match memory.swap() {
        Some(total) if total_file.exists() => Some(total),
        _ => None,
    };

    if let Some(limit) = memory.limit() {
        // Lift the total first. It may never be below the limit, not even between two writes.
        if total.is_some() {
            settings.push((total_file.clone(), "-1".into()));
        }
        settings.push((dir.join("memory.limit_in_bytes"), limit.to_string()));
    }
    if let Some(total) = total {
        settings.push((total_file, total.to_string()));
    }
}

fn add_v2_memory_settings(
    dir: &Path,
    memory: &LinuxMemory,
    settings: &mut Vec<Setting>,
) -> Result<()> {
    let swap_file = dir.join("memory.swap.max");
    if let Some(total) = memory.swap()
        && swap_file.exists()
    {
        let swap = match memory.limit() {
            _ if total < 0 => -1,
            Some(limit) if (0..=total).contains(&limit) => total - limit,
            _ => bail_with_code!(
                InvalidArgument,
                "a memory and swap limit of {total} needs a memory limit within it"
            ),
        };
        settings.push((swap_file, or_max(swap)));
    }
    if let Some(limit) = memory.limit() {
        settings.push((dir.join("memory.max"), or_max(limit)));
    }
    Ok(())
}

fn number_in(dir: &Path, file: &str) -> Option<u64> {
    fs::read_to_string(dir.join(file)).ok()?.trim().parse().ok()
}

/// Formats a limit for v2, where a negative one is written as `max`.
fn or_max(value: i64) -> String {
    if value < 0 {
        "max".into()
    } else {
        value.to_string()
    }
}

/// Converts v1's shares to v2's weight. The curve passes through the minimum, default and maximum
/// of both, and runc and crun use it too.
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
    fn a_setting_without_a_file_says_what_the_node_lacks() {
        let dir = tempfile::tempdir().unwrap();
        let error = set(&dir.path().join("pids.max"), "5").unwrap_err();
        assert_eq!(protocol::error::code_of(&error), Code::FailedPrecondition);
        assert!(
            error
                .to_string()
                .contains("pids.max to 5, which needs a kernel that has it")
        );
    }

    #[test]
    fn weight_meets_the_three_fixed_points() {
        let weights = [0, 2, 102, 1024, 262_144, u64::MAX].map(|shares| weight(shares).to_string());
        assert_eq!(weights, ["1", "1", "17", "100", "10000", "10000"]);
    }

    #[test]
    fn v2_takes_swap_apart_from_memory_and_keeps_the_period() {
        let files = [("memory.swap.max", "max"), ("cpu.max", "max 50000\n")];
        let resources = json!({
            "cpu": {"quota": 2000},
            "memory": {"limit": 100, "swap": 130},
            "unified": {"memory.high": "90"},
        });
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
