//! Applies a spec's scheduling policy, I/O priority and memory policy to the calling process.

use anyhow::{Context, Result};
use linux::sys::scheduling::{self, Scheduling};
use oci_spec::runtime::{
    IOPriorityClass, LinuxIOPriority, LinuxMemoryPolicy, LinuxSchedulerFlag, LinuxSchedulerPolicy,
    MemoryPolicyFlagType, MemoryPolicyModeType, Scheduler, Spec,
};
use protocol::error::{Code, ContextWithCode};
use protocol::oci;

/// Applies those of the three that the spec has. The caller must still have its privileges.
pub fn apply(spec: &Spec) -> Result<()> {
    let process = oci::process(spec)?;
    if let Some(scheduler) = process.scheduler() {
        set_scheduler(scheduler).context_with_code(Code::FailedPrecondition, || {
            format!("set the scheduling policy {}", scheduler.policy())
        })?;
    }
    if let Some(priority) = process.io_priority() {
        set_io_priority(priority)
            .context_with_code(Code::InvalidArgument, || "set the I/O priority".into())?;
    }
    if let Some(linux) = spec.linux()
        && let Some(policy) = linux.memory_policy()
    {
        set_memory_policy(policy)
            .context_with_code(Code::InvalidArgument, || "set the memory policy".into())?;
    }
    Ok(())
}

fn set_scheduler(scheduler: &Scheduler) -> Result<()> {
    use LinuxSchedulerPolicy::*;

    let policy = match scheduler.policy() {
        SchedOther => 0,
        SchedFifo => 1,
        SchedRr => 2,
        SchedBatch => 3,
        SchedIso => 4,
        SchedIdle => 5,
        SchedDeadline => 6,
    };
    let mut flags = 0;
    for flag in scheduler.flags().iter().flatten() {
        flags |= scheduler_flag(*flag);
    }

    let outcome = scheduling::set_scheduling(&Scheduling {
        policy,
        flags,
        nice: scheduler.nice().unwrap_or(0),
        priority: scheduler.priority().unwrap_or(0).try_into()?,
        times: [
            scheduler.runtime(),
            scheduler.deadline(),
            scheduler.period(),
        ]
        .map(|time| time.unwrap_or(0)),
    });
    let is_real_time = matches!(scheduler.policy(), SchedFifo | SchedRr);
    match outcome {
        Err(error) if is_real_time && error.raw_os_error() == Some(libc::EPERM) => Err(error)
            .context("a kernel with RT_GROUP_SCHED gives a pod's cgroup no real-time share"),
        outcome => Ok(outcome?),
    }
}

fn scheduler_flag(flag: LinuxSchedulerFlag) -> u64 {
    match flag {
        LinuxSchedulerFlag::SchedResetOnFork => 0x01,
        LinuxSchedulerFlag::SchedFlagReclaim => 0x02,
        LinuxSchedulerFlag::SchedFlagDLOverrun => 0x04,
        LinuxSchedulerFlag::SchedFlagKeepPolicy => 0x08,
        LinuxSchedulerFlag::SchedFlagKeepParams => 0x10,
        LinuxSchedulerFlag::SchedFlagUtilClampMin => 0x20,
        LinuxSchedulerFlag::SchedFlagUtilClampMax => 0x40,
    }
}

fn set_io_priority(priority: &LinuxIOPriority) -> Result<()> {
    let class = match priority.class() {
        IOPriorityClass::IoprioClassRt => 1,
        IOPriorityClass::IoprioClassBe => 2,
        IOPriorityClass::IoprioClassIdle => 3,
    };
    Ok(scheduling::set_io_priority(
        class,
        priority.priority().try_into()?,
    )?)
}

fn set_memory_policy(policy: &LinuxMemoryPolicy) -> Result<()> {
    let mut mode = match policy.mode() {
        MemoryPolicyModeType::MpolDefault => 0,
        MemoryPolicyModeType::MpolPreferred => 1,
        MemoryPolicyModeType::MpolBind => 2,
        MemoryPolicyModeType::MpolInterleave => 3,
        MemoryPolicyModeType::MpolLocal => 4,
        MemoryPolicyModeType::MpolPreferredMany => 5,
        MemoryPolicyModeType::MpolWeightedInterleave => 6,
    };
    for flag in policy.flags().iter().flatten() {
        mode |= match flag {
            MemoryPolicyFlagType::MpolFNumaBalancing => 1 << 13,
            MemoryPolicyFlagType::MpolFRelativeNodes => 1 << 14,
            MemoryPolicyFlagType::MpolFStaticNodes => 1 << 15,
        };
    }

    let nodes = linux::memory_nodes::parse(policy.nodes().as_deref().unwrap_or_default())?;
    Ok(scheduling::set_memory_policy(mode, &nodes)?)
}
