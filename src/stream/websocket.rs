//! WebSocket: Kubernetes' numbered channels, and the tunnel for SPDY.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures_util::stream::SplitStream;
use futures_util::{SinkExt, StreamExt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::sync::Notify;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Error, Message};

use super::channel::{Inlet, LINGER, Outgoing, Wire};

/// Some clients send all of their input as one.
const MAX_MESSAGE: usize = 16 << 20;
const BUFFER: usize = 64 << 10;
/// From version 5, a message on this channel names another, whose input has ended.
const CLOSE: u8 = 255;

async fn open<C: AsyncRead + AsyncWrite + Unpin>(connection: C) -> WebSocketStream<C> {
    let config = WebSocketConfig::default()
        .read_buffer_size(BUFFER)
        .max_message_size(Some(MAX_MESSAGE))
        .max_frame_size(Some(MAX_MESSAGE));
    WebSocketStream::from_raw_socket(connection, Role::Server, Some(config)).await
}

/// Returns when the client has gone, or has had its time to go after [`Outgoing::Close`].
pub async fn carry(
    connection: impl AsyncRead + AsyncWrite + Unpin,
    mut wire: Wire,
    mut inlets: Vec<Inlet>,
    base64: bool,
    version: u8,
) -> Result<()> {
    let ((mut sink, mut source), heard) = (open(connection).await.split(), Notify::new());
    let read = async {
        while let Some(message) = next(&mut source).await? {
            heard.notify_one();
            let Some((channel, bytes)) = decode(message, base64)? else {
                continue;
            };
            if let (CLOSE, &[ended], 5..) = (channel, &bytes[..], version) {
                inlets
                    .get_mut(usize::from(ended))
                    .into_iter()
                    .for_each(Inlet::end_input);
            } else if let Some(inlet) = inlets.get(usize::from(channel)) {
                inlet.deliver(bytes).await;
            }
        }
        Ok::<_, anyhow::Error>(())
    };
    let write = async {
        while let Some(message) = wire.outgoing.recv().await {
            let message = match message {
                Outgoing::Data(channel, bytes) => encode(channel.try_into()?, &bytes, base64),
                Outgoing::Heartbeat => Message::Pong(Bytes::new()),
                Outgoing::Close => break,
                _ => continue,
            };
            let Ok(()) = sink.send(message).await else {
                return Ok(());
            };
        }
        let _ = sink
            .send(Message::Close(Some(CloseFrame {
                code: CloseCode::Normal,
                reason: "".into(),
            })))
            .await;
        while tokio::time::timeout(LINGER, heard.notified()).await.is_ok() {}
        Ok(())
    };
    tokio::select! {
        read = read => read.context("read a WebSocket message"),
        written = write => written,
    }
}

/// Runs `inner` on the bytes of the messages.
pub async fn tunnel<F: Future<Output = Result<()>>>(
    connection: impl AsyncRead + AsyncWrite + Unpin,
    inner: impl FnOnce(DuplexStream) -> F,
) -> Result<()> {
    let ((mut sink, mut source), (ours, theirs)) =
        (open(connection).await.split(), tokio::io::duplex(BUFFER));
    let (mut from_inner, mut to_inner) = tokio::io::split(ours);
    let inward = async {
        while let Some(message) = next(&mut source)
            .await
            .context("read a WebSocket message")?
        {
            if let Message::Binary(bytes) = message {
                to_inner.write_all(&bytes).await?;
            }
        }
        Ok(())
    };
    let outward = async {
        let mut buffer = vec![0; BUFFER];
        while let length @ 1.. = from_inner.read(&mut buffer).await? {
            let Ok(()) = sink.send(Message::binary(buffer[..length].to_vec())).await else {
                break;
            };
        }
        Ok(())
    };
    tokio::select! {
        done = inward => done,
        done = outward => done,
        done = inner(theirs) => done,
    }
}

/// `None` once the connection has ended, in whatever way.
async fn next<C: AsyncRead + AsyncWrite + Unpin>(
    source: &mut SplitStream<WebSocketStream<C>>,
) -> Result<Option<Message>> {
    match source.next().await {
        Some(Err(Error::Capacity(too_long))) => Err(too_long.into()),
        message => Ok(message.and_then(Result::ok)),
    }
}

fn decode(message: Message, base64: bool) -> Result<Option<(u8, Bytes)>> {
    let data = if message.is_binary() || message.is_text() {
        message.into_data()
    } else {
        Bytes::new()
    };
    Ok(match data.first() {
        None => None,
        Some(digit) if base64 => Some((
            digit.wrapping_sub(b'0'),
            BASE64_STANDARD.decode(&data[1..])?.into(),
        )),
        Some(channel) => Some((*channel, data.slice(1..))),
    })
}

fn encode(channel: u8, bytes: &[u8], base64: bool) -> Message {
    if base64 {
        return Message::text(format!(
            "{}{}",
            char::from(channel.wrapping_add(b'0')),
            BASE64_STANDARD.encode(bytes)
        ));
    }
    Message::binary([&[channel], bytes].concat())
}
