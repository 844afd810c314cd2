//! Specs of the Container Device Interface, in JSON or YAML. They are read when an app names a device, so one that a
//! driver has just written is found.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;
use stage1::refuse;

use crate::support::{disk, text};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct File {
    kind: String,
    #[serde(default)]
    container_edits: serde_json::Value,
    devices: Vec<Device>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Device {
    /// YAML takes a bare `0` for a number.
    name: serde_json::Value,
    #[serde(default)]
    container_edits: serde_json::Value,
}

/// An edit that we do not know is refused: the device would not work without it.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Edits {
    pub env: Option<Vec<String>>,
    pub device_nodes: Option<Vec<Node>>,
    pub mounts: Option<Vec<Mount>>,
    pub hooks: Option<Vec<Hook>>,
    pub additional_gids: Option<Vec<u32>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Node {
    pub path: PathBuf,
    pub host_path: Option<PathBuf>,
    #[serde(rename = "type")]
    pub kind: Option<oci_spec::runtime::LinuxDeviceType>,
    pub major: Option<i64>,
    pub minor: Option<i64>,
    pub file_mode: Option<u32>,
    pub permissions: Option<String>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    pub host_path: PathBuf,
    pub container_path: PathBuf,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub options: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hook {
    pub hook_name: String,
    #[serde(flatten)]
    pub hook: oci_spec::runtime::Hook,
}

/// For each of `names`, such as `vendor.com/gpu=0`: the edits of its file, once, and then its own.
pub fn edits_for(names: &[String], dirs: &[PathBuf]) -> Result<Vec<Edits>> {
    let (mut files, mut unreadable) = (Vec::new(), String::new());
    for path in dirs.iter().rev().map(|dir| disk::list(dir)).collect::<Result<Vec<_>>>()?.concat() {
        // One vendor's broken file costs the others nothing.
        match load(&path).with_context(|| format!("read {}", path.display())) {
            Ok(file) => files.extend(file.map(|file| (path, file))),
            Err(error) => unreadable += &format!("; {error:#}"),
        }
    }
    let (mut edits, mut used) = (Vec::new(), Vec::new());
    for name in names {
        let Some((kind, wanted)) = name.split_once('=') else {
            refuse!(InvalidArgument, "the CDI device {name:?} is not VENDOR/CLASS=NAME");
        };
        let is_wanted =
            |device: &&Device| device.name.as_str().map_or_else(|| device.name.to_string(), String::from) == wanted;
        let of_kind = files.iter().filter(|(_, file)| file.kind == kind);
        let mut found = of_kind.filter_map(|(path, file)| Some((path, file, file.devices.iter().find(is_wanted)?)));
        let Some((path, file, device)) = found.next() else {
            refuse!(InvalidArgument, "no CDI spec has the device {name}{unreadable}");
        };
        if let Some((rival, ..)) = found.next().filter(|(rival, ..)| rival.parent() == path.parent()) {
            refuse!(FailedPrecondition, "the CDI device {name} is in both {} and {}", path.display(), rival.display());
        }
        for value in
            (!used.contains(&path)).then_some(&file.container_edits).into_iter().chain([&device.container_edits])
        {
            let parsed = Option::<Edits>::deserialize(value)
                .with_context(|| format!("read the edits for {name} in {}", path.display()));
            edits.extend(parsed?);
        }
        used.push(path);
    }
    Ok(edits)
}

fn load(path: &Path) -> Result<Option<File>> {
    Ok(match path.extension().and_then(|extension| extension.to_str()) {
        Some("json") => Some(serde_json::from_str(&text::read(path)?)?),
        Some("yaml" | "yml") => Some(yaml_serde::from_str(&text::read(path)?)?),
        _ => None,
    })
}
