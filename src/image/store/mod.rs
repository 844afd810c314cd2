//! The images of this node.
//!
//! Each image has one record in `images/`, named by its ID, which is the digest of its
//! configuration. A record is written only after all of its layers are durable.

mod damage;
mod entry;
mod image;
mod loading;
mod record;
mod tags;
mod trusted;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use parking_lot::{Mutex, RwLock};

pub use self::entry::ImageEntry;
use self::image::find_layers;
pub use self::image::{Image, Shares};
use self::loading::Unread;
use super::layers::{CollectionPause, Layer, Layers};
use super::progress::PullTracker;
use super::queue::PullQueue;
use super::reference::{Reference, Version};
use super::trust::Evidence;
use super::{Digest, PullSettings, Stacking};
use crate::launch::Launcher;
use crate::support::keyed_lock::KeyedLock;
use crate::support::thread::outside_pool;
use crate::support::tree::Usage;
use crate::support::{blocking, disk, id};

/// The image store.
pub struct Images {
    dir: PathBuf,
    pub(super) pull_settings: PullSettings,
    pub(super) stacking: Stacking,
    pub(super) launcher: Arc<Launcher>,
    pub(super) layers: Layers,
    /// Keyed by registry, blob digest and chain ID. The holder of a lock fetches that layer for all
    /// who want it from the same registry and blob. Other pulls do not wait, or one slow image that
    /// claims a popular layer could hold up all of them.
    pub(super) fetching: KeyedLock<(String, Digest, Digest)>,
    /// Keyed by registry and the digests of all blobs. Pulls of one image wait here for each other,
    /// so that together they take only one place in the queue.
    pub(super) pulling: KeyedLock<(String, Vec<Digest>)>,
    pub(super) queue: PullQueue,
    pub(super) tracker: PullTracker,
    damaged: PathBuf,
    by_id: RwLock<BTreeMap<String, ImageEntry>>,
    /// Held across a change of records, so that readers of `by_id` never wait for the disk. It
    /// also guards the list of what has not been read yet.
    writer: Mutex<Unread>,
}

impl Images {
    /// Loads the store below `root`. Work in progress goes in `drafts_dir`, and what is damaged goes
    /// in `damaged`. Both must be on the filesystem of `root`.
    ///
    /// It must be called within the async runtime, where it goes on trying what it could not read.
    pub fn open(
        root: &Path,
        drafts_dir: &Path,
        damaged: &Path,
        pull_settings: PullSettings,
        stacking: Stacking,
        launcher: Arc<Launcher>,
    ) -> Result<Arc<Self>> {
        let dir = root.join("images");
        let layers_dir = root.join("layers");
        disk::create_private_dir(&dir)?;
        disk::create_private_dir(&layers_dir)?;
        let layers = Layers::open(layers_dir, drafts_dir.into(), damaged)?;

        let unread = Unread::everything(&dir, &layers)?;

        let images = Arc::new(Self {
            dir,
            pull_settings,
            stacking,
            launcher,
            layers,
            fetching: KeyedLock::default(),
            pulling: KeyedLock::default(),
            queue: PullQueue::default(),
            by_id: RwLock::default(),
            tracker: PullTracker::default(),
            damaged: damaged.into(),
            writer: Mutex::new(unread),
        });
        images.load();
        Ok(images)
    }

    /// Returns all images, in the order of their IDs.
    pub fn list(&self) -> Vec<ImageEntry> {
        self.by_id.read().values().cloned().collect()
    }

    /// Looks an image up by tag, digest or ID, or by a unique prefix of its ID. Text that is none
    /// of these finds nothing.
    pub fn find(&self, name: &str) -> Result<Option<ImageEntry>> {
        let images = self.by_id.read();
        let hex = name.strip_prefix("sha256:").unwrap_or(name);
        if let Some(entry) = images.get(hex) {
            return Ok(Some(entry.clone()));
        }

        if let Ok(reference) = name.parse::<Reference>() {
            let full = reference.to_string();
            let has_name = |entry: &&ImageEntry| {
                entry.tags.contains_key(&full) || entry.digests.contains(&full)
            };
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
    pub fn get(&self, name: &str) -> Result<ImageEntry> {
        self.find(name)?.ok_or_else(|| {
            protocol::error_with_code!(NotFound, "image {name} not found; pull it first")
        })
    }

    /// Returns the image that has this configuration, even if its record has been removed. All of
    /// its layers must still be in the store, as they are while an app holds them.
    pub fn image_from(&self, config_json: Vec<u8>) -> Result<Image> {
        find_layers(config_json, &self.layers)
    }

    /// Returns the layer, if it has been unpacked.
    pub fn layer(&self, chain_id: &Digest) -> Option<Arc<Layer>> {
        self.layers.get(chain_id)
    }

    /// Returns the directory that holds the layers.
    pub fn layer_dir(&self) -> &Path {
        self.layers.dir()
    }

    /// Returns whether an image from the repository of `name` has the layer.
    pub(super) fn is_in_repository(&self, layer: &Arc<Layer>, name: &Reference) -> bool {
        let entries = self.images_with(layer);
        entries.iter().any(|entry| entry.is_from(name))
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
        evidence: Option<Evidence>,
    ) -> Result<Arc<Image>> {
        let image = image.into();
        let mut unread = self.writer.lock();
        // Saving over a record that has not been read would lose its tags and its pin.
        self.read_records(&mut unread);
        unread.check_image(image.id.hex())?;

        let known = self.by_id.read().get(image.id.hex()).cloned();
        let mut entry = known.unwrap_or_else(|| ImageEntry {
            image,
            tags: BTreeMap::new(),
            digests: Vec::new(),
            pinned: false,
            evidence: Arc::default(),
        });
        let image = entry.image.clone();

        let name = reference.to_string();
        let is_new_tag =
            matches!(reference.version, Version::Tag(_)) && !entry.tags.contains_key(&name);
        let name_with_digest = digest.map(|digest| reference.at(digest).to_string());
        let mut is_new_evidence = false;
        if let Some((name, evidence)) = name_with_digest.clone().zip(evidence) {
            let known = Arc::make_mut(&mut entry.evidence).entry(name).or_default();
            is_new_evidence = known.merge(evidence);
        }
        let new_digest = name_with_digest.filter(|digest| !entry.digests.contains(digest));
        if !is_new_tag && !is_new_evidence && new_digest.is_none() {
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
    fn owner_without_tag(&self, tag: &str) -> Option<ImageEntry> {
        let mut owner = self
            .list()
            .into_iter()
            .find(|entry| entry.tags.contains_key(tag))?;
        owner.tags.remove(tag);
        Some(owner)
    }

    /// Removes the image with all of its names. Its layers stay while apps use them.
    ///
    /// This waits until the other layers' files are deleted, which takes seconds for a large image.
    /// kubelet reads the disk's free space next, and evicts a pod if that is still too little.
    pub async fn remove(self: Arc<Self>, name: String) -> Result<()> {
        let store = self.clone();
        blocking(move || {
            let mut unread = store.writer.lock();
            store.read_records(&mut unread);
            match store.find(&name)? {
                Some(entry) => store.remove_record(&entry),
                None => unread.check_name(&name),
            }
        })
        .await?;

        let delete_files = move || {
            let result = self.collect_garbage();
            // Another call may have taken this image's layers first.
            self.layers.wait_for_collections();
            result
        };
        // The image is gone even if some of its files remain. The next start deletes those.
        if let Err(error) = outside_pool(delete_files).await {
            tracing::warn!("{error:#}");
        }
        Ok(())
    }

    /// Sets whether garbage collection must leave the image alone.
    pub fn pin(&self, name: &str, pinned: bool) -> Result<()> {
        let mut unread = self.writer.lock();
        self.read_records(&mut unread);
        if self.find(name)?.is_none() {
            unread.check_name(name)?;
        }

        let entry = ImageEntry {
            pinned,
            ..self.get(name)?
        };
        self.save(&entry)?;
        self.by_id.write().insert(entry.id_hex(), entry);
        Ok(())
    }

    /// Keeps every layer until the result is dropped. It is for a caller that cannot yet tell which
    /// layers it needs.
    pub fn pause_collection(&self) -> CollectionPause {
        self.layers.pause_collection()
    }

    /// Deletes the layers that no image, app or pull holds.
    pub fn collect_garbage(&self) -> Result<()> {
        self.layers.remove_unused()
    }

    fn save(&self, entry: &ImageEntry) -> Result<()> {
        record::save(&self.record_path(&entry.image), entry)
    }

    fn remove_record(&self, entry: &ImageEntry) -> Result<()> {
        disk::remove_file(&self.record_path(&entry.image))?;
        self.by_id.write().remove(entry.image.id.hex());
        Ok(())
    }

    fn record_path(&self, image: &Image) -> PathBuf {
        self.dir.join(format!("{}.json", image.id.hex()))
    }
}
