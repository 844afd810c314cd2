//! The JSON documents of an image, in OCI's format or Docker's.
//!
//! These types have only the fields that nacelle uses, and are read by Go's rules.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use protocol::{bail_with_code, error_with_code};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use stage1::MAX_LAYERS;

use super::Digest;
use super::platform::Platform;
use crate::support::go;

/// The size limit of a manifest, an index or a configuration, in bytes.
pub const MAX_SIZE: u64 = 8 << 20;

/// How many indexes may be nested above a manifest.
pub const MAX_INDEX_DEPTH: usize = 4;
/// The media types of a manifest. OCI's comes first.
pub const MANIFEST_TYPES: [&str; 2] = [
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
];
/// The media types of an index. OCI's comes first.
pub const INDEX_TYPES: [&str; 2] = [
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
];
const CONFIG_TYPES: [&str; 2] = [
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
];
const LAYER_TYPE_PREFIXES: [&str; 2] = [
    "application/vnd.oci.image.layer.",
    "application/vnd.docker.image.rootfs.",
];

/// A pointer to a blob or to another document.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    /// Other places that have the blob.
    pub urls: Vec<String>,
    /// The content itself, in base64.
    pub data: String,
    /// Its values are read only where they are used, so that a bad one does no harm.
    pub annotations: Option<Value>,
}

/// One of an index's manifests. Its fields are checked only if it is chosen, so that a bad entry
/// for another platform does no harm.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct IndexEntry {
    media_type: String,
    digest: String,
    size: i64,
    data: String,
    platform: Option<Platform>,
    /// What kind of thing the manifest holds, if it is not an image.
    pub artifact_type: String,
    pub annotations: BTreeMap<String, String>,
}

impl IndexEntry {
    /// Checks the entry's digest, and returns a descriptor of what the entry points to.
    pub fn descriptor(&self) -> Result<Descriptor> {
        let digest = self.digest.parse().context("read an entry of the index")?;
        Ok(Descriptor {
            media_type: self.media_type.clone(),
            digest,
            size: self.size.try_into().unwrap_or(0),
            urls: Vec::new(),
            data: self.data.clone(),
            annotations: None,
        })
    }
}

/// The blobs that make up an image for one platform.
pub struct Manifest {
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
}

impl Manifest {
    /// Reads the configuration that this manifest names, and returns it with the blobs of its
    /// layers.
    pub fn with_config(self, json: &[u8]) -> Result<(Config, Vec<Descriptor>)> {
        let config = Config::parse(json);
        // Old registries give a real configuration a vague type, so the type alone decides nothing.
        let has_layers = config
            .as_ref()
            .is_ok_and(|config| !config.rootfs.diff_ids.is_empty());
        let kind = self.config.media_type.as_str();
        if !has_layers && !kind.is_empty() && !CONFIG_TYPES.contains(&kind) {
            bail_with_code!(
                FailedPrecondition,
                "it is an artifact, not a container image: \
                 its configuration is of the type {kind}"
            );
        }

        let config = config?;
        let mut layers = self.layers;
        if layers.len() != config.rootfs.diff_ids.len() {
            // Skip blobs that are not layers, such as an attestation, as containerd does.
            layers.retain(is_layer);
        }
        Ok((config, layers))
    }
}

fn is_layer(blob: &Descriptor) -> bool {
    LAYER_TYPE_PREFIXES
        .iter()
        .any(|prefix| blob.media_type.starts_with(prefix))
}

/// What an image's name, or an entry of an index, points to.
pub enum Document {
    Manifest(Manifest),
    Index(Vec<IndexEntry>),
}

impl Document {
    /// Reads a manifest or an index. `announced` is the media type that its descriptor or the HTTP
    /// response gave. A document that two programs could read as two different images is refused.
    pub fn parse(bytes: &[u8], announced: &str) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Either {
            schema_version: i64,
            media_type: String,
            manifests: Option<Vec<IndexEntry>>,
            config: Option<Descriptor>,
            layers: Option<Vec<Descriptor>>,
        }

        let either: Either = go::json(format_args!("the manifest {}", Digest::of(bytes)), bytes)?;
        let document = match (either.manifests, either.config, either.layers) {
            (None, None, _) if either.schema_version == 1 => {
                bail_with_code!(
                    FailedPrecondition,
                    "it is a Docker schema 1 image; push it again with a current tool"
                )
            }
            (Some(manifests), None, None) => Self::Index(manifests),
            (None, Some(config), layers) => Self::Manifest(Manifest {
                config,
                layers: layers.unwrap_or_default(),
            }),
            _ => bail_with_code!(
                FailedPrecondition,
                "the manifest is not clearly either an image or an index"
            ),
        };

        let contradicting_types = match document {
            Self::Index(_) => MANIFEST_TYPES,
            Self::Manifest(_) => INDEX_TYPES,
        };
        for claimed in [announced, &either.media_type] {
            if contradicting_types.contains(&claimed) {
                bail_with_code!(
                    FailedPrecondition,
                    "the manifest's content contradicts its type, {claimed}"
                );
            }
        }
        Ok(document)
    }
}

/// Returns the entry of an index that suits the `wanted` platform best, or else this machine.
pub fn choose(entries: Vec<IndexEntry>, wanted: Option<&Platform>) -> Result<Descriptor> {
    let native = match wanted {
        Some(platform) => vec![platform.clone()],
        None => Platform::native(),
    };
    let best = entries
        .iter()
        .filter_map(|entry| Some((rank(entry, &native)?, entry)))
        .min_by_key(|(rank, _)| *rank);
    if let Some((_, best)) = best {
        return best.descriptor();
    }

    let offered: Vec<_> = entries
        .iter()
        .filter_map(|entry| entry.platform.as_ref())
        .map(Platform::to_string)
        .collect();
    Err(error_with_code!(
        NotFound,
        "it has nothing for {}, only for: {}",
        native[0],
        offered.join(", ")
    ))
}

/// Returns how well an entry suits this machine, where lower is better, or `None` if it cannot run.
fn rank(entry: &IndexEntry, native: &[Platform]) -> Option<usize> {
    let Some(platform) = &entry.platform else {
        // An entry for any platform comes after those that name ours.
        return Some(native.len());
    };
    let rank = platform.rank(native)?;
    if platform.os_features.is_empty() {
        Some(rank)
    } else {
        // An entry that needs more of the host, such as EROFS, is the last resort.
        Some(native.len() + 1 + rank)
    }
}

/// An image's configuration.
#[derive(Debug, Deserialize)]
pub struct Config {
    pub os: String,
    pub architecture: String,
    #[serde(rename = "config")]
    pub run: RunConfig,
    pub rootfs: RootFs,
}

/// The part of a configuration that lists the layers.
#[derive(Debug, Deserialize)]
pub struct RootFs {
    /// The digests of the uncompressed layers, lowest first.
    pub diff_ids: Vec<Digest>,
}

/// How the image asks to be run.
#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct RunConfig {
    pub user: String,
    pub env: Vec<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub working_dir: String,
    pub stop_signal: String,
    pub volumes: BTreeMap<String, IgnoredAny>,
}

impl Config {
    /// Reads a configuration. As in Go, the case of a key does not matter.
    pub fn parse(json: &[u8]) -> Result<Self> {
        Self::reader(json).json(json)
    }

    /// Reads a configuration, but ignores each key whose case is not the specification's. Version
    /// 0.1 did so, and may have stored an image that can be read in no other way.
    pub fn parse_exact_keys(json: &[u8]) -> Result<Self> {
        let all: Value = Self::reader(json).json(json)?;
        let keys = [
            "User",
            "Env",
            "Entrypoint",
            "Cmd",
            "WorkingDir",
            "StopSignal",
            "Volumes",
        ];
        let run = BTreeMap::from(keys.map(|key| (key, &all["config"][key])));
        let exact = json!({"config": run, "rootfs": {"diff_ids": all["rootfs"]["diff_ids"]}});
        Self::reader(json).json_value(&exact)
    }

    fn reader(json: &[u8]) -> go::Reader {
        go::Reader::new(format_args!(
            "the image's configuration {}",
            Digest::of(json)
        ))
    }

    /// Checks that the configuration has `count` layers, as its manifest does, and that the kernel
    /// can mount that many.
    pub fn expect_layers(&self, count: usize) -> Result<()> {
        let own = self.rootfs.diff_ids.len();
        if own != count {
            bail_with_code!(
                FailedPrecondition,
                "its manifest has {count} layers and its configuration {own}"
            );
        }
        if own > MAX_LAYERS {
            bail_with_code!(
                FailedPrecondition,
                "it has {count} layers, and the kernel mounts at most {MAX_LAYERS}"
            );
        }
        Ok(())
    }

    /// Returns the chain ID of each layer, lowest first.
    pub fn chain_ids(&self) -> Vec<Digest> {
        let mut chain = Vec::new();
        for diff_id in &self.rootfs.diff_ids {
            chain.push(diff_id.on_top_of(chain.last()));
        }
        chain
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_document_with_two_readings_is_refused() {
        let descriptor = json!({"digest": Digest::of(b""), "size": 0});
        let parse = |document: serde_json::Value, announced| {
            Document::parse(document.to_string().as_bytes(), announced).is_ok()
        };
        assert!(parse(
            json!({"config": descriptor, "layers": null}),
            "application/json"
        ));
        assert!(parse(json!({"manifests": []}), INDEX_TYPES[1]));
        assert!(!parse(json!({"config": descriptor, "manifests": []}), ""));
        assert!(!parse(json!({"layers": [], "manifests": []}), ""));
        assert!(!parse(json!({"config": descriptor}), INDEX_TYPES[0]));
        assert!(!parse(
            json!({"manifests": [], "mediaType": MANIFEST_TYPES[0]}),
            ""
        ));
    }

    #[test]
    fn only_the_chosen_entry_of_an_index_must_make_sense() {
        let ours = Digest::of(b"ours");
        let architecture = &Platform::native()[0].architecture;
        let index = json!({"Manifests": [
            {"digest": "blake3:00", "size": -1, "platform": {"os": "plan9"}},
            {
                "digest": Digest::of(b""),
                "platform": {"architecture": architecture, "os.features": ["erofs"]},
            },
            {
                "DIGEST": ours,
                "platform": {
                    "os": "Linux",
                    "architecture": architecture.to_uppercase(),
                    "variant": null,
                },
            },
        ]});
        let Ok(Document::Index(entries)) = Document::parse(index.to_string().as_bytes(), "") else {
            panic!()
        };
        assert_eq!(choose(entries, None).unwrap().digest, ours);
    }

    #[test]
    fn null_reads_as_empty() {
        let config = Config::parse(
            br#"{"config":{"Cmd":null,"Volumes":null,"User":"a"},"rootfs":{"diff_ids":null}}"#,
        )
        .unwrap();
        assert_eq!(
            (
                config.run.user.as_str(),
                config.run.cmd.len(),
                config.chain_ids().len()
            ),
            ("a", 0, 0)
        );
    }
}
