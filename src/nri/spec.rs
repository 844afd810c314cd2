//! Describes an app's OCI spec in NRI's messages, which mirror most of it.

use oci_spec::runtime::{self as oci, Spec};
use serde::Serialize;

use super::api;
use crate::support::disk;

/// The flags of a scheduling policy in both forms. Their names differ, unlike those of other values.
pub const SCHEDULER_FLAGS: [(api::LinuxSchedulerFlag, oci::LinuxSchedulerFlag); 7] = {
    use api::LinuxSchedulerFlag as Nri;
    use oci::LinuxSchedulerFlag as Oci;
    [
        (Nri::SchedFlagResetOnFork, Oci::SchedResetOnFork),
        (Nri::SchedFlagReclaim, Oci::SchedFlagReclaim),
        (Nri::SchedFlagDlOverrun, Oci::SchedFlagDLOverrun),
        (Nri::SchedFlagKeepPolicy, Oci::SchedFlagKeepPolicy),
        (Nri::SchedFlagKeepParams, Oci::SchedFlagKeepParams),
        (Nri::SchedFlagUtilClampMin, Oci::SchedFlagUtilClampMin),
        (Nri::SchedFlagUtilClampMax, Oci::SchedFlagUtilClampMax),
    ]
};

/// Fills in those fields of `container` that come from its spec. `limits` are its current ones.
pub fn describe(spec: &Spec, limits: api::LinuxResources, container: &mut api::Container) {
    container
        .annotations
        .extend(spec.annotations().clone().unwrap_or_default());
    container.mounts = each(spec.mounts(), mount);
    container.hooks = spec.hooks().as_ref().map(hooks);

    let linux = container.linux.get_or_insert_default();
    linux.resources = Some(limits);
    if let Some(section) = spec.linux() {
        describe_linux(section, linux);
    }
    if let Some(process) = spec.process() {
        describe_process(process, container);
    }
}

fn describe_process(process: &oci::Process, container: &mut api::Container) {
    container.args = process.args().clone().unwrap_or_default();
    container.env = process.env().clone().unwrap_or_default();
    container.rlimits = each(process.rlimits(), |limit| api::PosixRlimit {
        r#type: name_of(&limit.typ()),
        hard: limit.hard(),
        soft: limit.soft(),
    });
    container.user = Some(api::User {
        uid: process.user().uid(),
        gid: process.user().gid(),
        additional_gids: process.user().additional_gids().clone().unwrap_or_default(),
    });

    let linux = container.linux.get_or_insert_default();
    linux.oom_score_adj = process.oom_score_adj().map(|score| api::OptionalInt {
        value: score.into(),
    });
    linux.scheduler = process.scheduler().as_ref().map(scheduler);
    linux.io_priority = process.io_priority().as_ref().map(io_priority);
}

fn describe_linux(section: &oci::Linux, linux: &mut api::LinuxContainer) {
    linux.namespaces = each(section.namespaces(), |namespace| api::LinuxNamespace {
        r#type: name_of(&namespace.typ()),
        path: path_or_empty(namespace.path()),
    });
    linux.devices = each(section.devices(), device);
    linux.cgroups_path = path_or_empty(section.cgroups_path());
    linux.seccomp_policy = section.seccomp().as_ref().map(seccomp);
    linux.sysctl = section.sysctl().clone().into_iter().flatten().collect();
    linux.rdt = section.intel_rdt().as_ref().map(rdt);
    for (host_name, device) in section.net_devices().iter().flatten() {
        let name = device.name().clone().unwrap_or_default();
        let device = api::LinuxNetDevice { name };
        linux.net_devices.insert(host_name.clone(), device);
    }

    if let (Some(in_spec), Some(limits)) = (section.resources(), &mut linux.resources) {
        limits.devices = each(in_spec.devices(), device_rule);
        limits.pids = in_spec.pids().as_ref().map(|pids| api::LinuxPids {
            limit: pids.limit(),
        });
    }
}

fn mount(mount: &oci::Mount) -> api::Mount {
    api::Mount {
        destination: disk::to_text(mount.destination()),
        r#type: mount.typ().clone().unwrap_or_default(),
        source: path_or_empty(mount.source()),
        options: mount.options().clone().unwrap_or_default(),
    }
}

#[allow(deprecated, reason = "vendors still use prestart")]
fn hooks(hooks: &oci::Hooks) -> api::Hooks {
    api::Hooks {
        prestart: each(hooks.prestart(), hook),
        create_runtime: each(hooks.create_runtime(), hook),
        create_container: each(hooks.create_container(), hook),
        start_container: each(hooks.start_container(), hook),
        poststart: each(hooks.poststart(), hook),
        poststop: each(hooks.poststop(), hook),
    }
}

fn hook(hook: &oci::Hook) -> api::Hook {
    api::Hook {
        path: disk::to_text(hook.path()),
        args: hook.args().clone().unwrap_or_default(),
        env: hook.env().clone().unwrap_or_default(),
        timeout: hook.timeout().map(|value| api::OptionalInt { value }),
    }
}

fn device(node: &oci::LinuxDevice) -> api::LinuxDevice {
    api::LinuxDevice {
        path: disk::to_text(node.path()),
        r#type: name_of(&node.typ()),
        major: node.major(),
        minor: node.minor(),
        file_mode: node
            .file_mode()
            .map(|value| api::OptionalFileMode { value }),
        uid: node.uid().map(|value| api::OptionalUInt32 { value }),
        gid: node.gid().map(|value| api::OptionalUInt32 { value }),
    }
}

fn device_rule(rule: &oci::LinuxDeviceCgroup) -> api::LinuxDeviceCgroup {
    api::LinuxDeviceCgroup {
        allow: rule.allow(),
        r#type: name_of(&rule.typ()),
        major: rule.major().map(|value| api::OptionalInt64 { value }),
        minor: rule.minor().map(|value| api::OptionalInt64 { value }),
        access: rule.access().clone().unwrap_or_default(),
    }
}

fn scheduler(scheduler: &oci::Scheduler) -> api::LinuxScheduler {
    let policy = api::LinuxSchedulerPolicy::from_str_name(&name_of(scheduler.policy()));
    let mut flags = Vec::new();
    for (in_nri, in_spec) in SCHEDULER_FLAGS {
        if scheduler
            .flags()
            .iter()
            .flatten()
            .any(|flag| *flag == in_spec)
        {
            flags.push(in_nri.into());
        }
    }
    api::LinuxScheduler {
        policy: policy.unwrap_or_default().into(),
        nice: scheduler.nice().unwrap_or(0),
        priority: scheduler.priority().unwrap_or(0),
        flags,
        runtime: scheduler.runtime().unwrap_or(0),
        deadline: scheduler.deadline().unwrap_or(0),
        period: scheduler.period().unwrap_or(0),
    }
}

fn io_priority(priority: &oci::LinuxIOPriority) -> api::LinuxIoPriority {
    let class = api::IoPrioClass::from_str_name(&name_of(&priority.class()));
    api::LinuxIoPriority {
        class: class.unwrap_or_default().into(),
        priority: priority.priority().try_into().unwrap_or(0),
    }
}

fn rdt(rdt: &oci::LinuxIntelRdt) -> api::LinuxRdt {
    api::LinuxRdt {
        clos_id: rdt
            .clos_id()
            .clone()
            .map(|value| api::OptionalString { value }),
        schemata: rdt
            .schemata()
            .clone()
            .map(|value| api::OptionalRepeatedString { value }),
        enable_monitoring: rdt
            .enable_monitoring()
            .map(|value| api::OptionalBool { value }),
        remove: false,
    }
}

fn seccomp(profile: &oci::LinuxSeccomp) -> api::LinuxSeccomp {
    api::LinuxSeccomp {
        default_action: name_of(&profile.default_action()),
        default_errno: profile
            .default_errno_ret()
            .map(|value| api::OptionalUInt32 { value }),
        architectures: each(profile.architectures(), name_of),
        flags: each(profile.flags(), name_of),
        syscalls: each(profile.syscalls(), seccomp_rule),
        ..Default::default()
    }
}

fn seccomp_rule(rule: &oci::LinuxSyscall) -> api::LinuxSyscall {
    api::LinuxSyscall {
        names: rule.names().clone(),
        action: name_of(&rule.action()),
        errno_ret: rule.errno_ret().map(|value| api::OptionalUInt32 { value }),
        args: each(rule.args(), |comparison| api::LinuxSeccompArg {
            index: comparison.index().try_into().unwrap_or(u32::MAX),
            value: comparison.value(),
            value_two: comparison.value_two().unwrap_or(0),
            op: name_of(&comparison.op()),
        }),
    }
}

/// Converts each item of a list that may be absent.
fn each<T, U>(list: &Option<Vec<T>>, convert: impl Fn(&T) -> U) -> Vec<U> {
    list.iter().flatten().map(convert).collect()
}

fn path_or_empty(path: &Option<std::path::PathBuf>) -> String {
    path.as_deref().map(disk::to_text).unwrap_or_default()
}

/// Returns the word that a spec has for an enum's value. It is empty for an absent value.
fn name_of(value: &impl Serialize) -> String {
    match serde_json::to_value(value) {
        Ok(serde_json::Value::String(name)) => name,
        _ => String::new(),
    }
}
