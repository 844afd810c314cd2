//! One spec of the Container Device Interface, in JSON or YAML.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::support::go;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Content {
    pub cdi_version: String,
    pub kind: String,
    pub annotations: BTreeMap<String, IgnoredAny>,
    pub container_edits: Edits,
    pub devices: Vec<Device>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Device {
    pub name: String,
    pub annotations: BTreeMap<String, IgnoredAny>,
    pub container_edits: Edits,
}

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

#[derive(Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NetDevice {
    pub host_interface_name: String,
    pub name: String,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    pub host_path: String,
    pub container_path: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub options: Vec<String>,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hook {
    pub hook_name: String,
    pub path: String,
    pub args: Vec<String>,
    pub env: Vec<String>,
    pub timeout: Option<i64>,
}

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

pub struct File {
    pub path: PathBuf,
    pub content: Content,
    /// Their paths, such as `devices[0].containerEdits.gadgets`.
    pub unknown_keys: Vec<String>,
}

impl File {
    /// `None` for a file whose name is not that of a spec.
    pub fn load(path: &Path) -> Result<Option<Self>> {
        let Some(extension @ ("json" | "yaml" | "yml")) =
            path.extension().and_then(|it| it.to_str())
        else {
            return Ok(None);
        };
        let bytes = std::fs::read(path).with_context(|| format!("read {}", path.display()))?;
        let reader = go::Reader::new(path.display());
        // The CDI library reads even a .json file as YAML.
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

    /// An edit that we do not know, among those of the whole file and of its device at `index`.
    pub fn unknown_edit(&self, index: usize) -> Option<&String> {
        let of_device = format!("devices[{index}].containerEdits.");
        self.unknown_keys.iter().find(|key| {
            let edit = key
                .strip_prefix("containerEdits.")
                .or_else(|| key.strip_prefix(&of_device));
            edit.is_some_and(|edit| !edit.contains('.'))
        })
    }
}
