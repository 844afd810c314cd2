//! Replaces an app's seccomp profile with a plugin's.

use anyhow::Result;
use oci_spec::runtime::{
    LinuxSeccomp, LinuxSeccompArg, LinuxSeccompArgBuilder, LinuxSyscall, Spec,
};
use protocol::bail_with_code;
use serde::de::DeserializeOwned;

use super::by_name;
use crate::nri::api;

/// Puts the plugin's profile in the spec. It is compiled when the spec is finished.
pub fn set(spec: &mut Spec, asked: &Option<api::LinuxSeccomp>) -> Result<()> {
    let Some(asked) = asked else {
        return Ok(());
    };
    if !asked.listener_path.is_empty() {
        bail_with_code!(Unimplemented, "nacelle does not support listener_path");
    }

    let rules: Result<_> = asked.syscalls.iter().map(to_rule).collect();
    let mut profile = LinuxSeccomp::default();
    profile
        .set_default_action(by_name(&asked.default_action)?)
        .set_default_errno_ret(asked.default_errno.map(|errno| errno.value))
        .set_architectures(Some(by_names(&asked.architectures)?))
        .set_flags(Some(by_names(&asked.flags)?))
        .set_syscalls(Some(rules?));
    let linux = spec.linux_mut().get_or_insert_default();
    linux.set_seccomp(Some(profile));
    Ok(())
}

fn to_rule(asked: &api::LinuxSyscall) -> Result<LinuxSyscall> {
    let comparisons: Result<_> = asked.args.iter().map(to_comparison).collect();
    let mut rule = LinuxSyscall::default();
    rule.set_names(asked.names.clone())
        .set_action(by_name(&asked.action)?)
        .set_errno_ret(asked.errno_ret.map(|errno| errno.value))
        .set_args(Some(comparisons?));
    Ok(rule)
}

fn to_comparison(asked: &api::LinuxSeccompArg) -> Result<LinuxSeccompArg> {
    let operator: oci_spec::runtime::LinuxSeccompOperator = by_name(&asked.op)?;
    let comparison = LinuxSeccompArgBuilder::default()
        .index(usize::try_from(asked.index)?)
        .value(asked.value)
        .value_two(asked.value_two)
        .op(operator);
    Ok(comparison.build()?)
}

fn by_names<T: DeserializeOwned>(names: &[String]) -> Result<Vec<T>> {
    names.iter().map(|name| by_name(name)).collect()
}
