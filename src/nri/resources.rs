//! Converts limits between NRI's form and nacelle's.

use anyhow::Result;
use linux::cgroup;
use protocol::{bail_with_code, error_with_code};

use super::Plugin;
use super::api::{self, OptionalInt64, OptionalUInt64};
use crate::request::Resources;
use crate::support::go::warn_once;

/// Returns limits in NRI's form. Those that are not set are left out.
pub fn describe(limits: &Resources) -> api::LinuxResources {
    let signed = |value| Some(OptionalInt64 { value }).filter(|_| value != 0);
    let unsigned = |value| match u64::try_from(value) {
        Ok(value @ 1..) => Some(OptionalUInt64 { value }),
        _ => None,
    };
    let hugepages = limits
        .hugepages
        .iter()
        .map(|(size, limit)| api::HugepageLimit {
            page_size: size.clone(),
            limit: *limit,
        });

    api::LinuxResources {
        memory: Some(api::LinuxMemory {
            limit: signed(limits.memory),
            swap: signed(limits.memory_and_swap).or(signed(limits.memory)),
            ..Default::default()
        }),
        cpu: Some(api::LinuxCpu {
            shares: unsigned(limits.cpu_shares),
            quota: signed(limits.cpu_quota),
            period: unsigned(limits.cpu_period),
            cpus: limits.cpus.clone(),
            mems: limits.memory_nodes.clone(),
            ..Default::default()
        }),
        hugepage_limits: hugepages.collect(),
        unified: limits.unified.clone(),
        ..Default::default()
    }
}

/// Returns the change that a plugin asks for, in those limits that CRI has too.
///
/// Of the memory's settings, only the limit has an effect. Plugins send the others because
/// containerd ignores them, so they get a warning and no error.
pub fn to_patch(asked: &api::LinuxResources, plugin: &Plugin) -> Result<Resources> {
    let memory = asked.memory.unwrap_or_default();
    let cpu = asked.cpu.clone().unwrap_or_default();
    check_names(asked, &cpu)?;

    let only_the_limit = api::LinuxMemory {
        limit: memory.limit,
        swap: memory.swap.filter(|swap| Some(*swap) == memory.limit),
        ..Default::default()
    };
    if memory != only_the_limit {
        warn_once(&format!(
            "{plugin} sets more of linux.resources.memory than limit, and the rest is ignored"
        ));
    }

    let hugepages = asked.hugepage_limits.iter();
    Ok(Resources {
        cpu_shares: to_signed("cpu.shares", cpu.shares)?,
        cpu_quota: cpu.quota.unwrap_or_default().value,
        cpu_period: to_signed("cpu.period", cpu.period)?,
        cpus: cpu.cpus,
        memory_nodes: cpu.mems,
        memory: memory.limit.unwrap_or_default().value,
        hugepages: hugepages
            .map(|limit| (limit.page_size.clone(), limit.limit))
            .collect(),
        unified: asked.unified.clone(),
        ..Resources::default()
    })
}

/// Fails if a plugin asks for a limit that nacelle cannot give to any app.
pub fn refuse_unsupported(asked: &api::LinuxResources) -> Result<()> {
    let cpu = asked.cpu.clone().unwrap_or_default();
    let mut blockio_class = asked.blockio_class.iter();
    for (field, is_set) in [
        (
            "blockio_class",
            blockio_class.any(|class| !class.value.is_empty()),
        ),
        (
            "cpu.realtime_runtime",
            cpu.realtime_runtime.unwrap_or_default().value != 0,
        ),
        (
            "cpu.realtime_period",
            cpu.realtime_period.unwrap_or_default().value != 0,
        ),
    ] {
        if is_set {
            bail_with_code!(
                Unimplemented,
                "it sets linux.resources.{field}, which nacelle does not support"
            );
        }
    }
    Ok(())
}

/// Refuses what a stage1 would refuse later, when the error could no longer name the plugin.
fn check_names(asked: &api::LinuxResources, cpu: &api::LinuxCpu) -> Result<()> {
    let is_list = |text: &str| {
        text.chars()
            .all(|letter| letter.is_ascii_digit() || ",- ".contains(letter))
    };
    let mut hugepages = asked.hugepage_limits.iter();
    for (field, is_valid, form) in [
        ("cpu.cpus", is_list(&cpu.cpus), "a list such as 0-3,7"),
        ("cpu.mems", is_list(&cpu.mems), "a list such as 0-3,7"),
        (
            "hugepage_limits",
            hugepages.all(|limit| cgroup::is_page_size(&limit.page_size)),
            "page sizes such as 2MB",
        ),
        (
            "unified",
            asked
                .unified
                .keys()
                .all(|name| cgroup::controller_of(name).is_some()),
            "only files of controllers",
        ),
    ] {
        if !is_valid {
            bail_with_code!(InvalidArgument, "linux.resources.{field} must have {form}");
        }
    }
    Ok(())
}

fn to_signed(field: &str, number: Option<OptionalUInt64>) -> Result<i64> {
    let value = number.unwrap_or_default().value;
    value.try_into().map_err(|_| {
        error_with_code!(
            InvalidArgument,
            "linux.resources.{field} is {value}, which is out of range"
        )
    })
}
