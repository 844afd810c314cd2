//! Finding damaged layers, and dropping the images that have them.

use std::sync::Arc;

use anyhow::Result;
use protocol::bail_with_code;

use super::{ImageEntry, Images};
use crate::image::Layer;
use crate::support::disk;

impl Images {
    /// Reads every layer, and sets aside those that have changed. Their images are dropped, so that
    /// the next pull repairs them. Returns the names of those images.
    ///
    /// A layer that cannot be read is left alone. It makes the call fail, after all of the others
    /// have been checked.
    pub fn verify(&self) -> Result<Vec<String>> {
        let mut dropped = Vec::new();
        let mut failures = Vec::new();
        for layer in self.layers.all() {
            let Err(error) = layer.check_files() else {
                continue;
            };
            if disk::is_damage(&error) {
                let _writer = self.writer.lock();
                dropped.extend(self.drop_damaged_layer(&layer, &error)?);
            } else {
                failures.push(self.describe_unreadable(&layer, &error));
            }
        }
        dropped.sort();

        if failures.is_empty() {
            return Ok(dropped);
        }
        if !dropped.is_empty() {
            let names = dropped.join(", ");
            failures.push(format!("these had damaged layers, and are gone: {names}"));
        }
        bail_with_code!(Unavailable, "verify the images: {}", failures.join("; "))
    }

    /// Drops the images that have `layer`, sets the layer aside, and returns the images' names. The
    /// caller must hold the writer's lock.
    pub(super) fn drop_damaged_layer(
        &self,
        layer: &Arc<Layer>,
        why: &anyhow::Error,
    ) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in self.images_with(layer) {
            self.remove_record(&entry)?;
            names.push(entry.display_name());
        }
        self.layers.set_aside(layer, &self.damaged, why);
        Ok(names)
    }

    fn describe_unreadable(&self, layer: &Arc<Layer>, error: &anyhow::Error) -> String {
        let entries = self.images_with(layer);
        let names: Vec<_> = entries.iter().map(ImageEntry::display_name).collect();
        if names.is_empty() {
            return format!("{error:#}");
        }
        format!("a layer of {}: {error:#}", names.join(", "))
    }

    pub(super) fn images_with(&self, layer: &Arc<Layer>) -> Vec<ImageEntry> {
        let mut entries = self.list();
        entries.retain(|entry| {
            let layers = &entry.image.layers;
            layers.iter().any(|own| Arc::ptr_eq(own, layer))
        });
        entries
    }
}
