//! Limits random layers to what an image builder could write. Archives that contradict themselves
//! are tested by written cases instead.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::case::ImageChoice;

/// The prefix of an entry that removes a file of the lower layers.
const WHITEOUT: &str = ".wh.";
/// The name of an entry that hides all that the lower layers have in its directory.
const OPAQUE: &str = ".wh..wh..opq";

/// The files of the layers that have been drawn so far.
#[derive(Default)]
pub struct Tree {
    /// Each path that exists, and whether it is a directory.
    paths: BTreeMap<PathBuf, bool>,
    /// The paths that the top layer has an entry or a whiteout for.
    in_top_layer: BTreeSet<PathBuf>,
    /// The paths that some layer has as a whiteout, or as anything other than a directory.
    ever_not_directory: BTreeSet<PathBuf>,
}

impl Tree {
    /// Adds the entry if it makes sense on top of what is there, and returns whether it did.
    pub fn try_add(&mut self, entry: &ImageChoice) -> bool {
        match entry {
            ImageChoice::NextLayer => {
                self.in_top_layer.clear();
                true
            }
            ImageChoice::Directory { path, .. } => self.create(Path::new(path), true),
            ImageChoice::File { path, .. } if path.contains(WHITEOUT) => {
                self.add_whiteout(Path::new(path))
            }
            ImageChoice::LinkedFiles(first, second) => {
                self.is_free(Path::new(second))
                    && self.create(Path::new(first), false)
                    && self.create(Path::new(second), false)
            }
            ImageChoice::File { path, .. }
            | ImageChoice::Symlink { path, .. }
            | ImageChoice::Fifo(path)
            | ImageChoice::NullDevice(path) => self.create(Path::new(path), false),
            _ => true,
        }
    }

    fn create(&mut self, path: &Path, is_directory: bool) -> bool {
        if !self.is_free(path) {
            return false;
        }
        if !is_directory {
            self.paths.retain(|other, _| !other.starts_with(path));
            self.ever_not_directory.insert(path.into());
        }
        for parent in path.ancestors().skip(1) {
            self.paths.insert(parent.into(), true);
        }
        self.paths.insert(path.into(), is_directory);
        self.in_top_layer.insert(path.into());
        true
    }

    fn add_whiteout(&mut self, marker: &Path) -> bool {
        let parent = marker.parent().unwrap();
        let name = marker.file_name().unwrap().to_str().unwrap();
        let is_opaque = name == OPAQUE;
        let path = if is_opaque {
            parent.into()
        } else {
            parent.join(&name[WHITEOUT.len()..])
        };
        let Some(&is_directory) = self.paths.get(&path) else {
            return false;
        };
        if !self.is_free(&path) || (is_opaque && !is_directory) {
            return false;
        }
        self.paths
            .retain(|other, _| !other.starts_with(&path) || (is_opaque && *other == path));
        self.ever_not_directory.insert(path.clone());
        self.in_top_layer.insert(path);
        true
    }

    /// Returns whether the top layer may get an entry for `path`. It must have none yet for the
    /// path or for anything inside it, and only directories may lead to the path.
    fn is_free(&self, path: &Path) -> bool {
        // Builders write an entry for each parent directory. containerd can do without one only if
        // no ancestor has ever been anything but a directory.
        let needs_parent_entry = path
            .ancestors()
            .skip(1)
            .any(|parent| self.ever_not_directory.contains(parent));
        let has_parent_entry = path
            .parent()
            .is_some_and(|parent| self.in_top_layer.contains(parent));
        if needs_parent_entry && !has_parent_entry {
            return false;
        }
        let is_in_the_way = |parent: &Path| match self.paths.get(parent) {
            Some(is_directory) => !is_directory,
            None => self.in_top_layer.contains(parent),
        };
        !self
            .in_top_layer
            .iter()
            .any(|other| other.starts_with(path))
            && !path.ancestors().skip(1).any(is_in_the_way)
    }
}
