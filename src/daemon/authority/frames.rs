//! Finds the header blocks among the HTTP/2 frames that a client sends (RFC 9113). Other frames
//! pass unchanged.

use std::io;

use bytes::{Buf, BufMut, BytesMut};

use super::fields::Fields;

/// The size of the fixed text that a connection begins with.
const PREFACE_SIZE: usize = 24;
const FRAME_HEADER_SIZE: usize = 9;
/// Every HTTP/2 server takes a frame of this size.
const SAFE_FRAME_SIZE: usize = 16 << 10;
/// The limit on a header block, which is far more than `h2` accepts.
const MAX_BLOCK_SIZE: usize = 256 << 10;

// Kinds of frames.
const HEADERS: u8 = 0x1;
const CONTINUATION: u8 = 0x9;

// Their flags.
const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;
const PRIORITY_SIZE: usize = 5;

/// Takes a client's bytes, cut anywhere, and gives the bytes for the server.
pub struct Frames {
    input: BytesMut,
    output: BytesMut,
    /// How many of the next bytes pass unchanged. They are the rest of the preface, or of a frame
    /// that has no headers.
    to_pass_on: usize,
    /// A header block whose last frame has not come yet.
    block: Option<Block>,
    fields: Fields,
}

struct Block {
    stream: u32,
    ends_stream: bool,
    bytes: Vec<u8>,
}

struct FrameHeader {
    size: usize,
    kind: u8,
    flags: u8,
    stream: u32,
}

impl Default for Frames {
    fn default() -> Self {
        Self {
            input: BytesMut::new(),
            output: BytesMut::new(),
            to_pass_on: PREFACE_SIZE,
            block: None,
            fields: Fields::default(),
        }
    }
}

impl Frames {
    /// Takes more of the client's bytes. An error means that the client has broken the protocol.
    pub fn push(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.input.extend_from_slice(bytes);
        loop {
            let passed = self.to_pass_on.min(self.input.len());
            self.output.extend_from_slice(&self.input[..passed]);
            self.input.advance(passed);
            self.to_pass_on -= passed;

            let Some(header) = FrameHeader::read(&self.input) else {
                return Ok(());
            };
            if header.kind != HEADERS && self.block.is_none() {
                self.to_pass_on = FRAME_HEADER_SIZE + header.size;
                continue;
            }
            let gathered = self.block.as_ref().map_or(0, |block| block.bytes.len());
            if gathered + header.size > MAX_BLOCK_SIZE {
                return Err(invalid("a call's headers are too long"));
            }
            if self.input.len() < FRAME_HEADER_SIZE + header.size {
                return Ok(());
            }
            self.input.advance(FRAME_HEADER_SIZE);
            let payload = self.input.split_to(header.size);
            self.add_to_block(&header, &payload)?;
        }
    }

    /// Returns whether any bytes are ready for the server.
    pub fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    /// Removes and returns bytes that are ready for the server.
    pub fn take_output(&mut self, at_most: usize) -> BytesMut {
        self.output.split_to(at_most.min(self.output.len()))
    }

    /// Starts or continues a header block, and rewrites it once its last frame has come.
    fn add_to_block(&mut self, header: &FrameHeader, payload: &[u8]) -> io::Result<()> {
        let block = match self.block.take() {
            None => {
                let fields = fields_of(header.flags, payload)
                    .ok_or_else(|| invalid("a HEADERS frame is too short"))?;
                Block {
                    stream: header.stream,
                    ends_stream: header.flags & END_STREAM != 0,
                    bytes: fields.to_vec(),
                }
            }
            Some(mut block) if header.kind == CONTINUATION && header.stream == block.stream => {
                block.bytes.extend_from_slice(payload);
                block
            }
            Some(_) => return Err(invalid("another frame came within a call's headers")),
        };
        if header.flags & END_HEADERS == 0 {
            self.block = Some(block);
            return Ok(());
        }
        let bytes = self
            .fields
            .replace_authority(&block.bytes)
            .ok_or_else(|| invalid("a call's headers are cut short"))?;
        self.write_block(&Block { bytes, ..block });
        Ok(())
    }

    /// Writes a block as a HEADERS frame and as many CONTINUATION frames as it needs.
    fn write_block(&mut self, block: &Block) {
        let mut kind = HEADERS;
        let mut flags = if block.ends_stream { END_STREAM } else { 0 };
        let mut rest = block.bytes.as_slice();
        loop {
            let (payload, later) = rest.split_at(rest.len().min(SAFE_FRAME_SIZE));
            if later.is_empty() {
                flags |= END_HEADERS;
            }
            self.output.put_uint(payload.len() as u64, 3);
            self.output.put_u8(kind);
            self.output.put_u8(flags);
            self.output.put_u32(block.stream);
            self.output.put_slice(payload);
            if later.is_empty() {
                return;
            }

            kind = CONTINUATION;
            flags = 0;
            rest = later;
        }
    }
}

impl FrameHeader {
    /// Returns the header at the start of `input`, or `None` until all of it has come.
    fn read(input: &[u8]) -> Option<Self> {
        let mut bytes = input.get(..FRAME_HEADER_SIZE)?;
        let size = usize::try_from(bytes.get_uint(3)).ok()?;
        Some(Self {
            size,
            kind: bytes.get_u8(),
            flags: bytes.get_u8(),
            stream: bytes.get_u32(),
        })
    }
}

/// Returns the payload of a HEADERS frame without its padding and its priority, which the server
/// would ignore.
fn fields_of(flags: u8, mut payload: &[u8]) -> Option<&[u8]> {
    if flags & PADDED != 0 {
        let (padding, rest) = payload.split_first()?;
        payload = &rest[..rest.len().checked_sub(usize::from(*padding))?];
    }
    if flags & PRIORITY != 0 {
        payload = payload.get(PRIORITY_SIZE..)?;
    }
    Some(payload)
}

fn invalid(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

    fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
        [
            &payload.len().to_be_bytes()[5..],
            &[kind, flags, 0, 0, 0, 1],
            payload,
        ]
        .concat()
    }

    fn rewrite(frames: &[Vec<u8>], piece_size: usize) -> io::Result<Vec<u8>> {
        let mut rewriter = Frames::default();
        for piece in [PREFACE, &frames.concat()].concat().chunks(piece_size) {
            rewriter.push(piece)?;
        }
        Ok(rewriter
            .take_output(usize::MAX)
            .strip_prefix(PREFACE)
            .unwrap()
            .to_vec())
    }

    #[test]
    fn a_block_is_found_however_it_is_cut() {
        let data = frame(0, 0, b"\x41\x02/a");
        let sent = [
            frame(
                HEADERS,
                PADDED | PRIORITY | END_STREAM,
                b"\x02PRIOR\x83\x41\x04/r\0\0",
            ),
            frame(CONTINUATION, END_HEADERS, b"un\x86"),
            data.clone(),
        ];
        let expected = [
            frame(HEADERS, END_STREAM | END_HEADERS, b"\x83\x41\x01x\x86"),
            data,
        ]
        .concat();
        for piece_size in 1..100 {
            assert_eq!(rewrite(&sent, piece_size).unwrap(), expected);
        }
    }

    #[test]
    fn a_block_that_outgrows_its_frame_gets_another() {
        let filler = [0x83; SAFE_FRAME_SIZE - 1];
        let sent = [frame(
            HEADERS,
            END_HEADERS,
            &[&filler[..], b"\x81"].concat(),
        )];
        let expected = [
            frame(HEADERS, 0, &[&filler[..], b"\x01"].concat()),
            frame(CONTINUATION, END_HEADERS, b"\x01x"),
        ];
        assert_eq!(rewrite(&sent, 1000).unwrap(), expected.concat());
    }

    #[test]
    fn broken_headers_end_the_connection() {
        for sent in [
            vec![frame(HEADERS, END_HEADERS | PADDED, b"\x05a")],
            vec![frame(HEADERS, END_HEADERS, b"\x41\x05a")],
            vec![frame(HEADERS, 0, b"\x83"), frame(0, 0, b"")],
            vec![frame(HEADERS, 0, &vec![0x83; MAX_BLOCK_SIZE + 1])],
        ] {
            rewrite(&sent, 1000).unwrap_err();
        }
    }
}
