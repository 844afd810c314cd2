//! Devices that a vendor has described for the Container Device Interface, as edits to an app's spec.

mod file;
mod lookup;
mod mounts;
mod nodes;
mod validation;

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use oci_spec::runtime::{self as oci, Hooks, LinuxIntelRdt, LinuxNetDevice, Process, Spec};
use protocol::error::{Code, ContextWithCode};

use self::file::{Edits, Hook, IntelRdt};
use super::Request;
use crate::request::AppConfig;
use crate::support::text;

/// How device plugins named them before CRI had a field for it. kubelet never lets a pod set an app's annotations.
const ANNOTATION_PREFIX: &str = "cdi.k8s.io/";

/// Each once.
pub fn names(app: &AppConfig) -> Vec<String> {
    let annotated = app
        .annotations
        .iter()
        .filter(|(key, _)| key.starts_with(ANNOTATION_PREFIX));
    let mut names = Vec::new();
    for name in app
        .cdi_devices
        .iter()
        .map(String::as_str)
        .chain(annotated.flat_map(|(_, list)| list.split(',')))
    {
        if !names.iter().any(|known| known == name) {
            names.push(name.to_owned());
        }
    }
    names
}

/// `dirs` are where the specs are.
pub fn inject(spec: &mut Spec, request: &Request<'_>, dirs: &[PathBuf]) -> Result<()> {
    let names = names(request.app);
    if names.is_empty() {
        warn_of_missing_gpu(spec, request);
        return Ok(());
    }
    let all = lookup::edits_for(&names, dirs)?;
    let action = || format!("add the CDI devices {}", names.join(", "));
    for edits in &all {
        apply(spec, edits, request).context_with_code(Code::FailedPrecondition, action)?;
    }
    if all.iter().any(|edits| !edits.mounts.is_empty()) {
        mounts::sort(spec.mounts_mut().get_or_insert_default());
    }
    Ok(())
}

/// By default NVIDIA's device plugin only sets a variable, for NVIDIA's own runtime to act on.
fn warn_of_missing_gpu(spec: &Spec, Request { app, pod, .. }: &Request<'_>) {
    let mut env = spec
        .process()
        .iter()
        .flat_map(|process| process.env().iter().flatten());
    let wanted = env.find_map(|entry| entry.strip_prefix("NVIDIA_VISIBLE_DEVICES="));
    if wanted.is_some_and(|devices| !["", "none", "void"].contains(&devices)) {
        let who = format!(
            "app {} of pod {}/{}",
            app.name.name, pod.name.namespace, pod.name.name
        );
        tracing::warn!(
            "{} has NVIDIA_VISIBLE_DEVICES but no CDI device, so it gets no GPU; \
             run NVIDIA's device plugin with DEVICE_LIST_STRATEGY=cdi-cri",
            text::printable(&who)
        );
    }
}

fn apply(spec: &mut Spec, edits: &Edits, Request { pod, .. }: &Request<'_>) -> Result<()> {
    let process = spec.process_mut().get_or_insert_default();
    edit_process(process, edits);
    let user = process.user().clone();

    let linux = spec.linux_mut().get_or_insert_default();
    for node in &edits.device_nodes {
        nodes::add(linux, node, &user)
            .with_context(|| format!("find the device for {}", node.path))?;
    }
    for asked in &edits.net_devices {
        if !pod.has_own_network() {
            bail!(
                "a pod on the host's network cannot be given {}",
                asked.host_interface_name
            );
        }
        let mut device = LinuxNetDevice::default();
        device.set_name(Some(asked.name.clone()));
        let mut devices = linux.net_devices().clone().unwrap_or_default();
        devices.insert(asked.host_interface_name.clone(), device);
        linux.set_net_devices(Some(devices));
    }
    if let Some(asked) = &edits.intel_rdt {
        linux::resctrl::expect_mounted()?;
        linux.set_intel_rdt(Some(intel_rdt(asked)));
    }
    for mount in &edits.mounts {
        mounts::add(
            spec.mounts_mut().get_or_insert_default(),
            mount,
            pod.namespaces.users.is_some(),
        )?;
    }
    edits
        .hooks
        .iter()
        .try_for_each(|hook| add_hook(spec.hooks_mut().get_or_insert_default(), hook))
}

fn edit_process(process: &mut Process, edits: &Edits) {
    let env = process.env_mut().get_or_insert_default();
    for entry in &edits.env {
        match env
            .iter_mut()
            .rfind(|earlier| earlier.split('=').next() == entry.split('=').next())
        {
            Some(earlier) => earlier.clone_from(entry),
            None => env.push(entry.clone()),
        }
    }
    let groups = process
        .user_mut()
        .additional_gids_mut()
        .get_or_insert_default();
    for gid in &edits.additional_gids {
        if *gid != 0 && !groups.contains(gid) {
            groups.push(*gid);
        }
    }
}

fn intel_rdt(asked: &IntelRdt) -> LinuxIntelRdt {
    let lines = [&asked.l3_cache_schema, &asked.mem_bw_schema]
        .into_iter()
        .chain(&asked.schemata);
    let mut rdt = LinuxIntelRdt::default();
    rdt.set_clos_id(Some(asked.clos_id.clone()).filter(|name| !name.is_empty()));
    rdt.set_schemata(Some(
        lines.filter(|line| !line.is_empty()).cloned().collect(),
    ));
    rdt.set_enable_monitoring(Some(asked.enable_monitoring));
    rdt
}

#[allow(deprecated, reason = "vendors still use prestart")]
fn add_hook(hooks: &mut Hooks, asked: &Hook) -> Result<()> {
    let mut hook = oci::Hook::default();
    hook.set_path(asked.path.as_str().into())
        .set_args(Some(asked.args.clone()));
    hook.set_env(Some(asked.env.clone()))
        .set_timeout(asked.timeout);
    let list = match asked.hook_name.as_str() {
        "prestart" => hooks.prestart_mut(),
        "createRuntime" => hooks.create_runtime_mut(),
        "createContainer" => hooks.create_container_mut(),
        "startContainer" => hooks.start_container_mut(),
        "poststart" => hooks.poststart_mut(),
        "poststop" => hooks.poststop_mut(),
        other => bail!("there is no hook {other:?}"),
    };
    list.get_or_insert_default().push(hook);
    Ok(())
}
