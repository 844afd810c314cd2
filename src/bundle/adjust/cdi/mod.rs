//! Adds devices to an app's spec, as their vendors have described them for the Container Device
//! Interface (CDI).

mod file;
mod lookup;
pub(super) mod mounts;
mod nodes;
mod validation;

use anyhow::{Context, Result, bail};
use oci_spec::runtime::{self as oci, Linux, LinuxIntelRdt, LinuxNetDevice, Process, Spec};
use protocol::error::{Code, ContextWithCode};

use self::file::{Edits, Hook, IntelRdt, NetDevice};
use super::hooks;
use crate::bundle::{Builder, Request};
use crate::request::{AppConfig, PodConfig};
use crate::support::text;

/// Device plugins named devices in these annotations before CRI had a field for them. kubelet never
/// lets a pod set an app's annotations.
const ANNOTATION_PREFIX: &str = "cdi.k8s.io/";

/// Returns the names of the CDI devices that an app asks for, each once.
pub fn device_names(app: &AppConfig) -> Vec<String> {
    let from_field = app.cdi_devices.iter().map(String::as_str);
    let from_annotations = app
        .annotations
        .iter()
        .filter(|(key, _)| key.starts_with(ANNOTATION_PREFIX))
        .flat_map(|(_, list)| list.split(','));

    let mut names = Vec::new();
    for name in from_field.chain(from_annotations) {
        if !names.iter().any(|known| known == name) {
            names.push(name.to_owned());
        }
    }
    names
}

/// Applies the edits of the app's CDI devices to its spec.
pub fn inject(builder: &Builder, request: &Request<'_>, spec: &mut Spec) -> Result<()> {
    let names = device_names(request.app);
    if names.is_empty() {
        warn_of_missing_gpu(spec, request);
        return Ok(());
    }
    add_devices(builder, request, &names, spec)
}

/// Applies the edits of the CDI devices `names` to an app's spec.
pub(super) fn add_devices(
    builder: &Builder,
    request: &Request<'_>,
    names: &[String],
    spec: &mut Spec,
) -> Result<()> {
    let all_edits = lookup::edits_for(names, &builder.policy.cdi_dirs)?;
    for edits in &all_edits {
        apply(spec, edits, request.pod).context_with_code(Code::FailedPrecondition, || {
            format!("add the CDI devices {}", names.join(", "))
        })?;
    }

    if all_edits.iter().any(|edits| !edits.mounts.is_empty()) {
        mounts::sort(spec.mounts_mut().get_or_insert_default());
    }
    Ok(())
}

/// Warns if the app expects an NVIDIA GPU that it will not get. By default, NVIDIA's device plugin
/// only sets a variable, for NVIDIA's own runtime to act on.
fn warn_of_missing_gpu(spec: &Spec, request: &Request<'_>) {
    let Request { app, pod, .. } = request;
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

fn apply(spec: &mut Spec, edits: &Edits, pod: &PodConfig) -> Result<()> {
    let process = spec.process_mut().get_or_insert_default();
    set_variables(process, &edits.env);
    add_groups(process, &edits.additional_gids);
    let user = process.user().clone();

    let linux = spec.linux_mut().get_or_insert_default();
    for node in &edits.device_nodes {
        nodes::add(linux, node, &user)
            .with_context(|| format!("find the device for {}", node.path))?;
    }
    for device in &edits.net_devices {
        add_net_device(linux, device, pod)?;
    }
    if let Some(requested) = &edits.intel_rdt {
        linux::resctrl::expect_mounted()?;
        linux.set_intel_rdt(Some(intel_rdt(requested)));
    }

    let has_user_namespace = pod.namespaces.users.is_some();
    for mount in &edits.mounts {
        let spec_mounts = spec.mounts_mut().get_or_insert_default();
        mounts::add(spec_mounts, mount, has_user_namespace)?;
    }
    for hook in &edits.hooks {
        add_hook(spec, hook)?;
    }
    Ok(())
}

/// Adds `NAME=VALUE` entries. Each replaces the last entry with its name, if there is one.
pub(super) fn set_variables(process: &mut Process, entries: &[String]) {
    let env = process.env_mut().get_or_insert_default();
    for entry in entries {
        let name = entry.split('=').next();
        let earlier = env
            .iter_mut()
            .rfind(|earlier| earlier.split('=').next() == name);
        match earlier {
            Some(earlier) => earlier.clone_from(entry),
            None => env.push(entry.clone()),
        }
    }
}

/// Adds supplementary groups, but never root's.
fn add_groups(process: &mut Process, gids: &[u32]) {
    let groups = process
        .user_mut()
        .additional_gids_mut()
        .get_or_insert_default();
    for gid in gids {
        if *gid != 0 && !groups.contains(gid) {
            groups.push(*gid);
        }
    }
}

fn add_net_device(linux: &mut Linux, requested: &NetDevice, pod: &PodConfig) -> Result<()> {
    if !pod.has_own_network() {
        bail!(
            "a pod on the host's network cannot be given {}",
            requested.host_interface_name
        );
    }

    let mut device = LinuxNetDevice::default();
    device.set_name(Some(requested.name.clone()));
    let mut devices = linux.net_devices().clone().unwrap_or_default();
    devices.insert(requested.host_interface_name.clone(), device);
    linux.set_net_devices(Some(devices));
    Ok(())
}

fn intel_rdt(requested: &IntelRdt) -> LinuxIntelRdt {
    let schemata = [&requested.l3_cache_schema, &requested.mem_bw_schema]
        .into_iter()
        .chain(&requested.schemata)
        .filter(|line| !line.is_empty())
        .cloned()
        .collect();

    let mut rdt = LinuxIntelRdt::default();
    if !requested.clos_id.is_empty() {
        rdt.set_clos_id(Some(requested.clos_id.clone()));
    }
    rdt.set_schemata(Some(schemata));
    rdt.set_enable_monitoring(Some(requested.enable_monitoring));
    rdt
}

fn add_hook(spec: &mut Spec, requested: &Hook) -> Result<()> {
    let mut hook = oci::Hook::default();
    hook.set_path(requested.path.as_str().into())
        .set_args(Some(requested.args.clone()))
        .set_env(Some(requested.env.clone()))
        .set_timeout(requested.timeout);
    hooks::add(spec, &requested.hook_name, hook)
}
