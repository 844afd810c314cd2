//! Removes a flavour that has been built.

use std::path::Path;

use anyhow::{Result, ensure};

use super::wait_for_other_builds;
use crate::flavour::{Flavours, is_name};
use crate::support::{disk, tree};

/// Returns the names of the flavours whose files are below `root`.
pub fn built_names(root: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for dir in disk::list(&root.join("flavours"))? {
        if dir.is_dir() && is_name(disk::name(&dir)) {
            names.push(disk::name(&dir).to_owned());
        }
    }
    Ok(names)
}

/// Removes a built flavour's manifest, and then its files.
pub fn remove(flavours: &Flavours, root: &Path, name: &str) -> Result<()> {
    ensure!(
        built_names(root)?.iter().any(|built| built == name),
        "`nacelle stage1 build` has made no flavour {name:?}"
    );
    let _lock = wait_for_other_builds(&root.join("flavours"))?;
    disk::remove_file(&flavours.manifest_path(name))?;
    tree::remove(&root.join("flavours").join(name))
}
