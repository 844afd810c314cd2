//! The rules by which the CDI library, and so containerd, rejects a whole spec.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};

use super::file::{Content, Edits, File, NetDevice, Node};

/// The known versions of CDI, oldest first.
const VERSIONS: [&str; 10] = [
    "0.1.0", "0.2.0", "0.3.0", "0.4.0", "0.5.0", "0.6.0", "0.7.0", "0.8.0", "1.0.0", "1.1.0",
];
const HOOKS: [&str; 6] = [
    "prestart",
    "createRuntime",
    "createContainer",
    "startContainer",
    "poststart",
    "poststop",
];

/// Returns an error that says why containerd would reject a spec, if it would.
pub fn check(file: &File) -> Result<()> {
    ensure!(
        file.path
            .extension()
            .is_some_and(|extension| extension != "yml"),
        "its name ends in .yml, not .yaml"
    );
    if let Some(key) = file.unknown_keys.first() {
        bail!("the key {key} is unknown");
    }

    let content = &file.content;
    check_version(content)?;
    check_edits(&content.container_edits)?;
    check_variables(&content.container_edits)?;
    check_devices(content)
}

fn check_version(content: &Content) -> Result<()> {
    let version = content.cdi_version.trim_start_matches('v');
    let needed = oldest_version_for(content);
    let index_of = |version| VERSIONS.iter().position(|known| *known == version);
    ensure!(
        index_of(version).is_some(),
        "its cdiVersion {version:?} is unknown"
    );
    ensure!(
        index_of(version) >= index_of(needed),
        "its cdiVersion must be at least {needed}"
    );
    Ok(())
}

fn check_devices(content: &Content) -> Result<()> {
    let mut names = HashSet::new();
    for device in &content.devices {
        let name = &device.name;
        ensure!(is_device_name(name), "{name:?} cannot be a device's name");
        ensure!(names.insert(name), "it has two devices named {name}");
        ensure!(
            device.container_edits != Edits::default(),
            "the device {name} has no containerEdits"
        );
        check_edits(&device.container_edits).with_context(|| format!("the device {name}"))?;
        check_variables(&device.container_edits)?;
    }
    Ok(())
}

fn is_device_name(name: &str) -> bool {
    let is_alphanumeric = |letter: char| letter.is_ascii_alphanumeric();
    name.starts_with(is_alphanumeric)
        && name.ends_with(is_alphanumeric)
        && name
            .chars()
            .all(|letter| is_alphanumeric(letter) || "_-.:".contains(letter))
}

/// Returns the first version of CDI that has all the features which a spec uses.
fn oldest_version_for(content: &Content) -> &'static str {
    let devices = &content.devices;
    let mut all_edits = vec![&content.container_edits];
    all_edits.extend(devices.iter().map(|device| &device.container_edits));

    let has_net_devices = all_edits.iter().any(|edits| !edits.net_devices.is_empty());
    let has_newer_rdt_keys = all_edits
        .iter()
        .filter_map(|edits| edits.intel_rdt.as_ref())
        .any(|rdt| rdt.enable_monitoring || !rdt.schemata.is_empty());
    if has_net_devices || has_newer_rdt_keys {
        return "1.1.0";
    }

    let has_rdt = all_edits.iter().any(|edits| edits.intel_rdt.is_some());
    let has_groups = all_edits
        .iter()
        .any(|edits| !edits.additional_gids.is_empty());
    if has_rdt || has_groups {
        return "0.7.0";
    }

    let has_annotations = !content.annotations.is_empty()
        || devices.iter().any(|device| !device.annotations.is_empty());
    let (_, class) = content.kind.split_once('/').unwrap_or_default();
    if has_annotations || class.contains('.') {
        return "0.6.0";
    }

    let has_name_with_leading_digit = devices.iter().any(|device| {
        device
            .name
            .starts_with(|letter: char| letter.is_ascii_digit())
    });
    let has_host_path = all_edits
        .iter()
        .flat_map(|edits| &edits.device_nodes)
        .any(|node| !node.host_path.is_empty());
    if has_name_with_leading_digit || has_host_path {
        return "0.5.0";
    }

    let has_mount_type = all_edits
        .iter()
        .flat_map(|edits| &edits.mounts)
        .any(|mount| !mount.kind.is_empty());
    if has_mount_type { "0.4.0" } else { "0.3.0" }
}

fn check_variables(edits: &Edits) -> Result<()> {
    let hook_entries = edits.hooks.iter().flat_map(|hook| &hook.env);
    for entry in edits.env.iter().chain(hook_entries) {
        ensure!(
            entry.find('=').is_some_and(|at| at > 0),
            "the variable {entry:?} is not NAME=VALUE"
        );
    }
    Ok(())
}

/// Checks the rules without which edits cannot be applied at all.
pub fn check_edits(edits: &Edits) -> Result<()> {
    for node in &edits.device_nodes {
        check_node(node)?;
    }
    for hook in &edits.hooks {
        ensure!(
            HOOKS.contains(&hook.hook_name.as_str()),
            "there is no hook {:?}",
            hook.hook_name
        );
        ensure!(
            !hook.path.is_empty(),
            "the {} hook has no path",
            hook.hook_name
        );
    }
    for mount in &edits.mounts {
        ensure!(
            !mount.host_path.is_empty() && !mount.container_path.is_empty(),
            "a mount lacks one of its paths"
        );
    }
    if let Some(rdt) = &edits.intel_rdt {
        check_clos_id(&rdt.clos_id)?;
    }
    check_net_devices(&edits.net_devices)
}

fn check_node(node: &Node) -> Result<()> {
    let Node {
        path,
        kind,
        permissions,
        ..
    } = node;
    ensure!(!path.is_empty(), "a device node has no path");
    ensure!(
        ["", "b", "c", "u", "p"].contains(&kind.as_str()),
        "{path} has the unknown type {kind:?}"
    );
    ensure!(
        permissions == "none" || permissions.chars().all(|letter| "rwm".contains(letter)),
        "the permissions {permissions:?} of {path} must be none, or some of r, w and m"
    );
    Ok(())
}

fn check_clos_id(name: &str) -> Result<()> {
    let is_file_name = name != "." && name != ".." && !name.contains(['/', '\n']);
    ensure!(name == "/" || is_file_name, "{name:?} cannot be a closID");
    Ok(())
}

fn check_net_devices(devices: &[NetDevice]) -> Result<()> {
    let mut host_names = HashSet::new();
    let mut pod_names = HashSet::new();
    for device in devices {
        for (name, seen) in [
            (&device.host_interface_name, &mut host_names),
            (&device.name, &mut pod_names),
        ] {
            ensure!(!name.is_empty(), "a network device lacks one of its names");
            ensure!(seen.insert(name), "two network devices are named {name}");
        }
    }
    Ok(())
}
