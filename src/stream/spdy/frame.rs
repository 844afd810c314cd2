//! Decodes and encodes SPDY's frames. Every length from the client is checked before it decides an
//! allocation.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use bytes::{Buf, Bytes};
use flate2::{Compress, Compression, Decompress, FlushCompress, FlushDecompress};
use futures_util::FutureExt;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::dictionary;
use crate::stream::channel::Outgoing;

/// The bits that mark a control frame of version 3. The frame's type goes in the low bits.
const CONTROL: u32 = 0x8003_0000;
const SYN_STREAM: u32 = CONTROL | 1;
const SYN_REPLY: u32 = CONTROL | 2;
const RST_STREAM: u32 = CONTROL | 3;
const PING: u32 = CONTROL | 6;
const HEADERS: u32 = CONTROL | 8;
const FIN: u8 = 1;
const REFUSED_STREAM: u32 = 3;
const ID_MASK: u32 = 0x7fff_ffff;

/// The size limit for a control frame, for its headers once inflated, and for each piece in which a
/// data frame is passed on.
const MAX_PIECE: usize = 64 << 10;

/// A frame from the client. `is_last` means that the client sends no more on that stream.
#[derive(Debug, PartialEq)]
pub enum Frame {
    Open {
        id: u32,
        headers: HashMap<String, String>,
        is_last: bool,
    },
    Data {
        id: u32,
        bytes: Bytes,
        is_last: bool,
    },
    Reset(u32),
    Ping(u32),
    /// A control frame that needs no action.
    Other,
}

/// Reads frames from a client. A long data frame is returned in several pieces.
pub struct Decoder<R> {
    reader: R,
    zlib: Decompress,
    /// A data frame that has been read in part, with the length that remains.
    unfinished: Option<Head>,
}

/// The eight bytes that begin every frame.
struct Head {
    /// The type of a control frame, or the stream ID of a data frame.
    kind: u32,
    flags: u8,
    length: usize,
}

impl Head {
    fn parse(bytes: [u8; 8]) -> Result<Self> {
        let [a, b, c, d, flags, e, f, g] = bytes;
        Ok(Self {
            kind: u32::from_be_bytes([a, b, c, d]),
            flags,
            length: u32::from_be_bytes([0, e, f, g]).try_into()?,
        })
    }
}

impl<R: AsyncRead + Unpin> Decoder<R> {
    /// Returns a decoder for a connection on which no frame has been read yet.
    pub fn new(reader: R) -> Self {
        Self {
            reader,
            zlib: Decompress::new(true),
            unfinished: None,
        }
    }

    /// Returns the next frame, or `None` once the connection has ended in any way.
    pub async fn next(&mut self) -> Result<Option<Frame>> {
        let Head {
            kind,
            flags,
            length,
        } = match self.unfinished.take() {
            Some(unfinished) => unfinished,
            None => {
                let mut bytes = [0; 8];
                if self.reader.read_exact(&mut bytes).await.is_err() {
                    return Ok(None);
                }
                Head::parse(bytes)?
            }
        };
        let is_data = kind <= ID_MASK;
        ensure!(
            is_data || length <= MAX_PIECE,
            "a control frame of {length} bytes is too long"
        );

        let mut body = vec![0; length.min(MAX_PIECE)];
        if self.reader.read_exact(&mut body).await.is_err() {
            return Ok(None);
        }
        if !is_data {
            return self.control(kind, flags, &body).map(Some);
        }

        if length > body.len() {
            self.unfinished = Some(Head {
                kind,
                flags,
                length: length - body.len(),
            });
        }
        Ok(Some(Frame::Data {
            id: kind,
            bytes: body.into(),
            is_last: flags & FIN != 0 && self.unfinished.is_none(),
        }))
    }

    fn control(&mut self, kind: u32, flags: u8, mut body: &[u8]) -> Result<Frame> {
        Ok(match kind {
            SYN_STREAM => {
                let id = body.try_get_u32()? & ID_MASK;
                // Skip the associated stream, the priority and the slot.
                let headers = self.headers(body.get(6..).context("it is cut short")?)?;
                Frame::Open {
                    id,
                    headers,
                    is_last: flags & FIN != 0,
                }
            }
            SYN_REPLY | HEADERS => {
                let id = body.try_get_u32()? & ID_MASK;
                // Inflate the headers although they are not used. All blocks form one zlib stream,
                // so none may be skipped.
                self.headers(body)?;
                Frame::Data {
                    id,
                    bytes: Bytes::new(),
                    is_last: flags & FIN != 0,
                }
            }
            RST_STREAM => Frame::Reset(body.try_get_u32()? & ID_MASK),
            PING => Frame::Ping(body.try_get_u32()?),
            _ => Frame::Other,
        })
    }

    /// Decodes a block of headers. Their names are returned in lower case.
    fn headers(&mut self, block: &[u8]) -> Result<HashMap<String, String>> {
        let plain = self.inflate(block)?;
        let mut rest = plain.as_slice();
        let count = rest.try_get_u32()?;

        let mut headers = HashMap::new();
        for _ in 0..count {
            let name = take_text(&mut rest)?.to_ascii_lowercase();
            let value = take_text(&mut rest)?;
            headers.insert(name, value);
        }
        Ok(headers)
    }

    fn inflate(&mut self, block: &[u8]) -> Result<Vec<u8>> {
        let mut plain = Vec::with_capacity(MAX_PIECE);
        let start = self.zlib.total_in();
        if let Err(error) = self
            .zlib
            .decompress_vec(block, &mut plain, FlushDecompress::Sync)
        {
            if error.needs_dictionary().is_none() {
                return Err(error.into());
            }
            self.zlib.set_dictionary(&dictionary::bytes())?;
            let consumed = usize::try_from(self.zlib.total_in() - start)?;
            self.zlib
                .decompress_vec(&block[consumed..], &mut plain, FlushDecompress::Sync)?;
        }
        ensure!(plain.len() < MAX_PIECE, "its headers are too long");
        Ok(plain)
    }
}

/// Takes a string, which is preceded by its length, off the front of `rest`.
fn take_text(rest: &mut &[u8]) -> Result<String> {
    let length = rest.try_get_u32()?.try_into()?;
    let bytes = rest
        .split_off(..length)
        .context("its headers are cut short")?;
    Ok(String::from_utf8_lossy(bytes).into())
}

/// Encodes the frames for one connection, whose headers all share a zlib stream.
pub struct Encoder(Compress);

impl Encoder {
    /// Returns an encoder for a connection on which no frame has been sent yet.
    pub fn new() -> Result<Self> {
        let mut zlib = Compress::new(Compression::none(), true);
        zlib.set_dictionary(&dictionary::bytes())?;
        Ok(Self(zlib))
    }

    /// Returns the frame for a message. [`Outgoing::Close`] has none, and gives no bytes.
    pub fn encode(&mut self, message: Outgoing) -> Result<Vec<u8>> {
        match message {
            Outgoing::Data(id, bytes) => frame(id, 0, &bytes),
            Outgoing::Finish(id) => frame(id, FIN, &[]),
            Outgoing::Accept(id) => {
                let no_headers = [0; 4];
                let mut body = Vec::with_capacity(64);
                body.extend(id.to_be_bytes());
                self.0
                    .compress_vec(&no_headers, &mut body, FlushCompress::Sync)?;
                frame(SYN_REPLY, 0, &body)
            }
            Outgoing::Reject(id) => frame(
                RST_STREAM,
                0,
                [id, REFUSED_STREAM].map(u32::to_be_bytes).as_flattened(),
            ),
            Outgoing::Pong(id) => frame(PING, 0, &id.to_be_bytes()),
            Outgoing::Heartbeat => frame(PING, 0, &2_u32.to_be_bytes()),
            Outgoing::Close => Ok(Vec::new()),
        }
    }
}

fn frame(kind: u32, flags: u8, body: &[u8]) -> Result<Vec<u8>> {
    let [high, a, b, c] = u32::try_from(body.len())?.to_be_bytes();
    ensure!(high == 0, "{} bytes do not fit in a SPDY frame", body.len());
    Ok([&kind.to_be_bytes()[..], &[flags, a, b, c], body].concat())
}

/// Decodes arbitrary input, and asserts that no resulting frame is larger than a piece.
pub fn fuzz(input: &[u8]) {
    let mut decoder = Decoder::new(input);
    while let Some(Ok(Some(frame))) = decoder.next().now_or_never() {
        match frame {
            Frame::Data { bytes, .. } => assert!(bytes.len() <= MAX_PIECE),
            Frame::Open { headers, .. } => assert!(headers.len() <= MAX_PIECE / 8),
            Frame::Reset(_) | Frame::Ping(_) | Frame::Other => {}
        }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub struct Client(Compress);

    impl Client {
        pub fn new() -> Self {
            let mut zlib = Compress::new(Compression::best(), true);
            zlib.set_dictionary(&dictionary::bytes()).unwrap();
            Self(zlib)
        }

        pub fn open(&mut self, id: u32, plain_headers: &[u8]) -> Vec<u8> {
            let mut body = Vec::with_capacity(MAX_PIECE);
            body.extend(id.to_be_bytes().into_iter().chain([0; 6]));
            self.0
                .compress_vec(plain_headers, &mut body, FlushCompress::Sync)
                .unwrap();
            frame(SYN_STREAM, 0, &body).unwrap()
        }
    }

    fn open(plain_headers: &[u8]) -> Vec<u8> {
        Client::new().open(1, plain_headers)
    }

    async fn decode(wire: &[u8]) -> Result<Vec<Frame>> {
        let mut decoder = Decoder::new(wire);
        let mut frames = Vec::new();
        while let Some(frame) = decoder.next().await? {
            frames.push(frame);
        }
        Ok(frames)
    }

    #[tokio::test]
    async fn a_long_data_frame_comes_in_pieces() {
        let wire = [
            open(b"\0\0\0\x01\0\0\0\x04Port\0\0\0\x0280"),
            frame(1, FIN, &vec![7; MAX_PIECE + 1]).unwrap(),
        ]
        .concat();
        let expected = [
            Frame::Open {
                id: 1,
                headers: [("port".into(), "80".into())].into(),
                is_last: false,
            },
            Frame::Data {
                id: 1,
                bytes: vec![7; MAX_PIECE].into(),
                is_last: false,
            },
            Frame::Data {
                id: 1,
                bytes: vec![7].into(),
                is_last: true,
            },
        ];
        assert_eq!(decode(&wire).await.unwrap(), expected);
    }

    #[tokio::test]
    async fn sizes_and_counts_are_not_believed() {
        let huge_control = [&PING.to_be_bytes()[..], &[0, 0xff, 0xff, 0xff]].concat();
        for wire in [
            huge_control,
            open(&vec![0; 8 << 20]),
            open(b"\xff\xff\xff\xff"),
            open(b"\0\0\0\x01\xff\xff\xff\xff"),
        ] {
            assert!(decode(&wire).await.is_err());
        }
    }
}
