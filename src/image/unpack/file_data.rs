//! Writes a file's data, and has the disk work on it while the unpacking goes on.

use std::fs::File;
use std::io::{self, BufRead};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use linux::sys::file::{begin_write_back, write_back};

use super::sparse::Extent;

/// A smaller file is left to the layer's sync, which writes many such files in one request.
const WRITE_BACK_FROM: u64 = 128 << 10;
/// A large file waits for the disk after this many bytes, so that it cannot fill the disk's queue or
/// the node's allowance of dirty pages.
const WRITE_BACK_EVERY: u64 = 16 << 20;

/// Copies each extent from `data` to its place in `file`, which gets the length `size`.
pub fn write_data(
    file: &File,
    data: &mut dyn BufRead,
    size: u64,
    extents: &[Extent],
) -> io::Result<()> {
    let mut unsent = 0;
    for &(start, length) in extents {
        let end = start + length;
        let mut offset = start;
        while offset < end {
            let written = write_next(file, data, offset, end)?;
            offset += written;
            unsent += written;
            if unsent >= WRITE_BACK_EVERY {
                write_back(file.as_fd())?;
                unsent = 0;
            }
        }
    }
    if unsent >= WRITE_BACK_FROM {
        begin_write_back(file.as_fd())?;
    }

    // A sparse file may end in a hole.
    if extents != [(0, size)] {
        file.set_len(size)?;
    }
    Ok(())
}

/// Writes what `data` has ready at `offset`, but not beyond `end`. Returns how much that was.
fn write_next(file: &File, data: &mut dyn BufRead, offset: u64, end: u64) -> io::Result<u64> {
    let ready = data.fill_buf()?;
    if ready.is_empty() {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let wanted = usize::try_from(end - offset).unwrap_or(usize::MAX);
    let length = wanted.min(ready.len());
    file.write_all_at(&ready[..length], offset)?;
    data.consume(length);
    Ok(length as u64)
}
