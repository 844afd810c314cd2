//! Reading the store's records when the daemon starts.
//!
//! Only a missing or malformed record is damage. After any other error the record is left alone and
//! tried again, and no layer is collected, since the record may name any of them.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use protocol::bail_with_code;

use super::entry::drop_outdated_tags;
use super::{Images, record};
use crate::image::layers::{CollectionPause, Layer, Layers};
use crate::support::backoff::Backoff;
use crate::support::{blocking, disk, id, text};

/// How many times a record is tried before the daemon starts without it.
const TRIES_AT_START: u32 = 3;
const PAUSE_AT_START: Duration = Duration::from_millis(20);

/// What the store has not been able to read yet.
pub struct Unread {
    /// The hex digits of each image's ID, with the last error from its record.
    images: BTreeMap<String, String>,
    /// The layers whose summaries have not been read, each with its last error.
    layers: Vec<(Arc<Layer>, String)>,
    pause: Option<CollectionPause>,
}

impl Unread {
    /// Lists every layer, and every record in `dir`. Other files there are left over from a save
    /// that was cut short, and are deleted.
    pub fn everything(dir: &Path, layers: &Layers) -> Result<Self> {
        let mut unread = Self {
            images: BTreeMap::new(),
            layers: Vec::new(),
            pause: Some(layers.pause_collection()),
        };
        for layer in layers.all() {
            unread.layers.push((layer, String::new()));
        }
        for path in disk::list(dir)? {
            if let Some(hex) = disk::name(&path).strip_suffix(".json") {
                unread.images.insert(hex.into(), String::new());
            } else if let Err(error) = disk::remove_file(&path) {
                tracing::warn!("{error:#}");
            }
        }
        Ok(unread)
    }

    /// Fails if the record of the image with these hex digits has not been read.
    pub fn check_image(&self, hex: &str) -> Result<()> {
        if let Some(error) = self.images.get(hex) {
            bail_with_code!(Unavailable, "{error}");
        }
        Ok(())
    }

    /// Fails if `name`, which no known image has, may belong to a record that has not been read.
    pub fn check_name(&self, name: &str) -> Result<()> {
        let hex = name.strip_prefix("sha256:").unwrap_or(name);
        if id::is_valid(hex) {
            return self.check_image(hex);
        }
        if let Some(error) = self.images.values().next() {
            bail_with_code!(Unavailable, "look for the image {name}: {error}");
        }
        Ok(())
    }

    fn is_empty(&self) -> bool {
        self.images.is_empty() && self.layers.is_empty()
    }

    fn report(&self) {
        let layer_errors = self.layers.iter().map(|(_, error)| error);
        for error in self.images.values().chain(layer_errors) {
            tracing::error!(
                "{}; trying again, and deleting no layers meanwhile",
                text::printable(error)
            );
        }
    }
}

impl Images {
    /// Reads all that can be read now, and leaves the rest to a task in the background.
    pub(super) fn load(self: &Arc<Self>) {
        let mut unread = self.writer.lock();
        for _ in 0..TRIES_AT_START {
            self.read_summaries_and_records(&mut unread);
            if unread.is_empty() {
                return;
            }
            std::thread::sleep(PAUSE_AT_START);
        }
        unread.report();
        tokio::spawn(self.clone().retry_until_all_is_read());
    }

    async fn retry_until_all_is_read(self: Arc<Self>) {
        let mut backoff = Backoff::for_reads();
        loop {
            backoff.wait().await;
            let images = self.clone();
            match blocking(move || images.retry()).await {
                Ok(true) => return,
                Ok(false) => {}
                Err(error) => tracing::warn!("{error:#}"),
            }
        }
    }

    /// Tries once more, and returns whether everything has now been read.
    fn retry(&self) -> Result<bool> {
        let mut unread = self.writer.lock();
        self.read_summaries_and_records(&mut unread);
        if !unread.is_empty() {
            unread.report();
            return Ok(false);
        }
        drop(unread);
        tracing::info!("Read the rest of the image store");

        // Collect only if somebody has asked. Before that, the apps may not have been recovered,
        // and would not hold their layers yet.
        if self.layers.is_collection_due()
            && let Err(error) = self.collect_garbage()
        {
            tracing::warn!("{error:#}");
        }
        Ok(true)
    }

    fn read_summaries_and_records(&self, unread: &mut Unread) {
        for (layer, _) in std::mem::take(&mut unread.layers) {
            let Err(mut error) = layer.check_summary() else {
                continue;
            };
            if disk::is_damage(&error) {
                match self.drop_damaged_layer(&layer, &error) {
                    Ok(_) => continue,
                    Err(failure) => error = failure,
                }
            }
            unread.layers.push((layer, format!("{error:#}")));
        }

        self.read_records(unread);
        if unread.is_empty() {
            unread.pause = None;
        }
    }

    /// Tries each image's record that has not been read yet.
    pub(super) fn read_records(&self, unread: &mut Unread) {
        let mut entries = Vec::new();
        for hex in std::mem::take(&mut unread.images).into_keys() {
            let path = self.dir.join(format!("{hex}.json"));
            match record::load(&path, &self.layers) {
                Ok(entry) => entries.push((hex, entry)),
                Err(error) if disk::is_damage(&error) => {
                    disk::set_aside(&path, &self.damaged, &error);
                }
                Err(error) => {
                    unread.images.insert(hex, format!("{error:#}"));
                }
            }
        }
        if entries.is_empty() {
            return;
        }

        let mut by_id = self.by_id.write();
        by_id.extend(entries);
        let changed = drop_outdated_tags(&mut by_id);
        drop(by_id);

        // Save them, or a tag would come back after the image that now has it is removed.
        for entry in changed {
            if let Err(error) = self.save(&entry) {
                tracing::warn!("{error:#}");
            }
        }
    }
}
