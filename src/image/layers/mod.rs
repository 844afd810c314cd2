//! The unpacked layers on disk.
//!
//! `layers/CHAIN_ID/` is always complete, verified and durable. It is built in `drafts/` and
//! renamed into place, and is renamed back before it is deleted. So a crash leaves files behind
//! only in `drafts/`.

mod origin;

use std::collections::hash_map::{Entry, HashMap};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, anyhow};
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

pub use self::origin::Origin;
use super::Digest;
use super::view::Merged;
use crate::support::tree::{self, Usage};
use crate::support::{disk, id, text};

const FILES: &str = "fs";
const SUMMARY: &str = "summary.json";

#[derive(Clone, Serialize, Deserialize)]
struct Summary {
    usage: Usage,
    /// A checksum of the files as they were unpacked. It detects accidents, not attacks.
    fingerprint: u64,
    #[serde(default)]
    origin: Origin,
}

/// An unpacked layer. Its files stay on disk for as long as anyone holds it.
pub struct Layer {
    /// Names the layer together with all of those below it.
    pub chain_id: Digest,
    /// This is empty while the file cannot be read. The layer can be used all the same.
    summary: Mutex<Option<Summary>>,
    dir: PathBuf,
    /// Whether it is known to have no layer below it.
    is_lowest: AtomicBool,
}

impl Layer {
    /// Notes that the layer has none below it. Its own bytes, or a stored image, must show that.
    pub(super) fn mark_as_lowest(&self) {
        self.is_lowest.store(true, Relaxed);
    }

    /// Returns the disk space and inodes that its files take, or zero while that is not known.
    pub fn usage(&self) -> Usage {
        match &*self.summary.lock() {
            Some(summary) => summary.usage,
            None => Usage::default(),
        }
    }

    /// Returns where the layer has come from, or `None` while that cannot be read.
    pub(super) fn origin(&self) -> Option<Origin> {
        Some(self.summary.lock().as_ref()?.origin.clone())
    }

    /// Returns the layer's summary, and reads it if that has not succeeded yet.
    fn read_summary(&self) -> Result<Summary> {
        if let Some(summary) = self.summary.lock().clone() {
            return Ok(summary);
        }
        fs::metadata(self.files())
            .with_context(|| format!("find the files of {}", self.dir.display()))?;
        let summary = text::read_json(&self.dir.join(SUMMARY))?;
        Ok(self.summary.lock().get_or_insert(summary).clone())
    }

    /// Checks that the layer's summary can be read.
    pub(super) fn check_summary(&self) -> Result<()> {
        self.read_summary()?;
        Ok(())
    }

    /// Reads all of the layer's files, and checks that they have not changed.
    pub(super) fn check_files(&self) -> Result<()> {
        if self.read_summary()?.fingerprint != tree::fingerprint(&self.files())? {
            return Err(disk::malformed(anyhow!(
                "the layer {} has changed since it was unpacked",
                self.chain_id
            )));
        }
        Ok(())
    }

    /// Returns the directory that overlayfs stacks.
    pub(super) fn files(&self) -> PathBuf {
        self.dir.join(FILES)
    }

    /// Returns the path of a layer's files, relative to the directory of all layers.
    pub fn name(chain_id: &Digest) -> String {
        format!("{}/{FILES}", chain_id.hex())
    }

    /// Opens a stack of layers, lowest first, as one tree.
    pub(super) fn view(stack: &[Arc<Self>]) -> Result<Merged> {
        Merged::root(stack.iter().map(|layer| layer.files())).context("open the image's layers")
    }
}

/// All of the node's layers, by chain ID.
pub struct Layers {
    dir: PathBuf,
    drafts_dir: PathBuf,
    by_chain_id: Mutex<HashMap<Digest, Arc<Layer>>>,
    /// Each [`CollectionPause`] holds a clone of this.
    pauses: Arc<()>,
    /// Whether a pause has kept the last collection from running.
    is_collection_due: AtomicBool,
    /// Held while a summary is rewritten.
    summary_writer: Mutex<()>,
    /// Each collection holds this for reading, until its files are deleted.
    collections: RwLock<()>,
}

/// While one of these exists, no layer is collected. Dropping it does not start a collection.
#[must_use]
pub struct CollectionPause {
    _count: Arc<()>,
}

/// A directory in `drafts/`. Dropping this deletes it, unless it has been moved away.
pub struct StagingDir {
    path: PathBuf,
    /// This was opened before any write. So a sync through it reports every write error since then,
    /// even one that has been reported to another caller.
    opened: fs::File,
}

impl StagingDir {
    /// Returns the path to write to.
    pub fn files(&self) -> PathBuf {
        self.path.join(FILES)
    }
}

impl Drop for StagingDir {
    fn drop(&mut self) {
        if let Err(error) = tree::remove(&self.path) {
            tracing::warn!("{error:#}");
        }
    }
}

impl Layers {
    /// Loads the layers in `dir`, and moves the damaged ones to `damaged`. A layer whose summary
    /// cannot be read for another reason is kept.
    pub fn open(dir: PathBuf, drafts_dir: PathBuf, damaged: &Path) -> Result<Self> {
        let mut by_chain_id = HashMap::new();
        for dir in disk::list(&dir)? {
            match load(&dir) {
                Ok(layer) => {
                    by_chain_id.insert(layer.chain_id.clone(), Arc::new(layer));
                }
                Err(error) => disk::set_aside(&dir, damaged, &error),
            }
        }
        Ok(Self {
            dir,
            drafts_dir,
            by_chain_id: Mutex::new(by_chain_id),
            pauses: Arc::default(),
            is_collection_due: AtomicBool::new(false),
            summary_writer: Mutex::default(),
            collections: RwLock::default(),
        })
    }

    /// Returns the directory that holds the layers.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Returns the layer, if it has been unpacked.
    pub fn get(&self, chain_id: &Digest) -> Option<Arc<Layer>> {
        self.by_chain_id.lock().get(chain_id).cloned()
    }

    /// Returns the layer for the place `index` of a new image, if it has been unpacked.
    ///
    /// The lowest layer's chain ID is simply what the image says. It could name a layer that has
    /// others below it, and the image's next layer would then be unpacked without those.
    pub fn get_for_place(&self, index: usize, chain_id: &Digest) -> Option<Arc<Layer>> {
        self.get(chain_id)
            .filter(|layer| index > 0 || layer.is_lowest.load(Relaxed))
    }

    /// Returns every layer.
    pub fn all(&self) -> Vec<Arc<Layer>> {
        self.by_chain_id.lock().values().cloned().collect()
    }

    /// Returns what all layers together take on disk.
    pub fn usage(&self) -> Usage {
        let layers = self.by_chain_id.lock();
        layers.values().map(|layer| layer.usage()).sum()
    }

    /// Creates a staging directory in which the directory for a layer's files exists.
    pub fn stage_layer(&self) -> Result<StagingDir> {
        let staging = self.create_staging_dir()?;
        let files = staging.files();
        fs::create_dir(&files).with_context(|| format!("create {}", files.display()))?;
        Ok(staging)
    }

    /// Creates an empty directory with a random name in `drafts/`.
    pub fn create_staging_dir(&self) -> Result<StagingDir> {
        let dir = self.drafts_dir.join(id::random()?);
        fs::create_dir(&dir).with_context(|| format!("create {}", dir.display()))?;
        let opened = fs::File::open(&dir).with_context(|| format!("open {}", dir.display()))?;
        Ok(StagingDir { path: dir, opened })
    }

    /// Turns the staged files into a layer. If the store has that chain ID already, its layer gets
    /// the new origin as well, and is returned instead. It blocks.
    pub fn publish(
        &self,
        staging: &StagingDir,
        chain_id: Digest,
        origin: Origin,
    ) -> Result<Arc<Layer>> {
        let dir = self.dir.join(chain_id.hex());
        let action = || format!("publish {}", dir.display());
        let layer = match self.get(&chain_id) {
            Some(existing) => existing,
            None => {
                let summary = complete(staging, origin.clone()).with_context(action)?;
                let new = Layer {
                    summary: Mutex::new(Some(summary)),
                    dir: dir.clone(),
                    chain_id,
                    is_lowest: AtomicBool::new(false),
                };
                self.move_into_place(staging, new).with_context(action)?
            }
        };
        disk::sync_parent(&dir).with_context(action)?;
        self.add_origin(&layer, origin).with_context(action)?;
        Ok(layer)
    }

    /// Lists a complete layer, unless another caller has been quicker. Returns the listed one.
    fn move_into_place(&self, staging: &StagingDir, layer: Layer) -> io::Result<Arc<Layer>> {
        match self.by_chain_id.lock().entry(layer.chain_id.clone()) {
            Entry::Occupied(existing) => Ok(existing.get().clone()),
            Entry::Vacant(slot) => {
                fs::rename(&staging.path, &layer.dir)?;
                Ok(slot.insert(Arc::new(layer)).clone())
            }
        }
    }

    fn add_origin(&self, layer: &Layer, origin: Origin) -> Result<()> {
        let _writer = self.summary_writer.lock();
        let mut summary = layer.read_summary()?;
        let before = summary.origin.clone();
        summary.origin.add(origin);
        if summary.origin != before {
            disk::save(&layer.dir.join(SUMMARY), &summary)?;
            *layer.summary.lock() = Some(summary);
        }
        Ok(())
    }

    /// Moves a damaged layer to `damaged_dir`. An app that has it mounted keeps it.
    pub fn set_aside(&self, layer: &Arc<Layer>, damaged_dir: &Path, why: &anyhow::Error) {
        let mut layers = self.by_chain_id.lock();
        // Somebody else may have set it aside, and a pull may have put a sound one in its place.
        if let Some(current) = layers.get(&layer.chain_id)
            && Arc::ptr_eq(current, layer)
        {
            layers.remove(&layer.chain_id);
            disk::set_aside(&layer.dir, damaged_dir, why);
        }
    }

    /// Returns whether a pause has kept the last collection from running.
    pub fn is_collection_due(&self) -> bool {
        self.is_collection_due.load(Relaxed)
    }

    /// Keeps every layer until the result is dropped.
    pub fn pause_collection(&self) -> CollectionPause {
        // Taking the lock waits for a collection that is choosing its layers.
        let _layers = self.by_chain_id.lock();
        CollectionPause {
            _count: self.pauses.clone(),
        }
    }

    /// Deletes the layers that nobody holds, unless collection is paused.
    pub fn remove_unused(&self) -> Result<()> {
        // Unlike `read`, this does not queue behind a caller of `wait_for_collections`.
        let _collection = self.collections.read_recursive();
        let paths = self.move_unused_to_trash()?;
        if paths.is_empty() {
            return Ok(());
        }
        // Otherwise a power cut could bring a layer back with some of its files gone.
        fs::File::open(&self.dir)
            .and_then(|dir| dir.sync_all())
            .with_context(|| format!("sync {}", self.dir.display()))?;

        // One layer that cannot be deleted must not keep the others on the disk.
        let mut first_error = Ok(());
        for path in &paths {
            first_error = first_error.and(tree::remove(path));
        }
        first_error
    }

    /// Blocks until no thread is deleting layers.
    pub fn wait_for_collections(&self) {
        drop(self.collections.write());
    }

    /// Moves the layers that nobody holds to `drafts/`, and returns their new paths.
    fn move_unused_to_trash(&self) -> Result<Vec<PathBuf>> {
        let suffix = id::random()?;
        let mut trash_paths = Vec::new();

        // Rename under the lock, so that a pull finds either the layer or a free name.
        let mut layers = self.by_chain_id.lock();
        let is_paused = Arc::strong_count(&self.pauses) > 1;
        self.is_collection_due.store(is_paused, Relaxed);
        if is_paused {
            return Ok(trash_paths);
        }
        layers.retain(|chain_id, layer| {
            if Arc::strong_count(layer) > 1 {
                return true;
            }
            let trash_path = self.drafts_dir.join(format!("{}-{suffix}", chain_id.hex()));
            if let Err(cause) = fs::rename(&layer.dir, &trash_path) {
                tracing::warn!("remove the layer {chain_id}: {cause}");
                return cause.kind() != io::ErrorKind::NotFound;
            }
            trash_paths.push(trash_path);
            false
        });
        Ok(trash_paths)
    }
}

/// Writes the summary of the staged files, and makes all of them durable.
fn complete(staging: &StagingDir, origin: Origin) -> Result<Summary> {
    // The files are read while the disk writes them.
    let (measured, synced) = std::thread::scope(|scope| {
        let sync = || tree::make_durable(&staging.path, &staging.opened);
        let syncing = std::thread::Builder::new().spawn_scoped(scope, sync)?;
        anyhow::Ok((
            tree::measure_and_fingerprint(&staging.files()),
            syncing.join(),
        ))
    })?;
    synced.ok().context("the sync has panicked")??;

    let (usage, fingerprint) = measured?;
    let summary = Summary {
        usage,
        fingerprint,
        origin,
    };
    disk::save(&staging.path.join(SUMMARY), &summary)?;
    Ok(summary)
}

/// Loads the layer in `dir`. It fails only if the layer is damaged.
fn load(dir: &Path) -> Result<Layer> {
    let hex = disk::name(dir);
    let layer = Layer {
        chain_id: format!("sha{}:{hex}", hex.len() * 4).parse()?,
        summary: Mutex::default(),
        dir: dir.into(),
        is_lowest: AtomicBool::new(false),
    };
    match layer.check_summary() {
        Err(error) if disk::is_damage(&error) => Err(error),
        _ => Ok(layer),
    }
}
