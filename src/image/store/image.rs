//! One image: its configuration, its layers and its size.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};

use crate::image::document::{Config, RunConfig};
use crate::image::layers::{Layer, Layers};
use crate::image::{Accounts, Digest};
use crate::support::go;

/// The largest account files that stay in the daemon's memory with their image, in bytes.
const MAX_KEPT_ACCOUNTS: usize = 64 << 10;

/// An image's configuration and layers. Holding it keeps the layers on disk.
pub struct Image {
    /// The digest of the configuration.
    pub id: Digest,
    /// How the image asks to be run.
    pub run: RunConfig,
    /// The layers, lowest first.
    pub layers: Vec<Arc<Layer>>,
    /// The configuration exactly as the registry had it, which need not be UTF-8.
    pub config_json: Vec<u8>,
    accounts: OnceLock<Accounts>,
}

impl Image {
    pub(in crate::image) fn new(
        config_json: Vec<u8>,
        config: Config,
        layers: Vec<Arc<Layer>>,
    ) -> Self {
        if let Some(lowest) = layers.first() {
            lowest.mark_as_lowest();
        }
        Self {
            id: Digest::of(&config_json),
            run: config.run,
            layers,
            config_json,
            accounts: OnceLock::new(),
        }
    }

    /// Returns the image's size on disk, including the layers that other images share.
    pub fn size(&self) -> u64 {
        let layers: u64 = self.layers.iter().map(|layer| layer.usage().bytes).sum();
        layers + self.config_json.len() as u64
    }

    /// Returns the whole configuration, with its keys as they are written.
    pub fn raw_config(&self) -> Result<serde_json::Value> {
        go::json(
            format_args!("the image's configuration {}", self.id),
            &self.config_json,
        )
    }

    /// Returns the directories of the layers, lowest first.
    pub fn layer_dirs(&self) -> Vec<PathBuf> {
        self.layers.iter().map(|layer| layer.files()).collect()
    }

    /// Returns whether `path` leads to anything in the image. It reads the disk.
    pub fn contains(&self, path: &Path) -> Result<bool> {
        Ok(Layer::view(&self.layers)?.resolve(path)?.is_some())
    }

    /// Returns the image's users and groups. This reads the disk, unless an earlier call has found
    /// them small enough to keep.
    pub fn accounts(&self) -> Result<Cow<'_, Accounts>> {
        if let Some(accounts) = self.accounts.get() {
            return Ok(Cow::Borrowed(accounts));
        }
        let accounts = Accounts::read(&Layer::view(&self.layers)?)?;
        if accounts.size() > MAX_KEPT_ACCOUNTS {
            return Ok(Cow::Owned(accounts));
        }
        Ok(Cow::Borrowed(self.accounts.get_or_init(|| accounts)))
    }
}

/// How many images have each layer, by its chain ID.
pub struct Shares(pub(super) HashMap<Digest, u64>);

impl Shares {
    /// Returns the size of the image's layers that no other image has, and that are not `held`.
    pub fn own_size_of(&self, image: &Image, held: &HashSet<Digest>) -> u64 {
        let mut size = 0;
        for layer in &image.layers {
            if self.0.get(&layer.chain_id) == Some(&1) && !held.contains(&layer.chain_id) {
                size += layer.usage().bytes;
            }
        }
        size
    }

    /// Returns the image's size, with each layer divided among the images that have it. So all
    /// sizes add up to the space on disk, which matters because kubelet deletes images until their
    /// sizes reach what it wants to free.
    pub fn size_of(&self, image: &Image) -> u64 {
        let mut size = image.config_json.len() as u64;
        for layer in &image.layers {
            let users = self.0.get(&layer.chain_id).unwrap_or(&1);
            size += layer.usage().bytes / users;
        }
        size
    }
}

/// Makes an image from a configuration and the layers that it names.
pub(super) fn find_layers(config_json: Vec<u8>, layers: &Layers) -> Result<Image> {
    let loaded = Config::parse(&config_json).and_then(|config| with_layers(config, layers));
    let (config, stack) = match loaded {
        Ok(loaded) => loaded,
        Err(error) => {
            let exact = with_layers(Config::parse_exact_keys(&config_json)?, layers)?;
            tracing::warn!("{error:#}; ignoring its keys that are in the wrong case");
            exact
        }
    };
    Ok(Image::new(config_json, config, stack))
}

/// Pairs a configuration with its layers, which must all be in the store.
fn with_layers(config: Config, layers: &Layers) -> Result<(Config, Vec<Arc<Layer>>)> {
    let mut stack = Vec::new();
    for chain_id in config.chain_ids() {
        let layer = layers
            .get(&chain_id)
            .with_context(|| format!("the layer {chain_id} is missing"))?;
        stack.push(layer);
    }
    Ok((config, stack))
}
