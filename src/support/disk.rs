//! Records: small files that are either the old version or the new one after a power cut, never a mixture.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use protocol::error::OrAbsent;
use serde::Serialize;

const PRIVATE: u32 = 0o700;

/// Durable on return. The caller keeps two writers of one path apart.
pub fn save(path: &Path, record: &impl Serialize) -> Result<()> {
    save_bytes(path, &serde_json::to_vec(record)?)
}

pub fn save_bytes(path: &Path, content: &[u8]) -> Result<()> {
    let draft = path.with_extension("new");
    let write = || -> io::Result<()> {
        let mut file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(&draft)?;
        file.write_all(content)?;
        file.sync_data()?;
        fs::rename(&draft, path)?;
        sync_parent(path)
    };
    write()
        .inspect_err(|_| drop(fs::remove_file(&draft)))
        .with_context(|| format!("write {}", path.display()))
}

/// Makes the name `path` durable.
pub fn sync_parent(path: &Path) -> io::Result<()> {
    path.parent()
        .map_or(Ok(()), |parent| File::open(parent)?.sync_all())
}

pub fn remove_file(path: &Path) -> Result<()> {
    fs::remove_file(path)
        .or_absent()
        .map(drop)
        .with_context(|| format!("remove {}", path.display()))
}

/// Creates the directory, or corrects its mode: the host's users must not reach set-ID files or pods' data.
pub fn private_dir(path: &Path) -> Result<()> {
    let parents = path.parent().map_or(Ok(()), fs::create_dir_all);
    let made = parents.and_then(|()| DirBuilder::new().recursive(true).mode(PRIVATE).create(path));
    made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(PRIVATE)))
        .with_context(|| format!("create {}", path.display()))
}

/// Sorted, and empty if the directory does not exist.
pub fn list(dir: &Path) -> Result<Vec<PathBuf>> {
    let read = || -> io::Result<Vec<_>> {
        fs::read_dir(dir)
            .or_absent()?
            .into_iter()
            .flatten()
            .map(|it| Ok(it?.path()))
            .collect()
    };
    let mut paths = read().with_context(|| format!("list {}", dir.display()))?;
    paths.sort();
    Ok(paths)
}

/// The last part of a path that we named, and so is text.
pub fn name(path: &Path) -> &str {
    path.file_name()
        .and_then(|name| name.to_str())
        .unwrap_or_default()
}

/// For the stage1 protocol and JSON, which carry paths as text. The daemon's directories are checked at its start.
pub fn to_text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

/// Moves what cannot be read to where an admin can look at it, and says so.
pub fn set_aside(path: &Path, damaged_dir: &Path, why: &anyhow::Error) {
    let target = damaged_dir.join(format!("{}-{}", protocol::now(), name(path)));
    match fs::rename(path, &target) {
        Ok(()) => tracing::error!("{why:#}; moved it to {}", target.display()),
        Err(cause) => tracing::error!("{why:#}; left it in place: {cause}"),
    }
}
