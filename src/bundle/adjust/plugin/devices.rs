//! Applies a plugin's changes to an app's device nodes and network interfaces.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, ensure};
use oci_spec::runtime::{LinuxDevice, LinuxDeviceCgroup, LinuxDeviceType, LinuxNetDevice, Spec};

use super::{by_name, edit_map};
use crate::bundle::base::devices;
use crate::nri::{api, removed_key};
use crate::request::PodConfig;

/// Removes the nodes that `changes` marks, and then adds its others and lets the app use them.
pub fn set_nodes(spec: &mut Spec, changes: &[api::LinuxDevice]) -> Result<()> {
    let linux = spec.linux_mut().get_or_insert_default();
    let nodes = linux.devices_mut().get_or_insert_default();
    for path in changes.iter().filter_map(|asked| removed_key(&asked.path)) {
        nodes.retain(|node| node.path() != Path::new(path));
    }

    let mut rules = Vec::new();
    for asked in changes
        .iter()
        .filter(|asked| removed_key(&asked.path).is_none())
    {
        let node = to_node(asked)?;
        match node.typ() {
            LinuxDeviceType::B => rules.push(devices::allow(&node, "rwm")),
            LinuxDeviceType::C => rules.push(devices::allow(&node, "rw")),
            _ => {}
        }
        nodes.retain(|earlier| earlier.path() != node.path());
        nodes.push(node);
    }
    rules_of(spec).extend(rules);
    Ok(())
}

fn to_node(asked: &api::LinuxDevice) -> Result<LinuxDevice> {
    ensure!(
        asked.path.starts_with('/'),
        "the path \"{:.200}\" is not absolute",
        asked.path
    );
    let kind = match by_name(&asked.r#type)? {
        LinuxDeviceType::U => LinuxDeviceType::C,
        kind => kind,
    };
    ensure!(kind != LinuxDeviceType::A, "a node cannot have the type a");

    let mut node = LinuxDevice::default();
    node.set_path(asked.path.as_str().into())
        .set_typ(kind)
        .set_major(checked_number(asked.major)?)
        .set_minor(checked_number(asked.minor)?)
        // Go's modes have the file's type in their high bits.
        .set_file_mode(asked.file_mode.map(|mode| mode.value & 0o777))
        .set_uid(asked.uid.map(|uid| uid.value))
        .set_gid(asked.gid.map(|gid| gid.value));
    Ok(node)
}

fn checked_number(number: i64) -> Result<i64> {
    ensure!(
        u32::try_from(number).is_ok(),
        "{number} cannot be the number of a device"
    );
    Ok(number)
}

/// Adds rules that allow or deny the use of devices.
pub fn add_rules(spec: &mut Spec, rules: &[api::LinuxDeviceCgroup]) -> Result<()> {
    for asked in rules {
        ensure!(
            asked.access.chars().all(|letter| "rwm".contains(letter)),
            "access may have only the letters r, w and m"
        );
        // A missing number, or -1, stands for any.
        let number = |number: Option<api::OptionalInt64>| match number {
            Some(number) if number.value != -1 => checked_number(number.value).map(Some),
            _ => Ok(None),
        };

        let mut rule = LinuxDeviceCgroup::default();
        rule.set_allow(asked.allow)
            .set_major(number(asked.major)?)
            .set_minor(number(asked.minor)?)
            .set_access(Some(asked.access.clone()));
        if !asked.r#type.is_empty() {
            rule.set_typ(Some(by_name(&asked.r#type)?));
        }
        rules_of(spec).push(rule);
    }
    Ok(())
}

fn rules_of(spec: &mut Spec) -> &mut Vec<LinuxDeviceCgroup> {
    let linux = spec.linux_mut().get_or_insert_default();
    let resources = linux.resources_mut().get_or_insert_default();
    resources.devices_mut().get_or_insert_default()
}

/// Changes which of the host's network interfaces are moved into the pod.
pub fn set_interfaces(
    spec: &mut Spec,
    asked: &BTreeMap<String, api::LinuxNetDevice>,
    pod: &PodConfig,
) -> Result<()> {
    if asked.is_empty() {
        return Ok(());
    }
    let mut changes = BTreeMap::new();
    for (host_name, api::LinuxNetDevice { name }) in asked {
        let mut device = LinuxNetDevice::default();
        device.set_name(Some(name.clone()).filter(|name| !name.is_empty()));
        changes.insert(host_name.clone(), device);
    }

    let linux = spec.linux_mut().get_or_insert_default();
    let mut interfaces = linux.net_devices().clone().unwrap_or_default();
    edit_map(&mut interfaces, &changes);
    ensure!(
        interfaces.is_empty() || pod.has_own_network(),
        "a pod on the host's network cannot be given an interface"
    );
    linux.set_net_devices(Some(interfaces));
    Ok(())
}
