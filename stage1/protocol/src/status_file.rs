//! Records an app's start and exit on disk, where they outlive both the supervisor and the daemon.
//!
//! The file is appended to rather than replaced. The start and the exit then land in the block that
//! the daemon has allocated, so they can be recorded on a full disk. A torn line is ignored.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use super::{AppStatus, bundle};
use crate::error::OrAbsent;

/// Appends a status as a line of JSON. The newline comes first, to end any torn line before it.
pub fn append(bundle_dir: &Path, status: &AppStatus) -> io::Result<()> {
    let mut line = vec![b'\n'];
    serde_json::to_writer(&mut line, status)?;
    File::options()
        .append(true)
        .create(true)
        .open(bundle_dir.join(bundle::STATUS))?
        .write_all(&line)
}

/// Returns the last complete status, or `None` if the app never started.
pub fn read(bundle_dir: &Path) -> io::Result<Option<AppStatus>> {
    let text = fs::read(bundle_dir.join(bundle::STATUS))
        .or_absent()?
        .unwrap_or_default();
    Ok(text
        .rsplit(|byte| *byte == b'\n')
        .find_map(|line| serde_json::from_slice(line).ok()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_whole_line_holds() {
        let dir = tempfile::tempdir().unwrap();
        assert_eq!(read(dir.path()).unwrap(), None);

        let running = AppStatus {
            started_at: 1,
            ..AppStatus::default()
        };
        append(dir.path(), &running).unwrap();
        File::options()
            .append(true)
            .open(dir.path().join(bundle::STATUS))
            .unwrap()
            .write_all(b"\n{\"exit_")
            .unwrap();
        assert_eq!(read(dir.path()).unwrap().as_ref(), Some(&running));

        let exited = AppStatus {
            finished_at: 2,
            exit_code: 7,
            ..running
        };
        append(dir.path(), &exited).unwrap();
        assert_eq!(read(dir.path()).unwrap(), Some(exited));
    }
}
