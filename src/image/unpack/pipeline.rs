//! Decompresses a blob on one thread and hashes the result on a second, while the caller writes it
//! on a third.
//!
//! A few buffers go round the three, so nothing is copied between them and the memory is bounded.

use std::io::{self, BufRead, Read};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{Builder, JoinHandle};

use anyhow::{Context, Result};

use super::{Expected, decompress};
use crate::image::Digest;
use crate::image::digest::{Check, Verifying};

const BUFFERS: usize = 4;
const BUFFER_SIZE: usize = 128 << 10;

/// A buffer, of which the first `length` bytes are filled.
#[derive(Default)]
struct Chunk {
    buffer: Vec<u8>,
    length: usize,
}

/// The plain content of a blob. Dropping it stops the decompression.
pub struct Pipeline {
    hashed: Receiver<io::Result<Chunk>>,
    emptied: Sender<Vec<u8>>,
    current: Chunk,
    /// How much of `current` has been read.
    position: usize,
}

/// The two threads, each of which ends with the check of one digest.
pub struct Checks {
    /// This thread reads the blob to its end, even if the decompression has stopped.
    pub blob: Stage,
    /// This thread's result counts only if the [`Pipeline`] was read to its end.
    pub archive: Stage,
}

/// One thread of the pipeline.
pub struct Stage(JoinHandle<Result<()>>);

impl Stage {
    fn start(work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<Self> {
        Ok(Self(Builder::new().spawn(work).context("start a thread")?))
    }

    /// Waits for the thread, and returns its result.
    pub fn wait(self) -> Result<()> {
        self.0.join().ok().context("a thread panicked")?
    }
}

impl Pipeline {
    /// Starts to read `blob`.
    pub fn start(
        mut blob: impl Read + Send + 'static,
        expected: &Expected,
    ) -> Result<(Self, Checks)> {
        let (emptied, empty) = channel();
        let (filled, unhashed) = channel();
        let (forward, hashed) = channel();
        for _ in 0..BUFFERS {
            emptied.send(vec![0; BUFFER_SIZE])?;
        }

        let blob_digest = expected.blob_digest.clone();
        let blob = Stage::start(move || {
            let Some(digest) = blob_digest else {
                fill_buffers(&mut blob, &empty, filled);
                return Ok(());
            };
            let mut blob = Verifying::new(blob, &digest);
            fill_buffers(&mut blob, &empty, filled);
            blob.finish()
        })?;
        let diff_id = expected.diff_id.clone();
        let archive = Stage::start(move || hash_chunks(&diff_id, unhashed, &forward))?;

        let pipeline = Self {
            hashed,
            emptied,
            current: Chunk::default(),
            position: 0,
        };
        Ok((pipeline, Checks { blob, archive }))
    }
}

/// Decompresses `blob` into each buffer that comes back, until it ends or the reader has gone.
fn fill_buffers(blob: impl Read, empty: &Receiver<Vec<u8>>, filled: Sender<io::Result<Chunk>>) {
    let outcome = decompress(blob).and_then(|mut plain| {
        for buffer in empty {
            let chunk = fill(&mut plain, buffer)?;
            if chunk.length == 0 || filled.send(Ok(chunk)).is_err() {
                break;
            }
        }
        Ok(())
    });
    if let Err(error) = outcome {
        // zstd gives damaged data no kind of its own.
        let _ = filled.send(Err(io::Error::new(io::ErrorKind::InvalidData, error)));
    }
}

fn fill(plain: &mut impl Read, mut buffer: Vec<u8>) -> io::Result<Chunk> {
    let mut length = 0;
    while length < buffer.len() {
        match plain.read(&mut buffer[length..])? {
            0 => break,
            more => length += more,
        }
    }
    Ok(Chunk { buffer, length })
}

fn hash_chunks(
    diff_id: &Digest,
    unhashed: Receiver<io::Result<Chunk>>,
    forward: &Sender<io::Result<Chunk>>,
) -> Result<()> {
    let mut check = Check::new(diff_id);
    for chunk in unhashed {
        if let Ok(chunk) = &chunk {
            check.add(&chunk.buffer[..chunk.length]);
        }
        if forward.send(chunk).is_err() {
            break;
        }
    }
    check.finish()
}

impl BufRead for Pipeline {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.position == self.current.length {
            let used = std::mem::take(&mut self.current);
            self.position = 0;
            if used.length > 0 {
                // The first thread has ended if the rest of the blob fitted in the other buffers.
                let _ = self.emptied.send(used.buffer);
            }
            if let Ok(chunk) = self.hashed.recv() {
                self.current = chunk?;
            }
        }
        Ok(&self.current.buffer[self.position..self.current.length])
    }

    fn consume(&mut self, length: usize) {
        self.position += length;
    }
}

impl Read for Pipeline {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(buffer)?;
        self.consume(length);
        Ok(length)
    }
}
