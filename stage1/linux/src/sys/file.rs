//! Starts writing a file's pages to disk, with sync_file_range(2).

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use super::check;

/// Waits for the pages that are being written, and then starts writing the dirty ones. This makes
/// nothing durable.
pub fn write_back(file: BorrowedFd<'_>) -> io::Result<()> {
    let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WRITE;
    // SAFETY: the call takes integers and touches no memory.
    check(unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, flags) })?;
    Ok(())
}

/// Starts writing the dirty pages, and waits for none of them.
pub fn begin_write_back(file: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: the call takes integers and touches no memory.
    check(unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) })?;
    Ok(())
}
