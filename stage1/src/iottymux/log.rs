//! Writes an app's log file. The file holds whole records only. Records that cannot be written are
//! dropped and counted, and the app goes on.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use linux::cgroup::Cgroup;
use linux::paths;
use linux::sys::file::write_back;
use protocol::Log;
use protocol::error::warn;
use rustix::fs::{Mode, OFlags, openat};

use super::cap::Cap;
use super::reserve::Reserve;

/// How many bytes are logged between write-backs. The file's dirty pages count against the pod's
/// memory, and cgroup v1 does not throttle them, so each window is written back while the next is
/// filled.
const WRITE_BACK_WINDOW: u64 = 2 << 20;

/// An open log. Dropping it reports any loss of records that has not been reported yet.
pub struct LogFile {
    location: Log,
    file: File,
    /// This is `None` unless the file is on a tmpfs.
    reserve: Option<Reserve>,
    /// This is `None` unless the operator has limited the log's rate or size.
    cap: Option<Cap>,
    since_write_back: u64,
    lost_records: usize,
}

impl LogFile {
    /// Opens an app's log for appending.
    pub fn open(location: Log, own_cgroup: &Cgroup) -> Result<Self> {
        let file = open(&location)?;
        Ok(Self {
            reserve: Reserve::for_file(&file, own_cgroup),
            cap: Cap::for_log(&location),
            file,
            location,
            since_write_back: 0,
            lost_records: 0,
        })
    }

    /// Opens the same path again. After an error, the old file stays in use.
    pub fn reopen(&mut self, own_cgroup: &Cgroup) -> Result<()> {
        self.file = open(&self.location)?;
        self.reserve = Reserve::for_file(&self.file, own_cgroup);
        Ok(())
    }

    /// Appends those of the whole `records` that are within the log's limits.
    pub fn append(&mut self, records: &[u8]) {
        let Some(cap) = &mut self.cap else {
            return self.write(records);
        };
        // The length is asked for each time, because the file may be rotated by truncating it.
        let length = self.file.metadata().map_or(0, |metadata| metadata.len());
        let admitted = cap.filter(records, length, Instant::now());
        self.write(&admitted);
    }

    /// Ends the log with the number of records that its limits have dropped last.
    pub fn finish(mut self) {
        if let Some(cap) = self.cap.take() {
            self.write(&cap.finish());
        }
    }

    /// Writes whole records. After an error, the file is cut back to its last whole record.
    fn write(&mut self, records: &[u8]) {
        if records.is_empty() {
            return;
        }
        if let Some(reserve) = &mut self.reserve {
            reserve.prepare_for(records.len());
        }

        let mut unwritten = records;
        let failure = loop {
            match self.file.write(unwritten) {
                Ok(written) if written == unwritten.len() => {
                    return self.after_write(records.len());
                }
                Ok(0) => break io::ErrorKind::WriteZero.into(),
                Ok(written) => unwritten = &unwritten[written..],
                Err(error) => break error,
            }
        };

        let written = &records[..records.len() - unwritten.len()];
        let partial_record = written
            .iter()
            .rev()
            .take_while(|byte| **byte != b'\n')
            .count() as u64;
        if let Ok(metadata) = self.file.metadata() {
            let _ = self
                .file
                .set_len(metadata.len().saturating_sub(partial_record));
        }

        if self.lost_records == 0 {
            warn(&anyhow!(failure).context(format!("write the log {}", self.location.path)));
        }
        self.lost_records += memchr::memchr_iter(b'\n', unwritten).count();
    }

    fn after_write(&mut self, length: usize) {
        self.report_loss();
        self.since_write_back += length as u64;
        if self.since_write_back >= WRITE_BACK_WINDOW {
            self.since_write_back = 0;
            // A failure is ignored, since the write-back is only advice to the kernel.
            let _ = write_back(self.file.as_fd());
        }
    }

    fn report_loss(&mut self) {
        if self.lost_records > 0 {
            warn(&anyhow!(
                "the log {} has lost {} records",
                self.location.path,
                std::mem::take(&mut self.lost_records)
            ));
        }
    }
}

impl Drop for LogFile {
    fn drop(&mut self) {
        self.report_loss();
    }
}

fn open(
    Log {
        directory, path, ..
    }: &Log,
) -> Result<File> {
    open_for_append(directory, path).with_context(|| format!("open the log {directory}/{path}"))
}

/// Opens or creates `path`, which cannot lead out of `directory`.
fn open_for_append(directory: &str, path: &str) -> io::Result<File> {
    std::fs::create_dir_all(directory)?;
    let (parent, name) = paths::ensure_parent(paths::open_dir(directory)?, Path::new(path))?;

    let flags = OFlags::WRONLY
        | OFlags::APPEND
        | OFlags::CREATE
        | OFlags::NOFOLLOW
        | OFlags::NONBLOCK
        | OFlags::CLOEXEC;
    let file = openat(parent, name, flags, Mode::from_raw_mode(0o640))?;
    Ok(file.into())
}
