//! Reads one spec of the Container Device Interface, in JSON or YAML.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::support::go;

/// What a spec file holds.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Content {
    pub cdi_version: String,
    /// The vendor and the class of the devices, such as `vendor.com/gpu`.
    pub kind: String,
    pub annotations: BTreeMap<String, IgnoredAny>,
    /// The edits that apply if an app uses any of the file's devices.
    pub container_edits: Edits,
    pub devices: Vec<Device>,
}

/// A device that an app can ask for by name.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Device {
    pub name: String,
    pub annotations: BTreeMap<String, IgnoredAny>,
    pub container_edits: Edits,
}

/// Changes to an app's OCI spec.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Edits {
    pub env: Vec<String>,
    pub device_nodes: Vec<Node>,
    pub net_devices: Vec<NetDevice>,
    pub mounts: Vec<Mount>,
    pub hooks: Vec<Hook>,
    pub intel_rdt: Option<IntelRdt>,
    pub additional_gids: Vec<u32>,
}

/// A device node to make in the app.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Node {
    pub path: String,
    pub host_path: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub major: i64,
    pub minor: i64,
    pub file_mode: Option<u32>,
    pub permissions: String,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}

/// A network interface of the host to give to the pod.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NetDevice {
    pub host_interface_name: String,
    pub name: String,
}

/// A mount to add to the app.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    pub host_path: String,
    pub container_path: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub options: Vec<String>,
}

/// An OCI hook to add to the app.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hook {
    pub hook_name: String,
    pub path: String,
    pub args: Vec<String>,
    pub env: Vec<String>,
    pub timeout: Option<i64>,
}

/// The app's share of the cache and the memory bandwidth, under Intel RDT.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct IntelRdt {
    #[serde(rename = "closID")]
    pub clos_id: String,
    pub l3_cache_schema: String,
    pub mem_bw_schema: String,
    pub schemata: Vec<String>,
    pub enable_monitoring: bool,
}

/// A spec file that has been parsed, but not validated.
pub struct File {
    pub path: PathBuf,
    pub content: Content,
    /// The paths of the keys that were not understood, such as `devices[0].containerEdits.gadgets`.
    pub unknown_keys: Vec<String>,
}

impl File {
    /// Reads a spec, or returns `None` if the file's extension is not that of a spec.
    pub fn load(path: &Path) -> Result<Option<Self>> {
        let extension = path.extension().and_then(|extension| extension.to_str());
        let Some(extension @ ("json" | "yaml" | "yml")) = extension else {
            return Ok(None);
        };

        let bytes = std::fs::read(path).with_context(|| format!("read {}", path.display()))?;
        let reader = go::Reader::new(path.display());
        // The CDI library reads even a .json file as YAML, so that is tried if JSON fails.
        let content = match extension {
            "json" => reader
                .json(&bytes)
                .or_else(|error| reader.yaml(&bytes).map_err(|_| error))?,
            _ => reader.yaml(&bytes)?,
        };
        Ok(Some(Self {
            path: path.into(),
            content,
            unknown_keys: reader.unknown_keys(),
        }))
    }

    /// Returns the key of an unknown edit, among those of the whole file and those of its device at
    /// `index`.
    pub fn unknown_edit(&self, index: usize) -> Option<&String> {
        let device_prefix = format!("devices[{index}].containerEdits.");
        self.unknown_keys.iter().find(|key| {
            let edit = key
                .strip_prefix("containerEdits.")
                .or_else(|| key.strip_prefix(&device_prefix));
            edit.is_some_and(|edit| !edit.contains('.'))
        })
    }
}
