//! Reads an app's log, beginning with its rotated files, even while it grows and is rotated.

use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use flate2::read::GzDecoder;
use protocol::error::OrAbsent;

use crate::support::disk;

/// A line that never ends is passed on in pieces of this size.
const MAX_LINE: usize = 1 << 20;

/// One line of an app's output, joined from one or more records of the log.
pub struct Line {
    /// The time of the first record. It is RFC 3339 in UTC with nine digits, so it sorts as text.
    pub time: String,
    pub is_stderr: bool,
    /// The line's bytes, with its newline if it had one.
    pub text: Vec<u8>,
}

/// Reads the lines of one log in order.
pub struct Reader {
    path: String,
    /// The rotated files that are still to be read, oldest first. It is `None` before the first read.
    rotated: Option<VecDeque<Box<dyn BufRead>>>,
    file: Option<BufReader<File>>,
    /// The part of the next record that has been read so far.
    record: Vec<u8>,
    /// For each stream, the parts of a line whose end has not come.
    unfinished: [Option<Line>; 2],
}

impl Reader {
    /// Returns a reader that starts at the beginning of the log. The file need not exist yet.
    pub fn new(path: &str) -> Self {
        Self {
            path: path.into(),
            rotated: None,
            file: None,
            record: Vec::new(),
            unfinished: [None, None],
        }
    }

    /// Returns the next line, or `None` if there is no more for now. Once the app `has_ended`, a
    /// last line needs no newline.
    pub fn next(&mut self, has_ended: bool) -> Result<Option<Line>> {
        while self
            .read_record()
            .with_context(|| format!("read {}", self.path))?
        {
            let record = std::mem::take(&mut self.record);
            if let Some(line) = self.add_record(&record) {
                return Ok(Some(line));
            }
        }

        if has_ended {
            Ok(self.unfinished.iter_mut().find_map(Option::take))
        } else {
            Ok(None)
        }
    }

    /// Adds a record to its stream's line, and returns that line if it is now complete. A malformed
    /// record is skipped.
    fn add_record(&mut self, record: &[u8]) -> Option<Line> {
        let fields: Vec<_> = record.splitn(4, |byte| *byte == b' ').collect();
        let [time, stream, tag, payload] = fields[..] else {
            return None;
        };
        let is_stderr = stream == b"stderr";
        let is_partial = tag == b"P";

        // The newline of a partial record is the log's, and not the app's.
        let text = if is_partial {
            &payload[..payload.len() - 1]
        } else {
            payload
        };

        let unfinished = &mut self.unfinished[usize::from(is_stderr)];
        let line = unfinished.get_or_insert_with(|| Line {
            time: String::from_utf8_lossy(time).into(),
            is_stderr,
            text: Vec::new(),
        });
        line.text.extend_from_slice(text);

        if is_partial && line.text.len() < MAX_LINE {
            return None;
        }
        unfinished.take()
    }

    /// Reads more of `self.record`, and returns whether it is complete.
    fn read_record(&mut self) -> Result<bool> {
        if self.rotated.is_none() {
            self.rotated = Some(self.open_all()?);
        }
        while let Some(rotated) = &mut self.rotated
            && let Some(file) = rotated.front_mut()
        {
            if let Err(error) = file.read_until(b'\n', &mut self.record) {
                super::note(&format!(
                    "skipped the rest of a rotated file of {}: {error}",
                    self.path
                ));
            } else if self.record.ends_with(b"\n") {
                return Ok(true);
            }
            self.record.clear();
            rotated.pop_front();
        }
        Ok(self.read_current_record()?)
    }

    /// Opens the current file, and returns the rotated ones. They are all opened now, because
    /// kubelet may compress or delete them at any time.
    fn open_all(&mut self) -> Result<VecDeque<Box<dyn BufRead>>> {
        self.file = File::open(&self.path).or_absent()?.map(BufReader::new);
        let mut names = rotated_names(Path::new(&self.path))?;

        // During a rotation, the supervisor still writes to the file that has just been renamed.
        if self.file.is_none()
            && let Some(last) = names.last()
            && let Some(file) = File::open(last).or_absent()?
        {
            self.file = Some(BufReader::new(file));
            names.pop_last();
        }

        let mut files: VecDeque<Box<dyn BufRead>> = VecDeque::new();
        for name in names {
            if let Some(file) = File::open(&name).or_absent()? {
                if !self.is_reading(&file) {
                    files.push_back(Box::new(BufReader::new(file)));
                }
            } else if let Some(file) = File::open(name + ".gz").or_absent()? {
                files.push_back(Box::new(BufReader::new(GzDecoder::new(file))));
            }
        }
        Ok(files)
    }

    fn read_current_record(&mut self) -> std::io::Result<bool> {
        loop {
            let is_at_end = match &mut self.file {
                Some(file) => file.fill_buf()?.is_empty(),
                None => true,
            };

            // Look for a new file before the last read of the old one, because the supervisor
            // writes to the old file until it has made the new one.
            let newest = if is_at_end {
                File::open(&self.path).or_absent()?
            } else {
                None
            };

            if let Some(file) = &mut self.file {
                file.read_until(b'\n', &mut self.record)?;
            }
            if self.record.ends_with(b"\n") {
                return Ok(true);
            }

            match newest {
                Some(file) if !self.is_reading(&file) => self.file = Some(BufReader::new(file)),
                _ => return Ok(false),
            }
        }
    }

    fn is_reading(&self, file: &File) -> bool {
        inode(file) == self.file.as_ref().and_then(|own| inode(own.get_ref()))
    }
}

/// Returns the paths of a log's rotated files, without any `.gz`. kubelet adds the time to the name,
/// as in `0.log.20260131-120000`.
fn rotated_names(log: &Path) -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    let Some(dir) = log.parent() else {
        return Ok(names);
    };
    let prefix = format!("{}.", disk::to_text(log));
    for path in disk::list(dir)? {
        let path = disk::to_text(&path);
        let name = path.strip_suffix(".gz").unwrap_or(&path);
        if let Some(time) = name.strip_prefix(&prefix)
            && time
                .bytes()
                .all(|byte| byte.is_ascii_digit() || byte == b'-')
        {
            names.insert(name.to_owned());
        }
    }
    Ok(names)
}

fn inode(file: &File) -> Option<u64> {
    Some(file.metadata().ok()?.ino())
}
