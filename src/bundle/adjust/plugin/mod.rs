//! Applies an NRI plugin's adjustment to an app's spec. An error names the field as NRI does.

mod devices;
mod limits;
mod mounts;
mod process;
mod seccomp;

use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, bail};
use protocol::bail_with_code;
use protocol::error::{Code, ContextWithCode, code_of};
use serde::de::DeserializeOwned;

pub use self::mounts::expect_sources;
use super::{cdi, hooks};
use crate::bundle::{Draft, sysctl};
use crate::flavour::Feature;
use crate::nri::{Plugin, api, removed_key};

/// Makes the changes in `asked`. After an error the draft is half changed, and must be dropped.
pub fn apply(
    draft: &mut Draft<'_>,
    asked: &api::ContainerAdjustment,
    plugin: &Plugin,
) -> Result<()> {
    let linux = asked.linux.clone().unwrap_or_default();
    refuse_unsupported(draft, asked, &linux)?;
    let pod = draft.request.pod;

    let spec = &mut draft.spec;
    edit_map(
        spec.annotations_mut().get_or_insert_default(),
        &asked.annotations,
    );
    field("env", process::set_variables(spec, &asked.env))?;
    field("args", process::set_arguments(spec, &asked.args))?;
    field("rlimits", process::set_rlimits(spec, &asked.rlimits))?;
    field("hooks", add_hooks(spec, &asked.hooks))?;
    field(
        "linux.scheduler",
        process::set_scheduler(spec, &linux.scheduler),
    )?;
    field(
        "linux.io_priority",
        process::set_io_priority(spec, linux.io_priority),
    )?;
    field(
        "linux.memory_policy",
        process::set_memory_policy(spec, &linux.memory_policy),
    )?;
    field(
        "linux.seccomp_policy",
        seccomp::set(spec, &linux.seccomp_policy),
    )?;
    field(
        "linux.net_devices",
        devices::set_interfaces(spec, &linux.net_devices, pod),
    )?;
    field("linux.sysctl", set_sysctls(draft, &linux.sysctl))?;

    // The plugin's own devices and mounts come after those of CDI, so that they can replace them.
    field("CDI_devices", add_cdi_devices(draft, &asked.cdi_devices))?;
    field(
        "linux.devices",
        devices::set_nodes(&mut draft.spec, &linux.devices),
    )?;
    field("mounts", mounts::set(draft, &asked.mounts, plugin))?;

    field(
        "linux.oom_score_adj",
        limits::set_oom_score(draft, linux.oom_score_adj),
    )?;
    if let Some(resources) = &linux.resources {
        limits::set(draft, resources, plugin)?;
    }
    field("linux.rdt", limits::set_rdt(&mut draft.spec, &linux.rdt))
}

/// Names the field in an error, and blames the plugin unless the error has a code already.
fn field(name: &str, outcome: Result<()>) -> Result<()> {
    let code = match outcome.as_ref().map_err(code_of) {
        Ok(()) | Err(Code::Unknown) => Code::InvalidArgument,
        Err(code) => code,
    };
    outcome.context_with_code(code, || name.into())
}

fn refuse_unsupported(
    draft: &Draft<'_>,
    asked: &api::ContainerAdjustment,
    linux: &api::LinuxContainerAdjustment,
) -> Result<()> {
    for (name, is_set) in [
        ("linux.cgroups_path", !linux.cgroups_path.is_empty()),
        ("linux.namespaces", !linux.namespaces.is_empty()),
    ] {
        if is_set {
            bail_with_code!(
                Unimplemented,
                "it sets {name}, which only the app's pod can decide"
            );
        }
    }

    let has_hooks = asked
        .hooks
        .iter()
        .any(|hooks| *hooks != api::Hooks::default());
    let rdt_class = linux.resources.iter().flat_map(|limits| &limits.rdt_class);
    let has_rdt = rdt_class.into_iter().any(|class| !class.value.is_empty())
        || linux
            .rdt
            .iter()
            .any(|rdt| rdt.clos_id.is_some() || rdt.schemata.is_some());
    for (name, is_set) in [
        ("hooks", has_hooks),
        ("CDI_devices", !asked.cdi_devices.is_empty()),
        ("linux.devices", !linux.devices.is_empty()),
        ("linux.net_devices", !linux.net_devices.is_empty()),
        ("linux.rdt", has_rdt),
        ("linux.memory_policy", linux.memory_policy.is_some()),
    ] {
        let flavour = draft.request.flavour;
        flavour.require(Feature::HostKernel, is_set, &format!("a plugin's {name}"))?;
    }
    Ok(())
}

/// Removes the entries that `changes` marks, and then sets its others.
fn edit_map<T: Clone>(map: &mut HashMap<String, T>, changes: &BTreeMap<String, T>) {
    for key in changes.keys().filter_map(|key| removed_key(key)) {
        map.remove(key);
    }
    for (key, value) in changes {
        if removed_key(key).is_none() {
            map.insert(key.clone(), value.clone());
        }
    }
}

fn set_sysctls(draft: &mut Draft<'_>, changes: &BTreeMap<String, String>) -> Result<()> {
    if changes.is_empty() {
        return Ok(());
    }
    let linux = draft.spec.linux_mut().get_or_insert_default();
    edit_map(linux.sysctl_mut().get_or_insert_default(), changes);
    sysctl::for_app(&draft.spec, draft.request.pod).map(drop)
}

fn add_cdi_devices(draft: &mut Draft<'_>, devices: &[api::CdiDevice]) -> Result<()> {
    if devices.is_empty() {
        return Ok(());
    }
    let names: Vec<_> = devices.iter().map(|device| device.name.clone()).collect();
    cdi::add_devices(draft.builder, &draft.request, &names, &mut draft.spec)
}

fn add_hooks(spec: &mut oci_spec::runtime::Spec, asked: &Option<api::Hooks>) -> Result<()> {
    let Some(asked) = asked else {
        return Ok(());
    };
    for (stage, list) in [
        ("prestart", &asked.prestart),
        ("createRuntime", &asked.create_runtime),
        ("createContainer", &asked.create_container),
        ("startContainer", &asked.start_container),
        ("poststart", &asked.poststart),
        ("poststop", &asked.poststop),
    ] {
        for hook in list {
            let timeout = hook.timeout.map(|seconds| seconds.value);
            let hook = hooks::checked(&hook.path, &hook.args, &hook.env, timeout)?;
            hooks::add(spec, stage, hook)?;
        }
    }
    Ok(())
}

/// Returns the value of an OCI enum that a spec writes as `name`.
fn by_name<T: DeserializeOwned>(name: &str) -> Result<T> {
    match serde_json::from_value(name.into()) {
        Ok(value) => Ok(value),
        Err(_) => bail!("\"{name:.64}\" is not a known value"),
    }
}

/// Returns the value of one of NRI's enums.
fn by_number<T: TryFrom<i32>>(number: i32) -> Result<T> {
    match number.try_into() {
        Ok(value) => Ok(value),
        Err(_) => bail!("{number} is not a known value"),
    }
}
