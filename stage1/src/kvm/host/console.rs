//! Collects the guest's console, and the messages of QEMU and the file server.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result};

const KEPT_BYTES: usize = 8 << 10;
const SHOWN_LINES: usize = 12;
/// The largest size of a transcript, so that a guest cannot fill the host's disk.
const MAX_SAVED: usize = 256 << 20;

/// The reading end of the console. It keeps the latest output for error messages.
pub struct Console {
    socket: UnixStream,
    tail: Vec<u8>,
    /// The file that the console is saved in, and how many more bytes it may take.
    transcript: Option<(File, usize)>,
}

impl Console {
    /// Returns the console, and the socket that writes to it.
    pub fn open(save_as: Option<&Path>) -> Result<(Self, UnixStream)> {
        let (socket, writing) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;

        let mut transcript = None;
        if let Some(path) = save_as {
            let file =
                create_transcript(path).with_context(|| format!("create {}", path.display()))?;
            let saved = usize::try_from(file.metadata()?.len()).unwrap_or(usize::MAX);
            transcript = Some((file, MAX_SAVED.saturating_sub(saved)));
        }

        let console = Self {
            socket,
            tail: Vec::new(),
            transcript,
        };
        Ok((console, writing))
    }

    /// Reads once from the console. Returns false if there was nothing to read.
    pub fn read(&mut self, scratch: &mut [u8]) -> bool {
        let Ok(length @ 1..) = self.socket.read(scratch) else {
            return false;
        };
        self.tail.extend_from_slice(&scratch[..length]);
        self.tail
            .drain(..self.tail.len().saturating_sub(KEPT_BYTES));
        if let Some((file, room)) = &mut self.transcript {
            // A failure is ignored, since the pod matters more than its transcript.
            let _ = file.write_all(&scratch[..length.min(*room)]);
            *room = room.saturating_sub(length);
        }
        true
    }

    /// Describes the end of the console, for an error message. A kernel panic's own line is
    /// included, however long the trace after it is.
    pub fn last_lines(&mut self) -> String {
        for _ in 0..1000 {
            if !self.read(&mut [0; 4096]) {
                break;
            }
        }

        let text = String::from_utf8_lossy(&self.tail).replace(
            |character: char| character.is_control() && character != '\n',
            "",
        );
        let lines: Vec<_> = text
            .lines()
            .filter(|line| !line.trim().is_empty())
            .collect();
        let (earlier, last) = lines.split_at(lines.len().saturating_sub(SHOWN_LINES));

        let mut shown = Vec::new();
        if let Some(panic) = earlier
            .iter()
            .rposition(|line| line.contains("Kernel panic"))
        {
            shown.extend_from_slice(&earlier[panic.saturating_sub(1)..=panic]);
        }
        shown.extend_from_slice(last);

        if shown.is_empty() {
            "its console is empty".into()
        } else {
            format!("its console ends:\n{}", shown.join("\n"))
        }
    }
}

/// A pod that is started again keeps its ID, and so adds to its earlier transcript.
fn create_transcript(path: &Path) -> io::Result<File> {
    if let Some(dir) = path.parent() {
        std::fs::create_dir_all(dir)?;
    }
    File::options()
        .append(true)
        .create(true)
        .custom_flags(libc::O_NOFOLLOW)
        .mode(0o600)
        .open(path)
}

impl AsFd for Console {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
