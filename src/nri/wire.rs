//! Reads and writes the two layers of frames on a plugin's socket.
//!
//! The socket carries pieces of two byte streams, called channels. Each channel carries ttrpc
//! messages, and a message may be cut into pieces anywhere.

use anyhow::{Result, bail, ensure};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, BufReader};

/// The size of the largest message that ttrpc allows.
pub const MAX_MESSAGE: usize = 4 << 20;
/// A message's header has its length, its call's number, its type and some flags.
const HEADER: usize = 10;

const REQUEST: u8 = 1;
const RESPONSE: u8 = 2;

/// A channel, by the service that is called on it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Channel {
    /// The daemon sends requests, and the plugin responds.
    Plugin = 1,
    /// The plugin sends requests, and the daemon responds.
    Runtime = 2,
}

/// One request or response.
#[derive(Debug, PartialEq)]
pub struct Message {
    pub channel: Channel,
    /// The number that a response shares with its request.
    pub call: u32,
    pub body: Bytes,
}

impl Message {
    /// Returns the bytes that the daemon sends for this message.
    ///
    /// The header is a piece of its own. Go's reader takes a header into a small buffer, and fails
    /// on a piece that does not fit.
    pub fn encode(&self) -> Result<Vec<u8>> {
        ensure!(
            self.body.len() <= MAX_MESSAGE,
            "the message is above NRI's limit of {} MiB",
            MAX_MESSAGE >> 20
        );
        let mut header = Vec::new();
        header.put_u32(self.body.len().try_into()?);
        header.put_u32(self.call);
        header.put_u8(match self.channel {
            Channel::Plugin => REQUEST,
            Channel::Runtime => RESPONSE,
        });
        header.put_u8(0);

        let mut bytes = Vec::new();
        for piece in [&header[..], &self.body] {
            bytes.put_u32(self.channel as u32);
            bytes.put_u32(piece.len().try_into()?);
            bytes.put_slice(piece);
        }
        Ok(bytes)
    }
}

/// Reads the messages that a plugin sends.
pub struct Reader<R> {
    socket: BufReader<R>,
    /// The bytes of each channel that make no whole message yet.
    responses: BytesMut,
    requests: BytesMut,
}

impl<R: AsyncRead + Unpin> Reader<R> {
    /// Returns a reader for a socket from which nothing has been read.
    pub fn new(socket: R) -> Self {
        Self {
            socket: BufReader::new(socket),
            responses: BytesMut::new(),
            requests: BytesMut::new(),
        }
    }

    /// Returns the next message of either channel. After an error, the socket is of no more use.
    pub async fn next(&mut self) -> Result<Message> {
        loop {
            if let Some(response) = take(&mut self.responses, Channel::Plugin, RESPONSE)? {
                return Ok(response);
            }
            if let Some(request) = take(&mut self.requests, Channel::Runtime, REQUEST)? {
                return Ok(request);
            }
            self.read_piece().await?;
        }
    }

    async fn read_piece(&mut self) -> Result<()> {
        let Ok(channel) = self.socket.read_u32().await else {
            bail!("it has hung up");
        };
        let buffer = match channel {
            1 => &mut self.responses,
            2 => &mut self.requests,
            other => bail!("it has sent data for the unknown channel {other}"),
        };
        let length = usize::try_from(self.socket.read_u32().await?)?;
        ensure!(
            length <= HEADER + MAX_MESSAGE,
            "it has sent a frame of {length} bytes"
        );

        let start = buffer.len();
        buffer.resize(start + length, 0);
        self.socket.read_exact(&mut buffer[start..]).await?;
        Ok(())
    }
}

/// Takes the first message out of a channel's bytes, if all of it is there.
fn take(buffer: &mut BytesMut, channel: Channel, expected_type: u8) -> Result<Option<Message>> {
    let Some(mut header) = buffer.get(..HEADER) else {
        return Ok(None);
    };
    let length = usize::try_from(header.get_u32())?;
    let call = header.get_u32();
    let message_type = header.get_u8();
    ensure!(
        length <= MAX_MESSAGE && message_type == expected_type,
        "it has sent a message of the type {message_type}, with {length} bytes"
    );

    if buffer.len() < HEADER + length {
        return Ok(None);
    }
    buffer.advance(HEADER);
    Ok(Some(Message {
        channel,
        call,
        body: buffer.split_to(length).freeze(),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn piece(channel: u8, bytes: &[u8]) -> Vec<u8> {
        let length = u8::try_from(bytes.len()).unwrap();
        [&[0, 0, 0, channel, 0, 0, 0, length], bytes].concat()
    }

    #[tokio::test]
    async fn a_message_may_be_cut_anywhere_and_share_a_piece_with_the_next() {
        let response = [0, 0, 0, 2, 0, 0, 0, 7, RESPONSE, 0, b'o', b'k'];
        let request = [0, 0, 0, 0, 0, 0, 0, 1, REQUEST, 0];
        for cut in 0..response.len() {
            let rest = [&response[cut..], &response].concat();
            let bytes = [
                piece(1, &response[..cut]),
                piece(2, &request),
                piece(1, &rest),
            ]
            .concat();
            let mut reader = Reader::new(&bytes[..]);

            assert_eq!(reader.next().await.unwrap().channel, Channel::Runtime);
            for _ in 0..2 {
                let message = reader.next().await.unwrap();
                assert_eq!((message.call, &message.body[..]), (7, &b"ok"[..]));
            }
            assert_eq!(
                reader.next().await.unwrap_err().to_string(),
                "it has hung up"
            );
        }
    }

    #[tokio::test]
    async fn nonsense_is_refused_before_anything_is_allocated_for_it() {
        for (bytes, cause) in [
            (piece(9, b""), "unknown channel 9"),
            (vec![0, 0, 0, 1, 255, 0, 0, 0], "a frame of"),
            (
                piece(1, &[255, 0, 0, 0, 0, 0, 0, 1, RESPONSE, 0]),
                "4278190080 bytes",
            ),
            (piece(1, &[0, 0, 0, 0, 0, 0, 0, 1, REQUEST, 0]), "type 1"),
        ] {
            let error = Reader::new(&bytes[..]).next().await.unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
