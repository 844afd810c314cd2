//! The record of an image on disk.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use super::entry::ImageEntry;
use super::image::{Image, find_layers};
use crate::image::Digest;
use crate::image::layers::Layers;
use crate::image::trust::Evidence;
use crate::support::{disk, text};

/// The content of `images/ID.json`.
#[derive(Serialize, Deserialize)]
struct Record {
    tags: BTreeMap<String, i64>,
    digests: Vec<String>,
    pinned: bool,
    config: String,
    /// The configuration's bytes, if they are not UTF-8. `config` is empty then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    config_base64: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    evidence: BTreeMap<String, Evidence>,
}

/// Writes the record of `entry` durably.
pub fn save(path: &Path, entry: &ImageEntry) -> Result<()> {
    let (config, config_base64) = match str::from_utf8(&entry.image.config_json) {
        Ok(text) => (text.to_owned(), None),
        Err(_) => (
            String::new(),
            Some(BASE64_STANDARD.encode(&entry.image.config_json)),
        ),
    };
    let record = Record {
        tags: entry.tags.clone(),
        digests: entry.digests.clone(),
        pinned: entry.pinned,
        config,
        config_base64,
        evidence: BTreeMap::clone(&entry.evidence),
    };
    disk::save(path, &record)
}

/// Reads a record, and finds its image's layers. [`disk::is_damage`] tells its errors apart.
pub fn load(path: &Path, layers: &Layers) -> Result<ImageEntry> {
    let record: Record = text::read_json(path)?;
    to_entry(path, record, layers)
        .map_err(disk::malformed)
        .with_context(|| format!("load {}", path.display()))
}

/// Checks a record that has been read. It does not touch the disk, so every error is permanent.
fn to_entry(path: &Path, record: Record, layers: &Layers) -> Result<ImageEntry> {
    let config_json = match record.config_base64 {
        Some(encoded) => BASE64_STANDARD.decode(encoded)?,
        None => record.config.into_bytes(),
    };
    let image = load_image(path, config_json, layers)?;
    Ok(ImageEntry {
        image: Arc::new(image),
        tags: record.tags,
        digests: record.digests,
        pinned: record.pinned,
        evidence: Arc::new(record.evidence),
    })
}

/// Checks a configuration against the ID in its record's file name, and finds its layers.
fn load_image(path: &Path, config_json: Vec<u8>, layers: &Layers) -> Result<Image> {
    let id: Digest = format!("sha256:{}", disk::name(&path.with_extension(""))).parse()?;
    id.verify(&config_json)?;
    find_layers(config_json, layers)
}
