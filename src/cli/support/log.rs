//! Reading an app's log file, also while it grows and is rotated.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use protocol::error::OrAbsent;

/// A line that never ends is passed on in pieces of this size.
const MAX_LINE: usize = 1 << 20;

pub struct Line {
    /// RFC 3339 in UTC with nine digits, which sorts as text.
    pub time: String,
    pub is_stderr: bool,
    /// With its newline, if it had one.
    pub text: Vec<u8>,
}

pub struct Reader {
    path: String,
    file: Option<BufReader<File>>,
    record: Vec<u8>,
    /// For each stream, the parts of a line whose end has not come.
    unfinished: [Option<Line>; 2],
}

impl Reader {
    pub fn new(path: &str) -> Self {
        Self {
            path: path.into(),
            file: None,
            record: Vec::new(),
            unfinished: [None, None],
        }
    }

    /// `None` if there is no more for now. Once the app `has_ended`, a last line needs no newline.
    pub fn next(&mut self, has_ended: bool) -> Result<Option<Line>> {
        while self
            .read_record()
            .with_context(|| format!("read {}", self.path))?
        {
            let record = std::mem::take(&mut self.record);
            let [time, stream, tag, payload] =
                record.splitn(4, |byte| *byte == b' ').collect::<Vec<_>>()[..]
            else {
                continue;
            };
            let is_stderr = stream == b"stderr";
            let slot = &mut self.unfinished[usize::from(is_stderr)];
            let line = slot.get_or_insert_with(|| Line {
                time: String::from_utf8_lossy(time).into(),
                is_stderr,
                text: Vec::new(),
            });
            line.text
                .extend_from_slice(&payload[..payload.len() - usize::from(tag == b"P")]);
            if tag != b"P" || line.text.len() >= MAX_LINE {
                return Ok(slot.take());
            }
        }
        Ok(self
            .unfinished
            .iter_mut()
            .filter(|_| has_ended)
            .find_map(Option::take))
    }

    fn read_record(&mut self) -> std::io::Result<bool> {
        loop {
            // Looked at first: the supervisor writes to the old file until it has made the new one.
            let at_end = self
                .file
                .as_mut()
                .map(|file| file.fill_buf().map(<[u8]>::is_empty))
                .transpose()?
                .unwrap_or(true);
            let named = at_end
                .then(|| File::open(&self.path).or_absent())
                .transpose()?
                .flatten();
            if let Some(file) = &mut self.file {
                file.read_until(b'\n', &mut self.record)?;
            }
            let inode = |file: &File| file.metadata().map(|metadata| metadata.ino()).ok();
            match named {
                _ if self.record.ends_with(b"\n") => return Ok(true),
                Some(new)
                    if inode(&new) != self.file.as_ref().and_then(|old| inode(old.get_ref())) =>
                {
                    self.file = Some(BufReader::new(new))
                }
                _ => return Ok(false),
            }
        }
    }
}
