//! Keeps the output that attached clients have yet to be sent.
//!
//! All clients of an app share one copy, and each knows its own position in it. A position counts
//! bytes from the time that the backlog was created.

use std::collections::VecDeque;
use std::ops::Range;

use crate::engine::Stream;

/// Output is added to the last chunk while that is shorter than this, so that an app that writes
/// single bytes does not cost a chunk for each.
const MIN_CHUNK: usize = 4 << 10;
/// Roughly what a chunk costs in the queue and in the allocator, besides its bytes.
const CHUNK_OVERHEAD: usize = 128;

/// One app's recent output, from both of its streams, in the order in which it was read.
#[derive(Default)]
pub struct Backlog {
    chunks: VecDeque<Chunk>,
    /// The position of the next byte to be added.
    end: u64,
    size: usize,
}

struct Chunk {
    stream: Stream,
    bytes: Vec<u8>,
    /// The position after its last byte.
    end: u64,
}

impl Chunk {
    fn size(&self) -> usize {
        self.bytes.capacity() + CHUNK_OVERHEAD
    }
}

impl Backlog {
    /// Adds `output`, and returns its positions.
    pub fn add(&mut self, stream: Stream, output: &[u8]) -> Range<u64> {
        let start = self.end;
        self.end += output.len() as u64;

        match self.chunks.back_mut() {
            Some(last) if last.stream == stream && last.bytes.len() < MIN_CHUNK => {
                self.size -= last.size();
                last.bytes.extend_from_slice(output);
                last.end = self.end;
                self.size += last.size();
            }
            _ => {
                let chunk = Chunk {
                    stream,
                    bytes: output.to_vec(),
                    end: self.end,
                };
                self.size += chunk.size();
                self.chunks.push_back(chunk);
            }
        }
        start..self.end
    }

    /// Returns at most `max_length` bytes from the start of `positions`, all of one stream. Returns
    /// `None` if there are none.
    pub fn get(&self, positions: &Range<u64>, max_length: usize) -> Option<(Stream, &[u8])> {
        if positions.is_empty() {
            return None;
        }
        let index = self
            .chunks
            .partition_point(|chunk| chunk.end <= positions.start);
        let chunk = self.chunks.get(index)?;

        let left_in_chunk = usize::try_from(chunk.end - positions.start).ok()?;
        let wanted = usize::try_from(positions.end - positions.start).ok()?;
        let offset = chunk.bytes.len().checked_sub(left_in_chunk)?;
        let length = left_in_chunk.min(wanted).min(max_length);
        Some((chunk.stream, &chunk.bytes[offset..offset + length]))
    }

    /// Frees the chunks that end at or before `position`.
    pub fn drop_before(&mut self, position: u64) {
        while let Some(first) = self.chunks.front()
            && first.end <= position
        {
            self.size -= first.size();
            self.chunks.pop_front();
        }
    }

    /// Returns roughly how many bytes of memory the backlog takes.
    pub fn size(&self) -> usize {
        self.size
    }
}
