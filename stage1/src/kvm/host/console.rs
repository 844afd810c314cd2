//! The guest's console, and what QEMU and the file server have to say.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result};

const KEPT_BYTES: usize = 8 << 10;
const SHOWN_LINES: usize = 12;
/// A guest must not fill the host's disk.
const MAX_SAVED: usize = 256 << 20;

pub struct Console {
    socket: UnixStream,
    tail: Vec<u8>,
    /// And how much more it may take.
    saved: Option<(File, usize)>,
}

impl Console {
    /// And the end to write to.
    pub fn open(save_as: Option<&Path>) -> Result<(Self, UnixStream)> {
        let create = |path: &Path| {
            let made = path.parent().map_or(Ok(()), std::fs::create_dir_all);
            made.and_then(|()| {
                File::options()
                    .write(true)
                    .create_new(true)
                    .mode(0o600)
                    .open(path)
            })
            .with_context(|| format!("create {}", path.display()))
        };
        let (socket, writing) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        Ok((
            Self {
                socket,
                tail: Vec::new(),
                saved: save_as
                    .map(create)
                    .transpose()?
                    .map(|file| (file, MAX_SAVED)),
            },
            writing,
        ))
    }

    /// False if there was nothing.
    pub fn read(&mut self, scratch: &mut [u8]) -> bool {
        let Ok(length @ 1..) = self.socket.read(scratch) else {
            return false;
        };
        self.tail.extend_from_slice(&scratch[..length]);
        self.tail
            .drain(..self.tail.len().saturating_sub(KEPT_BYTES));
        if let Some((file, room)) = &mut self.saved {
            // The pod matters more than its transcript.
            let _ = file.write_all(&scratch[..length.min(*room)]);
            *room = room.saturating_sub(length);
        }
        true
    }

    /// For an error. A panic's own line is kept, however long the trace after it.
    pub fn last_lines(&mut self) -> String {
        (0..1000)
            .take_while(|_| self.read(&mut [0; 4096]))
            .for_each(drop);
        let text = String::from_utf8_lossy(&self.tail)
            .replace(|it: char| it.is_control() && it != '\n', "");
        let lines: Vec<_> = text
            .lines()
            .filter(|line| !line.trim().is_empty())
            .collect();
        let (earlier, last) = lines.split_at(lines.len().saturating_sub(SHOWN_LINES));
        let panic = earlier
            .iter()
            .rposition(|line| line.contains("Kernel panic"))
            .map(|at| &earlier[at.saturating_sub(1)..=at]);
        match [panic.unwrap_or_default(), last].concat().join("\n") {
            lines if lines.is_empty() => "its console is empty".into(),
            lines => format!("its console ends:\n{lines}"),
        }
    }
}

impl AsFd for Console {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
