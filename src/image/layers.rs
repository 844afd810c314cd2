//! The unpacked layers on disk.
//!
//! `layers/CHAIN_ID/` is always complete, verified and durable. It is built in `drafts/` and
//! renamed into place, and is renamed back before it is deleted. So a crash leaves files behind
//! only in `drafts/`.

use std::collections::hash_map::{Entry, HashMap};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Digest;
use super::view::Merged;
use crate::support::tree::{self, Usage};
use crate::support::{disk, id, text};

const FILES: &str = "fs";
const SUMMARY: &str = "summary.json";

#[derive(Serialize, Deserialize)]
struct Summary {
    usage: Usage,
    /// A checksum of the files as they were unpacked. It detects accidents, not attacks.
    fingerprint: u64,
}

/// An unpacked layer. Its files stay on disk for as long as anyone holds it.
pub struct Layer {
    /// Names the layer together with all of those below it.
    pub chain_id: Digest,
    /// The disk space and inodes that its files take.
    pub usage: Usage,
    fingerprint: u64,
    dir: PathBuf,
}

impl Layer {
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
}

/// A directory in `drafts/`. Dropping this deletes it, unless it has been moved away.
pub struct StagingDir(PathBuf);

impl StagingDir {
    /// Returns the path to write to. Nothing exists there at first.
    pub fn files(&self) -> PathBuf {
        self.0.join(FILES)
    }
}

impl Drop for StagingDir {
    fn drop(&mut self) {
        if let Err(error) = tree::remove(&self.0) {
            tracing::warn!("{error:#}");
        }
    }
}

impl Layers {
    /// Loads the layers in `dir`, and moves those that cannot be read to `damaged`.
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

    /// Returns what all layers together take on disk.
    pub fn usage(&self) -> Usage {
        self.by_chain_id
            .lock()
            .values()
            .map(|layer| layer.usage)
            .sum()
    }

    /// Creates an empty directory with a random name in `drafts/`.
    pub fn create_staging_dir(&self) -> Result<StagingDir> {
        let dir = self.drafts_dir.join(id::random()?);
        fs::create_dir(&dir).with_context(|| format!("create {}", dir.display()))?;
        Ok(StagingDir(dir))
    }

    /// Turns the staged files into a layer. If another caller has published the same chain ID
    /// first, that layer is returned instead.
    pub fn publish(&self, staging: StagingDir, chain_id: Digest) -> Result<Arc<Layer>> {
        let summary = Summary {
            usage: tree::measure(&staging.files())?,
            fingerprint: tree::fingerprint(&staging.files())?,
        };
        let layer = Arc::new(Layer {
            usage: summary.usage,
            fingerprint: summary.fingerprint,
            dir: self.dir.join(chain_id.hex()),
            chain_id,
        });
        self.move_into_place(&staging, &summary, &layer)
            .with_context(|| format!("publish {}", layer.dir.display()))
    }

    fn move_into_place(
        &self,
        staging: &StagingDir,
        summary: &Summary,
        layer: &Arc<Layer>,
    ) -> io::Result<Arc<Layer>> {
        fs::write(staging.0.join(SUMMARY), serde_json::to_vec(summary)?)?;
        // The contents must reach the disk before the name does.
        rustix::fs::syncfs(File::open(&staging.0)?)?;

        let published = match self.by_chain_id.lock().entry(layer.chain_id.clone()) {
            Entry::Occupied(existing) => existing.get().clone(),
            Entry::Vacant(slot) => {
                fs::rename(&staging.0, &layer.dir)?;
                slot.insert(layer.clone()).clone()
            }
        };
        disk::sync_parent(&layer.dir)?;
        Ok(published)
    }

    /// Moves each layer whose files have changed to `damaged_dir`, and returns their chain IDs. An
    /// app that has such a layer mounted keeps it.
    pub fn set_aside_damaged(&self, damaged_dir: &Path) -> Vec<Digest> {
        let mut layers: Vec<_> = self.by_chain_id.lock().values().cloned().collect();
        layers.retain(|layer| tree::fingerprint(&layer.files()).ok() != Some(layer.fingerprint));

        for layer in &layers {
            let mut known = self.by_chain_id.lock();
            known.remove(&layer.chain_id);
            let reason = anyhow!(
                "the layer {} has changed since it was unpacked",
                layer.chain_id
            );
            disk::set_aside(&layer.dir, damaged_dir, &reason);
        }
        layers.iter().map(|layer| layer.chain_id.clone()).collect()
    }

    /// Deletes the layers that nobody holds.
    pub fn collect_garbage(&self) -> Result<()> {
        let trash_paths = self.move_unused_to_trash()?;
        if !trash_paths.is_empty() {
            File::open(&self.dir)
                .and_then(|dir| dir.sync_all())
                .with_context(|| format!("sync {}", self.dir.display()))?;
        }
        for path in &trash_paths {
            tree::remove(path)?;
        }
        Ok(())
    }

    /// Moves the layers that nobody holds to `drafts/`, and returns their new paths.
    fn move_unused_to_trash(&self) -> Result<Vec<PathBuf>> {
        let suffix = id::random()?;
        let mut trash_paths = Vec::new();

        // Rename under the lock, so that a pull finds either the layer or a free name.
        self.by_chain_id.lock().retain(|chain_id, layer| {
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

fn load(dir: &Path) -> Result<Layer> {
    let hex = disk::name(dir);
    let chain_id = format!("sha{}:{hex}", hex.len() * 4).parse()?;
    fs::metadata(dir.join(FILES))
        .with_context(|| format!("find the files of {}", dir.display()))?;
    let Summary { usage, fingerprint } = text::read_json(&dir.join(SUMMARY))?;
    Ok(Layer {
        chain_id,
        usage,
        fingerprint,
        dir: dir.into(),
    })
}
