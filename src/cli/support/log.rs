//! Reads an app's log file, even while it grows and is rotated.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use protocol::error::OrAbsent;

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
    fn read_record(&mut self) -> std::io::Result<bool> {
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

fn inode(file: &File) -> Option<u64> {
    Some(file.metadata().ok()?.ino())
}
