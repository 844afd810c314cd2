//! Describes a profile as `linux.seccomp` of a spec.
//!
//! A profile is read more leniently than a spec is. So what has no effect on the filter, and would
//! make the spec invalid, is left out.

use anyhow::Result;
use oci_spec::runtime::{
    Arch, LinuxSeccomp, LinuxSeccompAction, LinuxSeccompArg, LinuxSeccompArgBuilder,
    LinuxSeccompFilterFlag, LinuxSeccompOperator, LinuxSyscall,
};
use serde::de::DeserializeOwned;

use super::compile::returned_data;
use super::profile::{Comparison, Profile, Rule};

/// Returns the OCI form of a profile that has been reduced to that form's keys, and that compiles.
pub fn describe(profile: &Profile) -> Result<LinuxSeccomp> {
    let mut architectures = Vec::new();
    for name in &profile.architectures {
        let architecture = parse(name)?;
        // A filter always covers the native architecture, and OCI has no such name for it.
        if architecture != Arch::ScmpArchNative {
            architectures.push(architecture);
        }
    }

    let flags = match &profile.flags {
        Some(names) => names
            .iter()
            .map(|name| parse(name))
            .collect::<Result<_>>()?,
        None => vec![LinuxSeccompFilterFlag::SeccompFilterFlagSpecAllow],
    };

    let mut rules = Vec::new();
    for rule in &profile.syscalls {
        if let Some(rule) = describe_rule(rule)? {
            rules.push(rule);
        }
    }

    let default_action = parse(&profile.default_action)?;
    let mut seccomp = LinuxSeccomp::default();
    seccomp
        .set_default_action(default_action)
        .set_default_errno_ret(errno_of(default_action, profile.default_errno_ret))
        .set_architectures(Some(architectures))
        .set_flags(Some(flags))
        .set_syscalls(Some(rules));
    Ok(seccomp)
}

/// Returns `None` for a rule that has no effect and no valid form.
fn describe_rule(rule: &Rule) -> Result<Option<LinuxSyscall>> {
    if rule.names.is_empty() {
        return Ok(None);
    }
    // The profile has compiled, so a rule with an unknown comparison is one that was skipped.
    let comparisons: Result<Vec<_>> = rule.args.iter().map(describe_comparison).collect();
    let Ok(comparisons) = comparisons else {
        return Ok(None);
    };

    let action = parse(&rule.action)?;
    let mut described = LinuxSyscall::default();
    described
        .set_names(rule.names.clone())
        .set_action(action)
        .set_errno_ret(errno_of(action, rule.errno_ret));
    if !comparisons.is_empty() {
        described.set_args(Some(comparisons));
    }
    Ok(Some(described))
}

fn describe_comparison(comparison: &Comparison) -> Result<LinuxSeccompArg> {
    let op: LinuxSeccompOperator = parse(&comparison.op)?;
    let mut described = LinuxSeccompArgBuilder::default()
        .index(usize::try_from(comparison.index)?)
        .value(comparison.value)
        .op(op);
    if comparison.value_two != 0 {
        described = described.value_two(comparison.value_two);
    }
    Ok(described.build()?)
}

/// Returns the errno that the filter gives. OCI forbids one beside an action that returns none.
fn errno_of(action: LinuxSeccompAction, requested: Option<u32>) -> Option<u32> {
    match action {
        LinuxSeccompAction::ScmpActErrno | LinuxSeccompAction::ScmpActTrace => {
            Some(returned_data(requested))
        }
        _ => None,
    }
}

/// Parses the name of an action, an architecture, a comparison or a flag.
fn parse<T: DeserializeOwned>(name: &str) -> Result<T> {
    Ok(serde_json::from_value(name.into())?)
}
