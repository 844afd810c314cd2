//! Turns the limits that an app asks for into those of an OCI spec.

use anyhow::Result;
use oci_spec::runtime::{LinuxCpu, LinuxHugepageLimitBuilder, LinuxMemory, LinuxResources};
use protocol::error_with_code;

use crate::request::Resources;

/// What these controllers can enforce, and a controller that the rest would need.
pub(super) fn within(asked: &Resources, controllers: &[String]) -> (Resources, Option<String>) {
    let (mut rest, mut lacking) = (asked.clone(), None);
    let mut without = |controller: &str, strip: &dyn Fn(&mut Resources)| {
        if !controllers.iter().any(|it| it == controller) {
            let before = rest.clone();
            strip(&mut rest);
            if rest != before {
                lacking = Some(controller.to_owned());
            }
        }
    };
    without("cpu", &|it| {
        (it.cpu_shares, it.cpu_quota, it.cpu_period) = (0, 0, 0)
    });
    without("cpuset", &|it| {
        (it.cpus, it.memory_nodes) = Default::default()
    });
    without("memory", &|it| (it.memory, it.memory_and_swap) = (0, 0));
    without("hugetlb", &|it| it.hugepages.retain(|_, limit| *limit == 0));
    for key in asked.unified.keys() {
        without(key.split('.').next().unwrap_or_default(), &|it| {
            drop(it.unified.remove(key))
        });
    }
    (rest, lacking)
}

pub(super) fn to_oci(asked: &Resources) -> Result<LinuxResources> {
    let said = |value: i64| (value != 0).then_some(value.max(-1));
    let positive = |name: &str, value: i64| {
        let value = u64::try_from(value)
            .map_err(|_| error_with_code!(InvalidArgument, "the {name} cannot be {value}"));
        value.map(|value| (value != 0).then_some(value))
    };
    let list = |list: &String| (!list.is_empty()).then(|| list.clone());

    let mut cpu = LinuxCpu::default();
    cpu.set_shares(positive("CPU shares", asked.cpu_shares)?)
        .set_period(positive("CPU period", asked.cpu_period)?);
    cpu.set_quota(said(asked.cpu_quota))
        .set_cpus(list(&asked.cpus))
        .set_mems(list(&asked.memory_nodes));
    let mut memory = LinuxMemory::default();
    memory
        .set_limit(said(asked.memory))
        .set_swap(said(asked.memory_and_swap).or(said(asked.memory)));
    let hugepages = asked.hugepages.iter().map(|(size, limit)| {
        LinuxHugepageLimitBuilder::default()
            .page_size(size)
            .limit(i64::try_from(*limit).unwrap_or(i64::MAX))
            .build()
    });

    let mut resources = LinuxResources::default();
    resources
        .set_cpu(Some(cpu))
        .set_memory(Some(memory).filter(|memory| *memory != LinuxMemory::default()));
    resources.set_hugepage_limits(Some(hugepages.collect::<Result<_, _>>()?));
    resources.set_unified(Some(asked.unified.clone().into_iter().collect()));
    Ok(resources)
}

pub(super) fn oom_score(asked: &Resources) -> Result<i32> {
    let score = i32::try_from(asked.oom_score_adj)
        .ok()
        .filter(|score| (-1000..=1000).contains(score));
    score.ok_or_else(|| {
        error_with_code!(
            InvalidArgument,
            "the OOM score adjustment {} is out of range",
            asked.oom_score_adj
        )
    })
}
