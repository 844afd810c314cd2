//! The images of this node: one record each in `images/`, named by the digest of its configuration, which is its ID.
//! A record is written only after all of its layers are durable.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use super::document::{Config, RunConfig};
use super::layers::{Layer, Layers};
use super::progress::Board;
use super::reference::{Reference, Version};
use super::{Accounts, Digest, PullSettings, Stacking};
use crate::support::keyed_lock::KeyedLock;
use crate::support::tree::Usage;
use crate::support::{blocking, disk, go, id, text};

pub struct Image {
    pub id: Digest,
    pub run: RunConfig,
    /// Lowest first.
    pub layers: Vec<Arc<Layer>>,
    /// Exactly as the registry had it, which need not be UTF-8.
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

    /// On disk, layers that other images share included.
    pub fn size(&self) -> u64 {
        self.layers
            .iter()
            .map(|layer| layer.usage.bytes)
            .sum::<u64>()
            + self.config_json.len() as u64
    }

    /// The whole configuration, with its keys as they are written.
    pub fn raw_config(&self) -> Result<serde_json::Value> {
        go::json(
            format_args!("the image's configuration {}", self.id),
            &self.config_json,
        )
    }

    /// Reads the disk.
    pub fn contains(&self, path: &Path) -> Result<bool> {
        Ok(Layer::view(&self.layers)?.resolve(path)?.is_some())
    }

    /// Reads the disk the first time.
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
    /// The image's size with each layer divided among the images that have it, so that all sizes add up to the space
    /// on disk. kubelet deletes images until their sizes reach what it wants to free.
    pub fn size_of(&self, image: &Image) -> u64 {
        let share =
            |layer: &Arc<Layer>| layer.usage.bytes / self.0.get(&layer.chain_id).unwrap_or(&1);
        image.layers.iter().map(share).sum::<u64>() + image.config_json.len() as u64
    }
}

/// An image and the names that it has at the moment.
#[derive(Clone)]
pub struct Listed {
    pub image: Arc<Image>,
    /// `registry/repository:tag`, each with the time at which it came to mean this image.
    tags: BTreeMap<String, i64>,
    /// `registry/repository@digest`, of the index where there is one.
    pub digests: Vec<String>,
    /// Garbage collection leaves it alone, kubelet's too.
    pub pinned: bool,
}

impl Listed {
    pub fn tags(&self) -> impl Iterator<Item = &String> {
        self.tags.keys()
    }

    /// Its tag and its digest, in the repository that `wanted` names if it has them there.
    pub fn best_names(&self, wanted: &str) -> (Option<&String>, Option<&String>) {
        let wanted = wanted.parse::<Reference>().ok();
        let exact = wanted.as_ref().map(Reference::to_string);
        let repository = wanted.map(|it| format!("{}/{}", it.registry, it.repository));
        let distance = |name: &&String| {
            let rest = repository
                .as_ref()
                .and_then(|repository| name.strip_prefix(repository));
            (
                Some(*name) != exact.as_ref(),
                !rest.is_some_and(|rest| rest.starts_with([':', '@'])),
            )
        };
        (
            self.tags().min_by_key(distance),
            self.digests.iter().min_by_key(distance),
        )
    }
}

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

pub struct Images {
    dir: PathBuf,
    pub(super) pull_settings: PullSettings,
    pub(super) stacking: Stacking,
    pub(super) layers: Layers,
    /// Whoever holds the lock is fetching that layer for all who want it from the same registry and blob. Others do
    /// not wait, or one slow image that claims a popular layer could hold up everybody's.
    pub(super) fetching: KeyedLock<(String, Digest, Digest)>,
    pub(super) board: Board,
    damaged: PathBuf,
    by_id: RwLock<BTreeMap<String, Listed>>,
    /// Held across a change of records, so that readers of `by_id` never wait for the disk.
    writer: Mutex<()>,
}

impl Images {
    /// Drafts go in `tmp`, and what cannot be read in `damaged`; both are on the filesystem of `root`.
    pub fn open(
        root: &Path,
        tmp: &Path,
        damaged: &Path,
        pull_settings: PullSettings,
        stacking: Stacking,
    ) -> Result<Self> {
        let (dir, layers_dir) = (root.join("images"), root.join("layers"));
        disk::private_dir(&dir)?;
        disk::private_dir(&layers_dir)?;
        let layers = Layers::open(layers_dir, tmp.into(), damaged)?;

        let mut by_id = BTreeMap::new();
        for path in disk::list(&dir)? {
            if path.extension().is_none_or(|extension| extension != "json") {
                disk::remove_file(&path)?;
                continue;
            }
            match load(&path, &layers) {
                Ok(listed) => drop(by_id.insert(listed.image.id.hex().to_owned(), listed)),
                Err(error) => disk::set_aside(&path, damaged, &error),
            }
        }
        drop_outdated_tags(&mut by_id);
        let by_id = RwLock::new(by_id);
        Ok(Self {
            dir,
            pull_settings,
            stacking,
            layers,
            fetching: KeyedLock::default(),
            by_id,
            board: Board::default(),
            damaged: damaged.into(),
            writer: Mutex::default(),
        })
    }

    pub fn list(&self) -> Vec<Listed> {
        self.by_id.read().values().cloned().collect()
    }

    /// By tag, digest or ID, or by a unique start of the ID. Text that is none of these finds nothing.
    pub fn find(&self, name: &str) -> Result<Option<Listed>> {
        let images = self.by_id.read();
        let hex = name.strip_prefix("sha256:").unwrap_or(name);
        if let Some(listed) = images.get(hex) {
            return Ok(Some(listed.clone()));
        }
        if let Ok(reference) = name.parse::<Reference>() {
            let full = reference.to_string();
            let has_name = |listed: &&Listed| {
                listed.tags.contains_key(&full) || listed.digests.contains(&full)
            };
            if let Some(listed) = images.values().find(has_name) {
                return Ok(Some(listed.clone()));
            }
        }
        // A short word such as "db" is far more likely an absent image than the start of an ID.
        if hex.len() < 6 && !name.starts_with("sha256:") {
            return Ok(None);
        }
        Ok(id::find(&images, hex)?.cloned())
    }

    /// How the layers are shared at the moment.
    pub fn shares(&self) -> Shares {
        let mut users = HashMap::new();
        for layer in self
            .by_id
            .read()
            .values()
            .flat_map(|listed| &listed.image.layers)
        {
            *users.entry(layer.chain_id.clone()).or_default() += 1;
        }
        Shares(users)
    }

    pub fn get(&self, name: &str) -> Result<Listed> {
        self.find(name)?.ok_or_else(|| {
            protocol::error_with_code!(NotFound, "image {name} not found; pull it first")
        })
    }

    pub fn layer(&self, chain_id: &Digest) -> Option<Arc<Layer>> {
        self.layers.get(chain_id)
    }

    pub fn layer_dir(&self) -> &Path {
        self.layers.dir()
    }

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
        let mut listed = known.unwrap_or_else(|| Listed {
            image,
            tags: BTreeMap::new(),
            digests: Vec::new(),
            pinned: false,
        });
        let tag = matches!(reference.version, Version::Tag(_)).then(|| reference.to_string());
        let new_tag = tag.filter(|tag| !listed.tags.contains_key(tag));
        let new_digest = digest
            .map(|digest| reference.at(digest).to_string())
            .filter(|digest| !listed.digests.contains(digest));
        let image = listed.image.clone();
        if new_tag.is_none() && new_digest.is_none() {
            return Ok(image);
        }

        let former = new_tag.as_ref().and_then(|tag| {
            self.list()
                .into_iter()
                .find_map(|mut it| it.tags.remove(tag).map(|_| it))
        });
        listed
            .tags
            .extend(new_tag.map(|tag| (tag, protocol::now())));
        listed.digests.extend(new_digest);
        self.save(&listed)?;
        self.by_id.write().extend(
            [listed]
                .into_iter()
                .chain(former.clone())
                .map(|it| (it.image.id.hex().to_owned(), it)),
        );
        former.map(|former| self.save(&former)).transpose()?;
        Ok(image)
    }

    /// Removes the image with all of its names. Its layers stay while apps use them.
    pub async fn remove(self: Arc<Self>, name: String) -> Result<()> {
        blocking(move || {
            let writer = self.writer.lock();
            if let Some(listed) = self.find(&name)? {
                disk::remove_file(&self.record_path(&listed.image))?;
                self.by_id.write().remove(listed.image.id.hex());
            }
            drop(writer);
            self.collect_garbage()
        })
        .await
    }

    pub fn pin(&self, name: &str, pinned: bool) -> Result<()> {
        let _writer = self.writer.lock();
        let listed = Listed {
            pinned,
            ..self.get(name)?
        };
        self.save(&listed)?;
        self.by_id
            .write()
            .insert(listed.image.id.hex().into(), listed);
        Ok(())
    }

    /// Reads every layer. Those that have changed are set aside, and their images dropped, so the next pull repairs
    /// them. Returns the names of those images.
    pub fn verify(&self) -> Result<Vec<String>> {
        let (damaged, mut dropped) = (self.layers.set_aside_damaged(&self.damaged), Vec::new());
        let _writer = self.writer.lock();
        for listed in self.list().iter().filter(|it| {
            it.image
                .layers
                .iter()
                .any(|layer| damaged.contains(&layer.chain_id))
        }) {
            disk::remove_file(&self.record_path(&listed.image))?;
            self.by_id.write().remove(listed.image.id.hex());
            dropped.push(
                listed
                    .tags()
                    .chain(&listed.digests)
                    .next()
                    .cloned()
                    .unwrap_or_else(|| listed.image.id.to_string()),
            );
        }
        Ok(dropped)
    }

    /// Deletes the layers that no image, app or pull holds.
    pub fn collect_garbage(&self) -> Result<()> {
        self.layers.collect_garbage()
    }

    fn save(&self, listed: &Listed) -> Result<()> {
        let (config, config_base64) = match str::from_utf8(&listed.image.config_json) {
            Ok(text) => (text.to_owned(), None),
            Err(_) => (
                String::new(),
                Some(BASE64_STANDARD.encode(&listed.image.config_json)),
            ),
        };
        let record = Record {
            tags: listed.tags.clone(),
            digests: listed.digests.clone(),
            pinned: listed.pinned,
            config,
            config_base64,
        };
        disk::save(&self.record_path(&listed.image), &record)
    }

    fn record_path(&self, image: &Image) -> PathBuf {
        self.dir.join(format!("{}.json", image.id.hex()))
    }
}

fn load(path: &Path, layers: &Layers) -> Result<Listed> {
    let Record {
        tags,
        digests,
        pinned,
        config,
        config_base64,
    } = text::read_json(path)?;
    let config_json = match config_base64 {
        Some(encoded) => BASE64_STANDARD
            .decode(encoded)
            .with_context(|| format!("load {}", path.display()))?,
        None => config.into_bytes(),
    };
    let check = || -> Result<_> {
        format!("sha256:{}", disk::name(&path.with_extension("")))
            .parse::<Digest>()?
            .verify(&config_json)?;
        let layer = |chain_id| {
            layers
                .get(&chain_id)
                .with_context(|| format!("the layer {chain_id} is missing"))
        };
        let with_layers = |config: Config| -> Result<_> {
            Ok((
                config
                    .chain_ids()
                    .into_iter()
                    .map(layer)
                    .collect::<Result<_>>()?,
                config,
            ))
        };
        let loaded = Config::parse(&config_json).and_then(with_layers);
        loaded.or_else(|error| {
            let exact = Config::parse_exact_keys(&config_json).and_then(with_layers)?;
            tracing::warn!("{error:#}; ignoring its keys that are in the wrong case");
            Ok(exact)
        })
    };
    let (stack, config) = check().with_context(|| format!("load {}", path.display()))?;
    Ok(Listed {
        image: Arc::new(Image::new(config_json, config, stack)),
        tags,
        digests,
        pinned,
    })
}

/// A crash while a tag moves leaves it in two records.
fn drop_outdated_tags(images: &mut BTreeMap<String, Listed>) {
    let mut newest = BTreeMap::new();
    for (tag, &time) in images.values().flat_map(|listed| &listed.tags) {
        newest
            .entry(tag.clone())
            .and_modify(|newest: &mut i64| *newest = time.max(*newest))
            .or_insert(time);
    }
    images.values_mut().for_each(|listed| {
        listed
            .tags
            .retain(|tag, time| newest.get(tag) == Some(time))
    });
}
