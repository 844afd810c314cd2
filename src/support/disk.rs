//! Helpers for the daemon's own files. After a power cut, a saved file is either the old version or
//! the new one, never a mixture.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::str::Utf8Error;
use std::string::FromUtf8Error;

use anyhow::{Context, Result};
use prost::DecodeError;
use protocol::error::OrAbsent;
use rustix::io::Errno;
use serde::Serialize;

const PRIVATE_DIR_MODE: u32 = 0o700;

/// Saves `record` as JSON, in the same way as [`save_bytes`].
pub fn save(path: &Path, record: &impl Serialize) -> Result<()> {
    save_bytes(path, &serde_json::to_vec(record)?)
}

/// Replaces the file at `path` atomically, and makes it durable before returning. The caller must
/// make sure that one path has only one writer at a time.
pub fn save_bytes(path: &Path, content: &[u8]) -> Result<()> {
    let temporary = path.with_extension("new");
    let outcome = write_and_rename(&temporary, path, content);
    if outcome.is_err() {
        let _ = fs::remove_file(&temporary);
    }
    outcome.with_context(|| format!("write {}", path.display()))
}

fn write_and_rename(temporary: &Path, path: &Path, content: &[u8]) -> io::Result<()> {
    let mut file = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(temporary)?;
    file.write_all(content)?;
    file.sync_data()?;
    fs::rename(temporary, path)?;
    sync_parent(path)
}

/// Syncs the directory that holds `path`, which makes the name durable.
pub fn sync_parent(path: &Path) -> io::Result<()> {
    match path.parent() {
        Some(parent) => File::open(parent)?.sync_all(),
        None => Ok(()),
    }
}

/// Removes a file. It is not an error if the file is already gone.
pub fn remove_file(path: &Path) -> Result<()> {
    fs::remove_file(path)
        .or_absent()
        .with_context(|| format!("remove {}", path.display()))?;
    Ok(())
}

/// Creates a directory that only its owner may enter, or corrects the mode of an existing one. The
/// host's users must not reach set-ID files or pods' data.
pub fn create_private_dir(path: &Path) -> Result<()> {
    let action = || format!("create {}", path.display());
    if let Some(parent) = path.parent() {
        fs::create_dir_all(parent).with_context(action)?;
    }
    DirBuilder::new()
        .recursive(true)
        .mode(PRIVATE_DIR_MODE)
        .create(path)
        .with_context(action)?;
    fs::set_permissions(path, Permissions::from_mode(PRIVATE_DIR_MODE)).with_context(action)
}

/// Returns the sorted paths of a directory's entries, or none if the directory does not exist.
pub fn list(dir: &Path) -> Result<Vec<PathBuf>> {
    let action = || format!("list {}", dir.display());
    let Some(entries) = fs::read_dir(dir).or_absent().with_context(action)? else {
        return Ok(Vec::new());
    };

    let mut paths = Vec::new();
    for entry in entries {
        paths.push(entry.with_context(action)?.path());
    }
    paths.sort();
    Ok(paths)
}

/// Returns the last component of a path, or an empty string if that is not UTF-8. It is meant for
/// paths that we named ourselves, which always are.
pub fn name(path: &Path) -> &str {
    path.file_name()
        .and_then(|name| name.to_str())
        .unwrap_or_default()
}

/// Converts a path for the stage1 protocol or JSON, which carry paths as text. The conversion is
/// lossy, but the daemon checks at its start that its directories are UTF-8.
pub fn to_text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

/// Returns whether `error` says that a record is missing or malformed, so that reading it again
/// cannot help. Any other error, such as `EIO` or `EMFILE`, may pass, and says nothing about the
/// record.
pub fn is_damage(error: &anyhow::Error) -> bool {
    for cause in error.chain() {
        if let Some(cause) = cause.downcast_ref::<io::Error>() {
            return is_damage_kind(cause.kind());
        }
        if let Some(errno) = cause.downcast_ref::<Errno>() {
            return is_damage_kind(errno.kind());
        }
        if let Some(cause) = cause.downcast_ref::<serde_json::Error>() {
            return cause.io_error_kind().is_none_or(is_damage_kind);
        }
        if cause.is::<Utf8Error>() || cause.is::<FromUtf8Error>() || cause.is::<DecodeError>() {
            return true;
        }
    }
    false
}

/// Returns whether `error` is a system call that failed for lack of some resource, or on a device
/// or a server that may recover. Trying again is then likely to help.
pub fn may_pass(error: &anyhow::Error) -> bool {
    const PASSING: [Errno; 8] = [
        Errno::AGAIN,
        Errno::IO,
        Errno::MFILE,
        Errno::NFILE,
        Errno::NOMEM,
        Errno::NOSPC,
        Errno::STALE,
        Errno::TIMEDOUT,
    ];
    for cause in error.chain() {
        let errno = match cause.downcast_ref::<io::Error>() {
            Some(cause) => Errno::from_io_error(cause),
            None => cause.downcast_ref::<Errno>().copied(),
        };
        if let Some(errno) = errno {
            return PASSING.contains(&errno);
        }
    }
    false
}

fn is_damage_kind(kind: io::ErrorKind) -> bool {
    use io::ErrorKind::{InvalidData, IsADirectory, NotADirectory, NotFound};
    matches!(kind, NotFound | NotADirectory | IsADirectory | InvalidData)
}

/// Marks an error as damage for [`is_damage`], and keeps its text. It is for a record that was read
/// whole and then failed a check.
pub fn malformed(error: anyhow::Error) -> anyhow::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("{error:#}")).into()
}

/// Moves something that is damaged into `damaged_dir`, where an admin can look at it, and logs
/// the reason.
pub fn set_aside(path: &Path, damaged_dir: &Path, why: &anyhow::Error) {
    let target = damaged_dir.join(format!("{}-{}", protocol::now(), name(path)));
    let why = super::text::printable(&format!("{why:#}"));
    match fs::rename(path, &target) {
        Ok(()) => tracing::error!("{why}; moved it to {}", target.display()),
        Err(cause) => tracing::error!("{why}; left it in place: {cause}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::text;

    #[test]
    fn a_missing_or_malformed_record_is_damage() {
        let scratch = tempfile::tempdir().unwrap();
        fs::write(scratch.path().join("cut"), "{").unwrap();
        fs::write(scratch.path().join("binary"), [0xff]).unwrap();
        fs::create_dir(scratch.path().join("dir")).unwrap();
        for name in ["absent", "cut", "binary", "dir", "cut/below"] {
            let error = text::read_json::<u8>(&scratch.path().join(name)).unwrap_err();
            assert!(is_damage(&error), "{error:#}");
        }
        assert!(is_damage(&malformed(anyhow::anyhow!("a wrong ID"))));
    }

    #[test]
    fn an_error_that_may_pass_is_not_damage() {
        for errno in [Errno::IO, Errno::MFILE, Errno::NOMEM, Errno::ACCESS] {
            assert!(!is_damage(&anyhow::Error::new(errno).context("read")));
            let error = anyhow::Error::new(io::Error::from(errno));
            assert!(!is_damage(&error.context("read")));
            assert!(!is_damage(&serde_json::Error::io(errno.into()).into()));
        }
        assert!(!is_damage(&anyhow::anyhow!("a thread panicked")));
    }
}
