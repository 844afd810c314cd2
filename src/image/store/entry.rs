//! The names that an image has in the store.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::image::Image;
use crate::image::reference::Reference;
use crate::image::trust::Evidence;

/// An image and the names that it has at the moment.
#[derive(Clone)]
pub struct ImageEntry {
    /// The image that the names mean.
    pub image: Arc<Image>,
    /// `registry/repository:tag`, each with the time at which it came to mean this image.
    pub(super) tags: BTreeMap<String, i64>,
    /// Each is `registry/repository@digest`. The digest is the index's, if there is an index.
    pub digests: Vec<String>,
    /// Whether garbage collection, including kubelet's, must leave the image alone.
    pub pinned: bool,
    /// The signatures that were fetched for some of `digests`.
    pub(super) evidence: Arc<BTreeMap<String, Evidence>>,
}

impl ImageEntry {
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

    /// Returns all names, tags first.
    pub(super) fn references(&self) -> Vec<Reference> {
        let names = self.tags().chain(&self.digests);
        names.filter_map(|name| name.parse().ok()).collect()
    }

    /// Returns whether the image has a name in the repository of `name`.
    pub(super) fn is_from(&self, name: &Reference) -> bool {
        let mut names = self.tags().chain(&self.digests);
        names.any(|own| distance(own, name) < 2)
    }

    /// Returns the first tag, or else the first digest, or else the ID.
    pub(super) fn display_name(&self) -> String {
        match self.tags().chain(&self.digests).next() {
            Some(name) => name.clone(),
            None => self.image.id.to_string(),
        }
    }

    /// Returns the hex digits of the image's ID.
    pub(super) fn id_hex(&self) -> String {
        self.image.id.hex().to_owned()
    }
}

/// Returns 0 if `name` is `wanted`, 1 if it is in the same repository, and 2 otherwise.
fn distance(name: &str, wanted: &Reference) -> u8 {
    if name == wanted.to_string() {
        return 0;
    }
    match name.strip_prefix(&wanted.full_repository()) {
        Some(rest) if rest.starts_with([':', '@']) => 1,
        _ => 2,
    }
}

/// Keeps each tag only on the image that got it last, and returns the entries that have lost one.
/// A tag is in two records if it moved during a crash, or while one of them could not be read.
pub(super) fn drop_outdated_tags(images: &mut BTreeMap<String, ImageEntry>) -> Vec<ImageEntry> {
    let mut newest = BTreeMap::new();
    for (tag, &time) in images.values().flat_map(|entry| &entry.tags) {
        let newest_time = newest.entry(tag.clone()).or_insert(time);
        *newest_time = time.max(*newest_time);
    }

    let mut changed = Vec::new();
    for entry in images.values_mut() {
        let count = entry.tags.len();
        entry.tags.retain(|tag, time| newest.get(tag) == Some(time));
        if entry.tags.len() != count {
            changed.push(entry.clone());
        }
    }
    changed
}
