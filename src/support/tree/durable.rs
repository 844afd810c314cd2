//! Makes a new tree durable, without waiting long for other programs' data.
//!
//! One sync of the whole filesystem is much the fastest way for many files. But it also writes every
//! other dirty page there, and a busy app can have gigabytes of those. So the files are synced one
//! by one for as long as that is the quicker way.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use linux::sys::file::begin_write_back;
use linux::{inode, paths};
use rustix::fs::{FileType, Stat, fsync, syncfs};

use super::{HardLinks, walk_path};

/// The speed of an ordinary disk, in bytes a second.
const DISK_SPEED: f64 = 200e6;
/// The time that a fast disk takes to sync one file.
const TIME_FOR_A_FILE: Duration = Duration::from_micros(250);

/// An early sync is left out while more than this waits for the disks, since it is not all ours.
const MAX_EARLY_BYTES: u64 = 256 << 20;

/// Writes `dir` and everything below it to disk. `opened` is `dir`, as it was opened before the
/// first write.
pub fn make_durable(dir: &Path, opened: &File) -> Result<()> {
    sync_the_quicker_way(dir, opened).with_context(|| format!("sync {}", dir.display()))
}

/// Writes out what there is so far on the filesystem of `dir`, so that [`make_durable`] has less to
/// do. It does nothing beside a busy writer, and leaves errors to that function.
pub fn sync_early(dir: &Path) {
    if unwritten_bytes().is_ok_and(|bytes| bytes < MAX_EARLY_BYTES)
        && let Ok(dir) = File::open(dir)
    {
        let _ = syncfs(dir);
    }
}

fn sync_the_quicker_way(dir: &Path, opened: &File) -> io::Result<()> {
    let time_for_all = Duration::from_secs_f64(unwritten_bytes()? as f64 / DISK_SPEED);
    let deadline = Instant::now() + time_for_all;
    let synced = check_file_count(dir, time_for_all).and_then(|()| sync_each_file(dir, deadline));
    match synced {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(syncfs(opened)?),
        outcome => outcome,
    }
}

/// Fails with `WouldBlock` if there are too many files to sync one by one in that time.
fn check_file_count(top: &Path, mut time: Duration) -> io::Result<()> {
    let mut hard_links = HardLinks::default();
    walk_path(top, |_, _, stat| {
        if hard_links.is_first_visit(stat) {
            time = time
                .checked_sub(TIME_FOR_A_FILE)
                .ok_or(io::ErrorKind::WouldBlock)?;
        }
        Ok(())
    })
}

/// Returns how much of the page cache is waiting for any disk.
fn unwritten_bytes() -> io::Result<u64> {
    let mut kib = 0;
    for line in std::fs::read_to_string("/proc/meminfo")?.lines() {
        if let ["Dirty:" | "Writeback:", amount, ..] = Vec::from_iter(line.split_whitespace())[..] {
            kib += amount.parse().unwrap_or(0);
        }
    }
    Ok(kib << 10)
}

/// Syncs each file and directory. Fails with `WouldBlock` if that lasts beyond `deadline`.
///
/// A link or a device cannot be synced. A journal commits it with its directory, whose attributes
/// were set later.
fn sync_each_file(top: &Path, deadline: Instant) -> io::Result<()> {
    // With all of the data on its way first, a journal needs only one commit.
    for_each_inode(top, |file| begin_write_back(file.as_fd()))?;
    for_each_inode(top, |file| {
        if Instant::now() > deadline {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        Ok(fsync(file)?)
    })
}

/// Opens each regular file and directory once, and calls `action` with it.
fn for_each_inode(top: &Path, action: impl Fn(OwnedFd) -> io::Result<()>) -> io::Result<()> {
    let mut hard_links = HardLinks::default();
    walk_path(
        top,
        |dir: &OwnedFd, name: &OsStr, stat: &Stat| match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => action(paths::open_subdir(dir, name)?),
            FileType::RegularFile if hard_links.is_first_visit(stat) => {
                action(inode::open_file(dir, name)?.into())
            }
            _ => Ok(()),
        },
    )
}
