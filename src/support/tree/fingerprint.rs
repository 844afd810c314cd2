//! Computes a checksum of a tree, by which damage to it is noticed later.
//!
//! It is the sum of a number for each entry. The upper half of that is the CRC of the entry's
//! metadata, and the lower half is the CRC of its content.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::mpsc::{Receiver, SyncSender, TrySendError, sync_channel};

use anyhow::{Context, Result};
use linux::inode;
use rustix::fs::{FileType, SeekFrom, Stat, readlinkat, seek};
use rustix::io::Errno;

use super::{HardLinks, Usage, is_dir, walk_path};

/// The length of a read. The checksum depends on it.
const WINDOW: usize = 128 << 10;
/// How many open files may wait for the second thread.
const QUEUE_LENGTH: usize = 16;

/// A regular file, and its size.
type Content = (File, i64);

/// Returns a checksum of the names, modes, owners and contents at and below `path`. It does not
/// depend on the order in which they are listed.
pub fn fingerprint(path: &Path) -> Result<u64> {
    let (_, sum) = measure_and_fingerprint(path)?;
    Ok(sum)
}

/// Returns the space that a tree takes, in which hard links count once, and its [`fingerprint`]. It
/// is for a tree that nobody is changing. For any other, see [`measure`](super::measure).
pub fn measure_and_fingerprint(path: &Path) -> Result<(Usage, u64)> {
    let on_two_threads = std::thread::scope(|scope| {
        let (queue, queued) = sync_channel(QUEUE_LENGTH);
        let reader = std::thread::Builder::new().spawn_scoped(scope, || sum_of_queue(queued))?;
        let (usage, own_sum) = walk_and_sum(path, queue)?;
        let readers_sum = reader.join().ok().context("a thread has panicked")??;
        anyhow::Ok((usage, own_sum.wrapping_add(readers_sum)))
    });
    on_two_threads.with_context(|| format!("read {}", path.display()))
}

/// Walks the tree. It leaves files to the second thread, and reads those that do not fit the queue.
fn walk_and_sum(path: &Path, queue: SyncSender<Content>) -> io::Result<(Usage, u64)> {
    let mut usage = Usage::default();
    let mut sum = 0_u64;
    let mut buffer = vec![0; WINDOW];
    let mut hard_links = HardLinks::default();
    walk_path(path, |dir, name, stat| {
        sum = sum.wrapping_add(crc_of_metadata(dir, name, stat)? << 32);
        if !is_dir(stat) && !hard_links.is_first_visit(stat) {
            return Ok(());
        }
        usage.add_file(stat);
        if !FileType::from_raw_mode(stat.st_mode).is_file() {
            return Ok(());
        }

        if let Err(TrySendError::Full(content) | TrySendError::Disconnected(content)) =
            queue.try_send((inode::open_file(dir, name)?, stat.st_size))
        {
            sum = sum.wrapping_add(crc_of_content(content, &mut buffer)?);
        }
        Ok(())
    })?;
    Ok((usage, sum))
}

fn sum_of_queue(queued: Receiver<Content>) -> io::Result<u64> {
    let mut sum = 0_u64;
    let mut buffer = vec![0; WINDOW];
    for content in queued {
        sum = sum.wrapping_add(crc_of_content(content, &mut buffer)?);
    }
    Ok(sum)
}

fn crc_of_metadata(dir: &OwnedFd, name: &OsStr, stat: &Stat) -> io::Result<u64> {
    let mut crc = flate2::Crc::new();
    crc.update(name.as_bytes());
    let mode_and_owner = [stat.st_mode, stat.st_uid, stat.st_gid].map(u32::to_le_bytes);
    crc.update(mode_and_owner.as_flattened());
    if FileType::from_raw_mode(stat.st_mode).is_symlink() {
        crc.update(readlinkat(dir, name, Vec::new())?.as_bytes());
    }
    Ok(crc.sum().into())
}

fn crc_of_content((file, size): Content, buffer: &mut [u8]) -> io::Result<u64> {
    let mut crc = flate2::Crc::new();
    crc.update(&size.to_le_bytes());
    checksum(&file, buffer, &mut crc)?;
    Ok(crc.sum().into())
}

/// Adds a file's content to `sum`. Holes are not read, and count the same as written zeros.
fn checksum(file: &File, buffer: &mut [u8], sum: &mut flate2::Crc) -> io::Result<()> {
    let window = buffer.len() as u64;
    let mut offset = 0;
    loop {
        let length = file.read_at(buffer, offset)?;
        if buffer[..length].iter().any(|byte| *byte != 0) {
            sum.update(&offset.to_le_bytes());
            sum.update(&buffer[..length]);
        }
        if length != buffer.len() {
            return Ok(());
        }

        // Skip to the next window that holds data. `NXIO` means that there is none.
        match seek(file, SeekFrom::Data(offset + window)) {
            Ok(next_data) => offset = next_data / window * window,
            Err(Errno::NXIO) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    }
}
