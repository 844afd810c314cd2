//! Turns the limits that an app asks for into those of an OCI spec.

use anyhow::Result;
use oci_spec::runtime::{LinuxCpu, LinuxHugepageLimitBuilder, LinuxMemory, LinuxResources};
use protocol::bail_with_code;

use crate::request::Resources;

/// Returns the limits that `controllers` can enforce. If any limit was left out, it also returns a
/// controller that is missing.
pub fn enforceable(requested: &Resources, controllers: &[String]) -> (Resources, Option<String>) {
    let mut remaining = requested.clone();
    let mut missing = None;
    let mut clear_if_missing = |controller: &str, clear: &dyn Fn(&mut Resources)| {
        if controllers.iter().any(|name| name == controller) {
            return;
        }
        let before = remaining.clone();
        clear(&mut remaining);
        if remaining != before {
            missing = Some(controller.to_owned());
        }
    };

    clear_if_missing("cpu", &|limits| {
        limits.cpu_shares = 0;
        limits.cpu_quota = 0;
        limits.cpu_period = 0;
    });
    clear_if_missing("cpuset", &|limits| {
        limits.cpus.clear();
        limits.memory_nodes.clear();
    });
    clear_if_missing("memory", &|limits| {
        limits.memory = 0;
        limits.memory_and_swap = 0;
    });
    clear_if_missing("hugetlb", &|limits| {
        limits.hugepages.retain(|_, limit| *limit == 0);
    });
    for file in requested.unified.keys() {
        let controller = file.split('.').next().unwrap_or_default();
        // Files such as `cgroup.max.depth` belong to no controller.
        if controller == "cgroup" {
            continue;
        }
        clear_if_missing(controller, &|limits| {
            limits.unified.remove(file);
        });
    }
    (remaining, missing)
}

/// Converts limits to the OCI form, and leaves out those that are not set.
pub fn to_oci(requested: &Resources) -> Result<LinuxResources> {
    let mut cpu = LinuxCpu::default();
    cpu.set_shares(unsigned("CPU shares", requested.cpu_shares)?)
        .set_period(unsigned("CPU period", requested.cpu_period)?)
        .set_quota(signed(requested.cpu_quota))
        .set_cpus(non_empty(&requested.cpus))
        .set_mems(non_empty(&requested.memory_nodes));

    let memory_limit = signed(requested.memory);
    let mut memory = LinuxMemory::default();
    memory
        .set_limit(memory_limit)
        .set_swap(signed(requested.memory_and_swap).or(memory_limit));

    let mut hugepages = Vec::new();
    for (size, limit) in &requested.hugepages {
        let limit = LinuxHugepageLimitBuilder::default()
            .page_size(size)
            .limit(i64::try_from(*limit).unwrap_or(i64::MAX))
            .build()?;
        hugepages.push(limit);
    }

    let mut resources = LinuxResources::default();
    resources
        .set_cpu(Some(cpu))
        .set_memory(Some(memory).filter(|memory| *memory != LinuxMemory::default()))
        .set_hugepage_limits(Some(hugepages))
        .set_unified(Some(requested.unified.clone().into_iter().collect()));
    Ok(resources)
}

/// Converts a limit for which zero means "not set" and any negative value means "unlimited".
fn signed(value: i64) -> Option<i64> {
    match value {
        0 => None,
        _ => Some(value.max(-1)),
    }
}

/// Converts a value for which zero means "not set" and a negative value is an error.
fn unsigned(name: &str, value: i64) -> Result<Option<u64>> {
    match u64::try_from(value) {
        Ok(0) => Ok(None),
        Ok(value) => Ok(Some(value)),
        Err(_) => bail_with_code!(InvalidArgument, "the {name} cannot be {value}"),
    }
}

fn non_empty(list: &str) -> Option<String> {
    if list.is_empty() {
        None
    } else {
        Some(list.to_owned())
    }
}

/// Returns the app's OOM score adjustment, which must be in the kernel's range.
pub fn oom_score(requested: &Resources) -> Result<i32> {
    match i32::try_from(requested.oom_score_adj) {
        Ok(score @ -1000..=1000) => Ok(score),
        _ => bail_with_code!(
            InvalidArgument,
            "the OOM score adjustment {} is out of range",
            requested.oom_score_adj
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_files_of_every_cgroup_need_no_controller() {
        let mut requested = Resources::default();
        requested
            .unified
            .insert("cgroup.max.depth".into(), "3".into());
        assert_eq!(enforceable(&requested, &[]), (requested.clone(), None));

        let expected = (requested.clone(), Some("pids".to_owned()));
        requested.unified.insert("pids.max".into(), "10".into());
        assert_eq!(enforceable(&requested, &[]), expected);
    }
}
