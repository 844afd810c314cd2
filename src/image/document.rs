//! The JSON of an image, OCI's and Docker's alike. Builders write `null` for anything empty, and leave out much that
//! the specification requires, so these types take only what we use and take it leniently.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use stage1::{MAX_LAYERS, failure, refuse};

use super::Digest;
use super::platform::Platform;

/// For a manifest, an index and a configuration alike.
pub const MAX_SIZE: u64 = 8 << 20;

pub const MAX_INDEX_DEPTH: usize = 4;
pub const MANIFEST_TYPES: [&str; 2] =
    ["application/vnd.oci.image.manifest.v1+json", "application/vnd.docker.distribution.manifest.v2+json"];
pub const INDEX_TYPES: [&str; 2] =
    ["application/vnd.oci.image.index.v1+json", "application/vnd.docker.distribution.manifest.list.v2+json"];

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    pub platform: Option<Platform>,
}

pub struct Manifest {
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
}

pub enum Document {
    Manifest(Manifest),
    Index(Vec<Descriptor>),
}

impl Document {
    /// `announced` is the type that its descriptor or the HTTP response gave. A document that two programs could read
    /// as two different images is refused.
    pub fn parse(bytes: &[u8], announced: &str) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Either {
            schema_version: Option<u32>,
            #[serde(default)]
            media_type: String,
            manifests: Option<Vec<Descriptor>>,
            config: Option<Descriptor>,
            layers: Option<Vec<Descriptor>>,
        }
        let either: Either = serde_json::from_slice(bytes).context("read the manifest")?;
        let (document, contradicting) = match (either.manifests, either.config, either.layers) {
            _ if either.schema_version == Some(1) => {
                refuse!(FailedPrecondition, "it is a Docker schema 1 image; push it again with a current tool")
            }
            (Some(manifests), None, None) => (Self::Index(manifests), MANIFEST_TYPES),
            (None, Some(config), layers) => {
                (Self::Manifest(Manifest { config, layers: layers.unwrap_or_default() }), INDEX_TYPES)
            }
            _ => refuse!(FailedPrecondition, "the manifest is not clearly either an image or an index"),
        };
        if let Some(claimed) = [announced, &either.media_type].into_iter().find(|it| contradicting.contains(it)) {
            refuse!(FailedPrecondition, "the manifest's content contradicts its type, {claimed}");
        }
        Ok(document)
    }
}

/// This machine's, among the entries of an index.
pub fn choose(entries: Vec<Descriptor>) -> Result<Descriptor> {
    let native = Platform::native();
    // An entry that names no platform is for any, and the last resort.
    let rank =
        |entry: &Descriptor| entry.platform.as_ref().map_or(Some(native.len()), |platform| platform.rank(&native));
    let best = entries.iter().filter_map(|entry| Some((rank(entry)?, entry))).min_by_key(|(rank, _)| *rank);
    best.map(|(_, entry)| entry.clone()).ok_or_else(|| {
        let offered: Vec<_> =
            entries.iter().filter_map(|entry| entry.platform.as_ref()).map(Platform::to_string).collect();
        failure!(NotFound, "it has nothing for {}, only for: {}", native[0], offered.join(", "))
    })
}

#[derive(Debug, Deserialize)]
pub struct Config {
    #[serde(default, deserialize_with = "or_default")]
    pub os: String,
    #[serde(default, deserialize_with = "or_default")]
    pub architecture: String,
    #[serde(default, rename = "config", deserialize_with = "or_default")]
    pub run: RunConfig,
    pub rootfs: RootFs,
}

#[derive(Debug, Deserialize)]
pub struct RootFs {
    #[serde(default, deserialize_with = "or_default")]
    pub diff_ids: Vec<Digest>,
}

/// How the image asks to be run.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct RunConfig {
    #[serde(deserialize_with = "or_default")]
    pub user: String,
    #[serde(deserialize_with = "or_default")]
    pub env: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    pub entrypoint: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    pub cmd: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    pub working_dir: String,
    #[serde(deserialize_with = "or_default")]
    pub stop_signal: String,
    #[serde(deserialize_with = "or_default")]
    pub volumes: BTreeMap<String, IgnoredAny>,
}

impl Config {
    pub fn parse(json: &str) -> Result<Self> {
        serde_json::from_str(json).context("read the image's configuration")
    }

    /// `count` is how many its manifest has.
    pub fn expect_layers(&self, count: usize) -> Result<()> {
        match self.rootfs.diff_ids.len() {
            own if own != count => {
                refuse!(FailedPrecondition, "its manifest has {count} layers and its configuration {own}")
            }
            own if own > MAX_LAYERS => {
                refuse!(FailedPrecondition, "it has {count} layers, and the kernel mounts at most {MAX_LAYERS}")
            }
            _ => Ok(()),
        }
    }

    /// Lowest first.
    pub fn chain_ids(&self) -> Vec<Digest> {
        self.rootfs.diff_ids.iter().fold(Vec::new(), |mut chain, diff_id| {
            chain.push(diff_id.on_top_of(chain.last()));
            chain
        })
    }
}

fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_document_with_two_readings_is_refused() {
        let descriptor = json!({"digest": Digest::of(b""), "size": 0});
        let parse = |document: serde_json::Value, announced| {
            Document::parse(document.to_string().as_bytes(), announced).is_ok()
        };
        assert!(parse(json!({"config": descriptor, "layers": null}), "application/json"));
        assert!(parse(json!({"manifests": []}), INDEX_TYPES[1]));
        assert!(!parse(json!({"config": descriptor, "manifests": []}), ""));
        assert!(!parse(json!({"layers": [], "manifests": []}), ""));
        assert!(!parse(json!({"config": descriptor}), INDEX_TYPES[0]));
        assert!(!parse(json!({"manifests": [], "mediaType": MANIFEST_TYPES[0]}), ""));
    }

    #[test]
    fn null_reads_as_empty() {
        let config =
            Config::parse(r#"{"config":{"Cmd":null,"Volumes":null,"User":"a"},"rootfs":{"diff_ids":null}}"#).unwrap();
        assert_eq!((config.run.user.as_str(), config.run.cmd.len(), config.chain_ids().len()), ("a", 0, 0));
    }
}
