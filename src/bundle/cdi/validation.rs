//! The rules by which the CDI library, and so containerd, sets a whole spec aside.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};

use super::file::{Content, Edits, File};

/// Oldest first.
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

pub fn check(
    File {
        path,
        content,
        unknown_keys,
    }: &File,
) -> Result<()> {
    ensure!(
        path.extension().is_some_and(|it| it != "yml"),
        "its name ends in .yml, not .yaml"
    );
    if let Some(key) = unknown_keys.first() {
        bail!("the key {key} is unknown");
    }
    let (version, needed) = (
        content.cdi_version.trim_start_matches('v'),
        oldest_version_for(content),
    );
    let place = |version| VERSIONS.iter().position(|known| *known == version);
    ensure!(
        place(version).is_some(),
        "its cdiVersion {version:?} is unknown"
    );
    ensure!(
        place(version) >= place(needed),
        "its cdiVersion must be at least {needed}"
    );

    check_edits(&content.container_edits)?;
    check_variables(&content.container_edits)?;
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

/// The first version that had all that the spec uses.
fn oldest_version_for(content: &Content) -> &'static str {
    let devices = || content.devices.iter();
    let edits = || {
        devices()
            .map(|device| &device.container_edits)
            .chain([&content.container_edits])
    };
    let rdt = || edits().filter_map(|edits| edits.intel_rdt.as_ref());
    let class = content.kind.split_once('/').unwrap_or_default().1;

    if edits().any(|it| !it.net_devices.is_empty())
        || rdt().any(|it| it.enable_monitoring || !it.schemata.is_empty())
    {
        "1.1.0"
    } else if edits().any(|it| it.intel_rdt.is_some() || !it.additional_gids.is_empty()) {
        "0.7.0"
    } else if !content.annotations.is_empty()
        || devices().any(|it| !it.annotations.is_empty())
        || class.contains('.')
    {
        "0.6.0"
    } else if devices().any(|it| it.name.starts_with(|letter: char| letter.is_ascii_digit()))
        || edits()
            .flat_map(|it| &it.device_nodes)
            .any(|node| !node.host_path.is_empty())
    {
        "0.5.0"
    } else if edits()
        .flat_map(|it| &it.mounts)
        .any(|mount| !mount.kind.is_empty())
    {
        "0.4.0"
    } else {
        "0.3.0"
    }
}

fn check_variables(edits: &Edits) -> Result<()> {
    for entry in edits
        .env
        .iter()
        .chain(edits.hooks.iter().flat_map(|hook| &hook.env))
    {
        ensure!(
            entry.find('=').is_some_and(|at| at > 0),
            "the variable {entry:?} is not NAME=VALUE"
        );
    }
    Ok(())
}

/// Edits that fail this cannot be applied at all.
pub fn check_edits(edits: &Edits) -> Result<()> {
    for node in &edits.device_nodes {
        let (path, permissions) = (&node.path, &node.permissions);
        ensure!(!path.is_empty(), "a device node has no path");
        ensure!(
            ["", "b", "c", "u", "p"].contains(&node.kind.as_str()),
            "{path} has the unknown type {:?}",
            node.kind
        );
        let is_known =
            permissions == "none" || permissions.chars().all(|letter| "rwm".contains(letter));
        ensure!(
            is_known,
            "the permissions {permissions:?} of {path} must be none, or some of r, w and m"
        );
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
    if let Some(name) = edits
        .intel_rdt
        .as_ref()
        .map(|it| it.clos_id.as_str())
        .filter(|name| *name != "/")
    {
        ensure!(
            name != "." && name != ".." && !name.contains(['/', '\n']),
            "{name:?} cannot be a closID"
        );
    }
    let (mut on_host, mut in_pod) = (HashSet::new(), HashSet::new());
    for device in &edits.net_devices {
        for (name, seen) in [
            (&device.host_interface_name, &mut on_host),
            (&device.name, &mut in_pod),
        ] {
            ensure!(!name.is_empty(), "a network device lacks one of its names");
            ensure!(seen.insert(name), "two network devices are named {name}");
        }
    }
    Ok(())
}
