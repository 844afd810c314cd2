//! Applies a plugin's changes to an app's program, and to how the kernel schedules it.

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::{
    IOPriorityClass, LinuxIOPriorityBuilder, LinuxMemoryPolicy, Process, Scheduler, Spec,
};

use super::{by_name, by_number, cdi};
use crate::bundle::Ulimit;
use crate::nri::spec::SCHEDULER_FLAGS;
use crate::nri::{api, removed_key};

fn process_of(spec: &mut Spec) -> &mut Process {
    spec.process_mut().get_or_insert_default()
}

/// Removes the variables that `changes` marks, and then sets its others.
pub fn set_variables(spec: &mut Spec, changes: &[api::KeyValue]) -> Result<()> {
    let process = process_of(spec);
    let mut entries = Vec::new();
    for api::KeyValue { key, value } in changes {
        if let Some(name) = removed_key(key) {
            let env = process.env_mut().get_or_insert_default();
            env.retain(|entry| entry.split('=').next() != Some(name));
            continue;
        }
        ensure!(
            !key.is_empty() && !key.contains(['=', '\0']),
            "\"{key:.64}\" cannot be the name of a variable"
        );
        ensure!(!value.contains('\0'), "{key:.64} has a NUL byte");
        entries.push(format!("{key}={value}"));
    }
    cdi::set_variables(process, &entries);
    Ok(())
}

/// Replaces the app's command line. An empty first argument only marks an override.
pub fn set_arguments(spec: &mut Spec, arguments: &[String]) -> Result<()> {
    let arguments = match arguments {
        [first, rest @ ..] if first.is_empty() => rest,
        all => all,
    };
    ensure!(
        !arguments.iter().any(|argument| argument.contains('\0')),
        "one has a NUL byte"
    );
    if !arguments.is_empty() {
        process_of(spec).set_args(Some(arguments.to_vec()));
    }
    Ok(())
}

/// Replaces the limits of the kinds in `changes`.
pub fn set_rlimits(spec: &mut Spec, changes: &[api::PosixRlimit]) -> Result<()> {
    let process = process_of(spec);
    let mut limits = process.rlimits().clone().unwrap_or_default();
    for api::PosixRlimit { r#type, hard, soft } in changes {
        let limit = Ulimit::new(r#type, *soft, *hard).with_context(|| format!("{type:.64}"))?;
        limit.replace_in(&mut limits)?;
    }
    process.set_rlimits(Some(limits));
    Ok(())
}

/// Sets the scheduling policy, or removes it if the plugin names none.
pub fn set_scheduler(spec: &mut Spec, asked: &Option<api::LinuxScheduler>) -> Result<()> {
    use api::LinuxSchedulerPolicy::{SchedFifo, SchedNone, SchedRr};

    let Some(asked) = asked else {
        return Ok(());
    };
    let policy: api::LinuxSchedulerPolicy = by_number(asked.policy)?;
    if policy == SchedNone {
        process_of(spec).set_scheduler(None);
        return Ok(());
    }
    let priorities = if matches!(policy, SchedFifo | SchedRr) {
        1..=99
    } else {
        0..=0
    };
    ensure!(
        priorities.contains(&asked.priority),
        "{} cannot have the priority {}",
        policy.as_str_name(),
        asked.priority
    );
    ensure!(
        (-20..=19).contains(&asked.nice),
        "nice cannot be {}",
        asked.nice
    );

    let mut flags = Vec::new();
    for number in &asked.flags {
        let flag: api::LinuxSchedulerFlag = by_number(*number)?;
        let pair = SCHEDULER_FLAGS.iter().find(|(in_nri, _)| *in_nri == flag);
        flags.extend(pair.map(|(_, in_spec)| *in_spec));
    }

    let mut scheduler = Scheduler::default();
    scheduler
        .set_policy(by_name(policy.as_str_name())?)
        .set_nice(Some(asked.nice))
        .set_priority(Some(asked.priority))
        .set_flags(Some(flags))
        .set_runtime(Some(asked.runtime))
        .set_deadline(Some(asked.deadline))
        .set_period(Some(asked.period));
    process_of(spec).set_scheduler(Some(scheduler));
    Ok(())
}

/// Sets the I/O priority, or removes it if the plugin names no class.
pub fn set_io_priority(spec: &mut Spec, asked: Option<api::LinuxIoPriority>) -> Result<()> {
    let Some(asked) = asked else {
        return Ok(());
    };
    let class: api::IoPrioClass = by_number(asked.class)?;
    if class == api::IoPrioClass::IoprioClassNone {
        process_of(spec).set_io_priority(None);
        return Ok(());
    }
    ensure!(
        (0..=7).contains(&asked.priority),
        "priority is {}, and must be from 0 to 7",
        asked.priority
    );

    let priority = LinuxIOPriorityBuilder::default()
        .class(by_name::<IOPriorityClass>(class.as_str_name())?)
        .priority(asked.priority)
        .build()?;
    process_of(spec).set_io_priority(Some(priority));
    Ok(())
}

/// Sets the policy by which the app's memory is spread over the machine's nodes.
pub fn set_memory_policy(spec: &mut Spec, asked: &Option<api::LinuxMemoryPolicy>) -> Result<()> {
    let Some(asked) = asked else {
        return Ok(());
    };
    linux::memory_nodes::parse(&asked.nodes)?;
    let mut flags = Vec::new();
    for number in &asked.flags {
        flags.push(by_name(by_number::<api::MpolFlag>(*number)?.as_str_name())?);
    }

    let mut policy = LinuxMemoryPolicy::default();
    policy
        .set_mode(by_name(
            by_number::<api::MpolMode>(asked.mode)?.as_str_name(),
        )?)
        .set_nodes(Some(asked.nodes.clone()))
        .set_flags(Some(flags));
    let linux = spec.linux_mut().get_or_insert_default();
    linux.set_memory_policy(Some(policy));
    Ok(())
}
