//! Devices that a vendor has described for the Container Device Interface, as edits to an app's spec.

mod file;

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use oci_spec::runtime::{Hooks, Linux, LinuxDevice, Mount, Process, Spec};
use stage1::error::{Blame, Code};

use self::file::{Edits, Hook, Node};
use super::{AppConfig, devices};

/// How device plugins named them before CRI had a field for it. kubelet never lets a pod set an app's annotations.
const ANNOTATION_PREFIX: &str = "cdi.k8s.io/";

/// Each once.
pub fn names(app: &AppConfig) -> Vec<String> {
    let annotated = app.annotations.iter().filter(|(key, _)| key.starts_with(ANNOTATION_PREFIX));
    let mut names = Vec::new();
    for name in app.cdi_devices.iter().map(String::as_str).chain(annotated.flat_map(|(_, list)| list.split(','))) {
        if !names.iter().any(|known| known == name) {
            names.push(name.to_owned());
        }
    }
    names
}

pub fn inject(spec: &mut Spec, app: &AppConfig, dirs: &[PathBuf]) -> Result<()> {
    let names = names(app);
    if names.is_empty() {
        return Ok(());
    }
    let applied = file::edits_for(&names, dirs)?.into_iter().try_for_each(|edits| apply(spec, edits));
    applied.blame(Code::FailedPrecondition, || format!("add the CDI devices {}", names.join(", ")))
}

fn apply(spec: &mut Spec, edits: Edits) -> Result<()> {
    let process = spec.process_mut().get_or_insert_default();
    for entry in edits.env.into_iter().flatten() {
        let env = process.env_mut().get_or_insert_default();
        env.retain(|earlier| earlier.split('=').next() != entry.split('=').next());
        env.push(entry);
    }
    let groups = process.user_mut().additional_gids_mut().get_or_insert_default();
    groups.extend(edits.additional_gids.into_iter().flatten().filter(|gid| *gid != 0));
    let process = process.clone();

    for node in edits.device_nodes.into_iter().flatten() {
        let action = format!("find the device for {}", node.path.display());
        add_node(spec.linux_mut().get_or_insert_default(), node, &process).context(action)?;
    }
    let mounts = spec.mounts_mut().get_or_insert_default();
    for asked in edits.mounts.into_iter().flatten() {
        // As a volume, a missing one would become an empty directory.
        if asked.kind.as_deref().is_none_or(|kind| kind == "bind") {
            std::fs::metadata(&asked.host_path).with_context(|| format!("find {}", asked.host_path.display()))?;
        }
        let mut mount = Mount::default();
        mounts.retain(|earlier| *earlier.destination() != asked.container_path);
        mount.set_destination(asked.container_path).set_source(Some(asked.host_path)).set_options(asked.options);
        mount.set_typ(asked.kind.or_else(|| Some("bind".into())));
        mounts.push(mount);
    }
    mounts.sort_by_key(|mount| mount.destination().components().count());
    edits.hooks.into_iter().flatten().try_for_each(|hook| add_hook(spec.hooks_mut().get_or_insert_default(), hook))
}

fn add_node(linux: &mut Linux, asked: Node, process: &Process) -> Result<()> {
    let mut node = match asked.kind.zip(asked.major) {
        Some((kind, major)) => {
            let mut node = LinuxDevice::default();
            node.set_path(asked.path).set_typ(kind).set_major(major).set_minor(asked.minor.unwrap_or(0));
            node
        }
        None => {
            let metadata = std::fs::metadata(asked.host_path.as_ref().unwrap_or(&asked.path))?;
            devices::node(asked.path, &metadata).context("it is no device")?
        }
    };
    // It is there to be used, so it is the app's user's unless the vendor says otherwise.
    node.set_uid(asked.uid.or(Some(process.user().uid()))).set_gid(asked.gid.or(Some(process.user().gid())));
    node.set_file_mode(asked.file_mode.or(node.file_mode()));
    if asked.permissions.as_deref() != Some("none") {
        let rules = linux.resources_mut().get_or_insert_default().devices_mut().get_or_insert_default();
        rules.push(devices::allow(&node, asked.permissions.as_deref().unwrap_or_default()));
    }
    let nodes = linux.devices_mut().get_or_insert_default();
    nodes.retain(|earlier| earlier.path() != node.path());
    nodes.push(node);
    Ok(())
}

#[allow(deprecated, reason = "vendors still use prestart")]
fn add_hook(hooks: &mut Hooks, Hook { hook_name, hook }: Hook) -> Result<()> {
    let list = match hook_name.as_str() {
        "prestart" => hooks.prestart_mut(),
        "createRuntime" => hooks.create_runtime_mut(),
        "createContainer" => hooks.create_container_mut(),
        "startContainer" => hooks.start_container_mut(),
        "poststart" => hooks.poststart_mut(),
        "poststop" => hooks.poststop_mut(),
        _ => bail!("there is no hook {hook_name:?}"),
    };
    list.get_or_insert_default().push(hook);
    Ok(())
}
