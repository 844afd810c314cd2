//! The images of this node.
//!
//! Each image has one record in `images/`, named by its ID, which is the digest of its
//! configuration. A record is written only after all of its layers are durable.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use super::document::{Config, RunConfig};
use super::layers::{Layer, Layers};
use super::progress::PullTracker;
use super::reference::{Reference, Version};
use super::{Accounts, Digest, PullSettings, Stacking};
use crate::support::keyed_lock::KeyedLock;
use crate::support::tree::Usage;
use crate::support::{blocking, disk, go, id, text};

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
    pub(super) fn new(config_json: Vec<u8>, config: Config, layers: Vec<Arc<Layer>>) -> Self {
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
        let layers: u64 = self.layers.iter().map(|layer| layer.usage.bytes).sum();
        layers + self.config_json.len() as u64
    }

    /// Returns the whole configuration, with its keys as they are written.
    pub fn raw_config(&self) -> Result<serde_json::Value> {
        go::json(
            format_args!("the image's configuration {}", self.id),
            &self.config_json,
        )
    }

    /// Returns whether `path` leads to anything in the image. It reads the disk.
    pub fn contains(&self, path: &Path) -> Result<bool> {
        Ok(Layer::view(&self.layers)?.resolve(path)?.is_some())
    }

    /// Returns the image's users and groups. The first call reads the disk.
    pub fn accounts(&self) -> Result<&Accounts> {
        if let Some(accounts) = self.accounts.get() {
            return Ok(accounts);
        }
        let accounts = Accounts::read(&Layer::view(&self.layers)?)?;
        Ok(self.accounts.get_or_init(|| accounts))
    }
}

/// How many images have each layer, by its chain ID.
pub struct Shares(HashMap<Digest, u64>);

impl Shares {
    /// Returns the image's size, with each layer divided among the images that have it. So all
    /// sizes add up to the space on disk, which matters because kubelet deletes images until their
    /// sizes reach what it wants to free.
    pub fn size_of(&self, image: &Image) -> u64 {
        let mut size = image.config_json.len() as u64;
        for layer in &image.layers {
            let users = self.0.get(&layer.chain_id).unwrap_or(&1);
            size += layer.usage.bytes / users;
        }
        size
    }
}

/// An image and the names that it has at the moment.
#[derive(Clone)]
pub struct Listed {
    pub image: Arc<Image>,
    /// `registry/repository:tag`, each with the time at which it came to mean this image.
    tags: BTreeMap<String, i64>,
    /// Each is `registry/repository@digest`. The digest is the index's, if there is an index.
    pub digests: Vec<String>,
    /// Whether garbage collection, including kubelet's, must leave the image alone.
    pub pinned: bool,
}

impl Listed {
    /// Returns the tags as complete names, in sorted order.
    pub fn tags(&self) -> impl Iterator<Item = &String> {
        self.tags.keys()
    }

    /// Returns the tag and the digest that are closest to the name `wanted`. That name itself is
    /// best, and one in the same repository is next.
    pub fn best_names(&self, wanted: &str) -> (Option<&String>, Option<&String>) {
        let Ok(wanted) = wanted.parse::<Reference>() else {
            return (self.tags().next(), self.digests.first());
        };
        let tag = self.tags().min_by_key(|name| distance(name, &wanted));
        let digest = self
            .digests
            .iter()
            .min_by_key(|name| distance(name, &wanted));
        (tag, digest)
    }

    /// Returns the first tag, or else the first digest, or else the ID.
    fn display_name(&self) -> String {
        match self.tags().chain(&self.digests).next() {
            Some(name) => name.clone(),
            None => self.image.id.to_string(),
        }
    }

    fn id_hex(&self) -> String {
        self.image.id.hex().to_owned()
    }
}

/// Returns 0 if `name` is `wanted`, 1 if it is in the same repository, and 2 otherwise.
fn distance(name: &str, wanted: &Reference) -> u8 {
    if name == wanted.to_string() {
        return 0;
    }
    let repository = format!("{}/{}", wanted.registry, wanted.repository);
    match name.strip_prefix(&repository) {
        Some(rest) if rest.starts_with([':', '@']) => 1,
        _ => 2,
    }
}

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
}

/// The image store.
pub struct Images {
    dir: PathBuf,
    pub(super) pull_settings: PullSettings,
    pub(super) stacking: Stacking,
    pub(super) layers: Layers,
    /// Keyed by registry, blob digest and chain ID. The holder of a lock fetches that layer for all
    /// who want it from the same registry and blob. Other pulls do not wait, or one slow image that
    /// claims a popular layer could hold up all of them.
    pub(super) fetching: KeyedLock<(String, Digest, Digest)>,
    pub(super) tracker: PullTracker,
    damaged: PathBuf,
    by_id: RwLock<BTreeMap<String, Listed>>,
    /// Held across a change of records, so that readers of `by_id` never wait for the disk.
    writer: Mutex<()>,
}

impl Images {
    /// Loads the store below `root`. Work in progress goes in `drafts_dir`, and what cannot be read
    /// goes in `damaged`. Both must be on the filesystem of `root`.
    pub fn open(
        root: &Path,
        drafts_dir: &Path,
        damaged: &Path,
        pull_settings: PullSettings,
        stacking: Stacking,
    ) -> Result<Self> {
        let dir = root.join("images");
        let layers_dir = root.join("layers");
        disk::create_private_dir(&dir)?;
        disk::create_private_dir(&layers_dir)?;
        let layers = Layers::open(layers_dir, drafts_dir.into(), damaged)?;

        let mut by_id = BTreeMap::new();
        for path in disk::list(&dir)? {
            if path.extension().is_none_or(|extension| extension != "json") {
                disk::remove_file(&path)?;
                continue;
            }
            match load(&path, &layers) {
                Ok(entry) => {
                    by_id.insert(entry.id_hex(), entry);
                }
                Err(error) => disk::set_aside(&path, damaged, &error),
            }
        }
        drop_outdated_tags(&mut by_id);

        Ok(Self {
            dir,
            pull_settings,
            stacking,
            layers,
            fetching: KeyedLock::default(),
            by_id: RwLock::new(by_id),
            tracker: PullTracker::default(),
            damaged: damaged.into(),
            writer: Mutex::default(),
        })
    }

    /// Returns all images, in the order of their IDs.
    pub fn list(&self) -> Vec<Listed> {
        self.by_id.read().values().cloned().collect()
    }

    /// Looks an image up by tag, digest or ID, or by a unique prefix of its ID. Text that is none
    /// of these finds nothing.
    pub fn find(&self, name: &str) -> Result<Option<Listed>> {
        let images = self.by_id.read();
        let hex = name.strip_prefix("sha256:").unwrap_or(name);
        if let Some(entry) = images.get(hex) {
            return Ok(Some(entry.clone()));
        }

        if let Ok(reference) = name.parse::<Reference>() {
            let full = reference.to_string();
            let has_name =
                |entry: &&Listed| entry.tags.contains_key(&full) || entry.digests.contains(&full);
            if let Some(entry) = images.values().find(has_name) {
                return Ok(Some(entry.clone()));
            }
        }

        // A short word such as "db" is far more likely an absent image than the start of an ID.
        if hex.len() < 6 && !name.starts_with("sha256:") {
            return Ok(None);
        }
        Ok(id::find(&images, hex)?.cloned())
    }

    /// Counts how many images have each layer at the moment.
    pub fn shares(&self) -> Shares {
        let mut users = HashMap::new();
        for entry in self.by_id.read().values() {
            for layer in &entry.image.layers {
                *users.entry(layer.chain_id.clone()).or_default() += 1;
            }
        }
        Shares(users)
    }

    /// Looks an image up as `find` does, but fails with `NotFound` if there is none.
    pub fn get(&self, name: &str) -> Result<Listed> {
        self.find(name)?.ok_or_else(|| {
            protocol::error_with_code!(NotFound, "image {name} not found; pull it first")
        })
    }

    /// Returns the layer, if it has been unpacked.
    pub fn layer(&self, chain_id: &Digest) -> Option<Arc<Layer>> {
        self.layers.get(chain_id)
    }

    /// Returns the directory that holds the layers.
    pub fn layer_dir(&self) -> &Path {
        self.layers.dir()
    }

    /// Returns what all layers together take on disk.
    pub fn usage(&self) -> Usage {
        self.layers.usage()
    }

    /// Records that `reference`, whose manifest or index has `digest`, now means `image`.
    pub(super) fn add(
        &self,
        image: impl Into<Arc<Image>>,
        reference: &Reference,
        digest: Option<Digest>,
    ) -> Result<Arc<Image>> {
        let image = image.into();
        let _writer = self.writer.lock();
        let known = self.by_id.read().get(image.id.hex()).cloned();
        let mut entry = known.unwrap_or_else(|| Listed {
            image,
            tags: BTreeMap::new(),
            digests: Vec::new(),
            pinned: false,
        });
        let image = entry.image.clone();

        let name = reference.to_string();
        let is_new_tag =
            matches!(reference.version, Version::Tag(_)) && !entry.tags.contains_key(&name);
        let new_digest = digest
            .map(|digest| reference.at(digest).to_string())
            .filter(|digest| !entry.digests.contains(digest));
        if !is_new_tag && new_digest.is_none() {
            return Ok(image);
        }

        let mut former_owner = None;
        if is_new_tag {
            former_owner = self.owner_without_tag(&name);
            entry.tags.insert(name, protocol::now());
        }
        entry.digests.extend(new_digest);
        self.save(&entry)?;

        // Move the tag under one lock, so that readers always find it on exactly one image.
        let mut by_id = self.by_id.write();
        by_id.insert(entry.id_hex(), entry);
        if let Some(former_owner) = &former_owner {
            by_id.insert(former_owner.id_hex(), former_owner.clone());
        }
        drop(by_id);

        if let Some(former_owner) = former_owner {
            self.save(&former_owner)?;
        }
        Ok(image)
    }

    /// Returns a copy of the entry that has `tag`, with that tag removed.
    fn owner_without_tag(&self, tag: &str) -> Option<Listed> {
        let mut owner = self
            .list()
            .into_iter()
            .find(|entry| entry.tags.contains_key(tag))?;
        owner.tags.remove(tag);
        Some(owner)
    }

    /// Removes the image with all of its names. Its layers stay while apps use them.
    pub async fn remove(self: Arc<Self>, name: String) -> Result<()> {
        blocking(move || {
            let writer = self.writer.lock();
            if let Some(entry) = self.find(&name)? {
                disk::remove_file(&self.record_path(&entry.image))?;
                self.by_id.write().remove(entry.image.id.hex());
            }
            drop(writer);
            self.collect_garbage()
        })
        .await
    }

    /// Sets whether garbage collection must leave the image alone.
    pub fn pin(&self, name: &str, pinned: bool) -> Result<()> {
        let _writer = self.writer.lock();
        let entry = Listed {
            pinned,
            ..self.get(name)?
        };
        self.save(&entry)?;
        self.by_id.write().insert(entry.id_hex(), entry);
        Ok(())
    }

    /// Reads every layer, and sets aside those that have changed. Their images are dropped, so that
    /// the next pull repairs them. Returns the names of those images.
    pub fn verify(&self) -> Result<Vec<String>> {
        let damaged = self.layers.set_aside_damaged(&self.damaged);

        let _writer = self.writer.lock();
        let mut dropped = Vec::new();
        for entry in &self.list() {
            let layers = &entry.image.layers;
            if layers.iter().any(|layer| damaged.contains(&layer.chain_id)) {
                disk::remove_file(&self.record_path(&entry.image))?;
                self.by_id.write().remove(entry.image.id.hex());
                dropped.push(entry.display_name());
            }
        }
        Ok(dropped)
    }

    /// Deletes the layers that no image, app or pull holds.
    pub fn collect_garbage(&self) -> Result<()> {
        self.layers.collect_garbage()
    }

    fn save(&self, entry: &Listed) -> Result<()> {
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
        };
        disk::save(&self.record_path(&entry.image), &record)
    }

    fn record_path(&self, image: &Image) -> PathBuf {
        self.dir.join(format!("{}.json", image.id.hex()))
    }
}

fn load(path: &Path, layers: &Layers) -> Result<Listed> {
    let record: Record = text::read_json(path)?;
    let action = || format!("load {}", path.display());
    let config_json = match record.config_base64 {
        Some(encoded) => BASE64_STANDARD.decode(encoded).with_context(action)?,
        None => record.config.into_bytes(),
    };
    let image = load_image(path, config_json, layers).with_context(action)?;
    Ok(Listed {
        image: Arc::new(image),
        tags: record.tags,
        digests: record.digests,
        pinned: record.pinned,
    })
}

/// Checks a configuration against the ID in its record's file name, and finds its layers.
fn load_image(path: &Path, config_json: Vec<u8>, layers: &Layers) -> Result<Image> {
    let id: Digest = format!("sha256:{}", disk::name(&path.with_extension(""))).parse()?;
    id.verify(&config_json)?;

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

/// Keeps each tag only on the image that got it last. A crash while a tag moves leaves it in two
/// records.
fn drop_outdated_tags(images: &mut BTreeMap<String, Listed>) {
    let mut newest = BTreeMap::new();
    for (tag, &time) in images.values().flat_map(|entry| &entry.tags) {
        let newest_time = newest.entry(tag.clone()).or_insert(time);
        *newest_time = time.max(*newest_time);
    }
    for entry in images.values_mut() {
        entry.tags.retain(|tag, time| newest.get(tag) == Some(time));
    }
}
