//! Keeps random layers to what a builder could write. Archives that contradict themselves have written cases.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::case::ImageChoice;

const WHITEOUT: &str = ".wh.";
const OPAQUE: &str = ".wh..wh..opq";

/// The files of the layers so far.
#[derive(Default)]
pub struct Tree {
    /// Whether each path is a directory.
    paths: BTreeMap<PathBuf, bool>,
    /// The paths that the top layer has an entry or a whiteout for.
    touched: BTreeSet<PathBuf>,
    /// The paths that some layer has as a whiteout, or as anything else but a directory.
    ever_other: BTreeSet<PathBuf>,
}

impl Tree {
    /// Adds the entry if it makes sense on top of what is there, and says whether it did.
    pub fn try_add(&mut self, entry: &ImageChoice) -> bool {
        match entry {
            ImageChoice::NextLayer => {
                self.touched.clear();
                true
            }
            ImageChoice::Directory { path, .. } => self.create(Path::new(path), true),
            ImageChoice::File { path, .. } if path.contains(WHITEOUT) => self.hide(Path::new(path)),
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
            self.ever_other.insert(path.into());
        }
        self.paths
            .extend(path.ancestors().skip(1).map(|parent| (parent.into(), true)));
        self.paths.insert(path.into(), is_directory);
        self.touched.insert(path.into());
        true
    }

    fn hide(&mut self, marker: &Path) -> bool {
        let (parent, name) = (
            marker.parent().unwrap(),
            marker.file_name().unwrap().to_str().unwrap(),
        );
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
        self.ever_other.insert(path.clone());
        self.touched.insert(path);
        true
    }

    /// True if the top layer says nothing yet of `path` or what is in it, and only directories lead to it.
    fn is_free(&self, path: &Path) -> bool {
        // Builders write an entry for each parent. containerd does without only where it never was anything else.
        let needs_parent = path
            .ancestors()
            .skip(1)
            .any(|parent| self.ever_other.contains(parent));
        if needs_parent
            && !path
                .parent()
                .is_some_and(|parent| self.touched.contains(parent))
        {
            return false;
        }
        let is_in_the_way = |parent: &Path| match self.paths.get(parent) {
            Some(is_directory) => !is_directory,
            None => self.touched.contains(parent),
        };
        !self.touched.iter().any(|other| other.starts_with(path))
            && !path.ancestors().skip(1).any(is_in_the_way)
    }
}
