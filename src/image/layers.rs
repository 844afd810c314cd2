//! The unpacked layers on disk.
//!
//! `layers/CHAIN_ID/` is always complete, verified and durable: it is built in `drafts/` and renamed, and renamed back
//! before it is deleted. A crash leaves litter only in `drafts/`. A layer stays for as long as anyone holds its [`Layer`].

use std::collections::hash_map::{Entry, HashMap};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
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
    /// Of the files as they were unpacked. It shows accidents, not attacks.
    fingerprint: u64,
}

pub struct Layer {
    pub chain_id: Digest,
    pub usage: Usage,
    fingerprint: u64,
    dir: PathBuf,
}

impl Layer {
    pub(super) fn files(&self) -> PathBuf {
        self.dir.join(FILES)
    }

    /// Its files, relative to the store's directory.
    pub fn name(chain_id: &Digest) -> String {
        format!("{}/{FILES}", chain_id.hex())
    }

    /// `stack` is lowest first.
    pub(super) fn view(stack: &[Arc<Self>]) -> Result<Merged> {
        Merged::root(stack.iter().map(|layer| layer.files())).context("open the image's layers")
    }
}

pub struct Layers {
    dir: PathBuf,
    tmp: PathBuf,
    by_chain_id: Mutex<HashMap<Digest, Arc<Layer>>>,
}

/// A directory in `drafts/`, deleted with this unless it has been moved away.
pub struct Draft(PathBuf);

impl Draft {
    pub fn files(&self) -> PathBuf {
        self.0.join(FILES)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        tree::remove(&self.0).unwrap_or_else(|error| tracing::warn!("{error:#}"));
    }
}

impl Layers {
    pub fn open(dir: PathBuf, tmp: PathBuf, damaged: &Path) -> Result<Self> {
        let mut by_chain_id = HashMap::new();
        for dir in disk::list(&dir)? {
            match load(&dir) {
                Ok(layer) => drop(by_chain_id.insert(layer.chain_id.clone(), Arc::new(layer))),
                Err(error) => disk::set_aside(&dir, damaged, &error),
            }
        }
        Ok(Self {
            dir,
            tmp,
            by_chain_id: Mutex::new(by_chain_id),
        })
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn get(&self, chain_id: &Digest) -> Option<Arc<Layer>> {
        self.by_chain_id.lock().get(chain_id).cloned()
    }

    pub fn usage(&self) -> Usage {
        self.by_chain_id
            .lock()
            .values()
            .map(|layer| layer.usage)
            .sum()
    }

    pub fn draft(&self) -> Result<Draft> {
        let dir = self.tmp.join(id::random()?);
        fs::create_dir(&dir).with_context(|| format!("create {}", dir.display()))?;
        Ok(Draft(dir))
    }

    /// If somebody else has been quicker, theirs is returned.
    pub fn publish(&self, draft: Draft, chain_id: Digest) -> Result<Arc<Layer>> {
        let summary @ Summary { usage, fingerprint } = Summary {
            usage: tree::measure(&draft.files())?,
            fingerprint: tree::fingerprint(&draft.files())?,
        };
        let layer = Arc::new(Layer {
            usage,
            fingerprint,
            dir: self.dir.join(chain_id.hex()),
            chain_id,
        });
        let publish = || -> std::io::Result<_> {
            fs::write(draft.0.join(SUMMARY), serde_json::to_vec(&summary)?)?;
            // The contents must reach the disk before the name does.
            rustix::fs::syncfs(File::open(&draft.0)?)?;
            let published = match self.by_chain_id.lock().entry(layer.chain_id.clone()) {
                Entry::Occupied(theirs) => theirs.get().clone(),
                Entry::Vacant(place) => fs::rename(&draft.0, &layer.dir)
                    .map(|()| place.insert(layer.clone()).clone())?,
            };
            disk::sync_parent(&layer.dir).map(|()| published)
        };
        publish().with_context(|| format!("publish {}", layer.dir.display()))
    }

    /// Returns their chain IDs. Apps that have one mounted keep it.
    pub fn set_aside_damaged(&self, damaged_dir: &Path) -> Vec<Digest> {
        let mut layers: Vec<_> = self.by_chain_id.lock().values().cloned().collect();
        layers.retain(|layer| tree::fingerprint(&layer.files()).ok() != Some(layer.fingerprint));
        for layer in &layers {
            let mut known = self.by_chain_id.lock();
            known.remove(&layer.chain_id);
            disk::set_aside(
                &layer.dir,
                damaged_dir,
                &anyhow::anyhow!(
                    "the layer {} has changed since it was unpacked",
                    layer.chain_id
                ),
            );
        }
        layers.iter().map(|layer| layer.chain_id.clone()).collect()
    }

    /// Deletes the layers that nobody holds.
    pub fn collect_garbage(&self) -> Result<()> {
        let (mut doomed, mark) = (Vec::new(), id::random()?);
        // Under the lock, so that a pull finds a layer either present or with its name free.
        self.by_chain_id.lock().retain(|chain_id, layer| {
            if Arc::strong_count(layer) > 1 {
                return true;
            }
            let grave = self.tmp.join(format!("{}-{mark}", chain_id.hex()));
            let moved = fs::rename(&layer.dir, &grave)
                .inspect_err(|cause| tracing::warn!("remove the layer {chain_id}: {cause}"));
            doomed.extend(moved.is_ok().then_some(grave));
            moved.is_err_and(|cause| cause.kind() != std::io::ErrorKind::NotFound)
        });
        if !doomed.is_empty() {
            File::open(&self.dir)
                .and_then(|dir| dir.sync_all())
                .with_context(|| format!("sync {}", self.dir.display()))?;
        }
        doomed.iter().try_for_each(|grave| tree::remove(grave))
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
