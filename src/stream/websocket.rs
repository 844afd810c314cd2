//! The WebSocket transport. It carries Kubernetes' numbered channels, or a tunnel for SPDY.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::sync::Notify;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Error, Message};

use super::channel::{Outgoing, StreamFeeder, TransportEnd, linger};

/// The size of the largest message accepted. Some clients send all of their input as one message.
const MAX_MESSAGE: usize = 16 << 20;
const BUFFER: usize = 64 << 10;
/// From version 5, a message on this channel names another channel whose input has ended.
const CLOSE_CHANNEL: u8 = 255;

async fn open<C: AsyncRead + AsyncWrite + Unpin>(connection: C) -> WebSocketStream<C> {
    let config = WebSocketConfig::default()
        .read_buffer_size(BUFFER)
        .max_message_size(Some(MAX_MESSAGE))
        .max_frame_size(Some(MAX_MESSAGE));
    WebSocketStream::from_raw_socket(connection, Role::Server, Some(config)).await
}

/// Carries numbered channels over the connection.
///
/// Returns when the client has gone, or has fallen silent after [`Outgoing::Close`].
pub async fn serve(
    connection: impl AsyncRead + AsyncWrite + Unpin,
    mut end: TransportEnd,
    mut feeders: Vec<StreamFeeder>,
    base64: bool,
    version: u8,
) -> Result<()> {
    let (mut sink, mut source) = open(connection).await.split();
    let client_activity = Notify::new();

    let reading = read(&mut source, &mut feeders, base64, version, &client_activity);
    let writing = write(&mut sink, &mut end, base64, &client_activity);
    tokio::select! {
        done = reading => done.context("read a WebSocket message"),
        done = writing => done,
    }
}

/// Passes each of the client's messages to its channel, until the connection ends.
async fn read<C: AsyncRead + AsyncWrite + Unpin>(
    source: &mut SplitStream<WebSocketStream<C>>,
    feeders: &mut [StreamFeeder],
    base64: bool,
    version: u8,
    client_activity: &Notify,
) -> Result<()> {
    while let Some(message) = next(source).await? {
        client_activity.notify_one();
        let Some((channel, bytes)) = decode(message, base64)? else {
            continue;
        };

        if version >= 5
            && channel == CLOSE_CHANNEL
            && let [ended] = bytes[..]
        {
            if let Some(feeder) = feeders.get_mut(usize::from(ended)) {
                feeder.end_input();
            }
        } else if let Some(feeder) = feeders.get(usize::from(channel)) {
            feeder.deliver(bytes).await;
        }
    }
    Ok(())
}

/// Sends the session's messages until it closes, and then waits for the client to fall silent.
async fn write<C: AsyncRead + AsyncWrite + Unpin>(
    sink: &mut SplitSink<WebSocketStream<C>, Message>,
    end: &mut TransportEnd,
    base64: bool,
    client_activity: &Notify,
) -> Result<()> {
    while let Some(message) = end.outgoing.recv().await {
        let message = match message {
            Outgoing::Data(channel, bytes) => encode(channel.try_into()?, &bytes, base64),
            Outgoing::Heartbeat => Message::Pong(Bytes::new()),
            Outgoing::Close => break,
            _ => continue,
        };
        if sink.send(message).await.is_err() {
            return Ok(());
        }
    }

    let close = CloseFrame {
        code: CloseCode::Normal,
        reason: "".into(),
    };
    let _ = sink.send(Message::Close(Some(close))).await;
    linger(client_activity).await;
    Ok(())
}

/// Runs `inner` on a byte stream that is carried in the connection's binary messages.
pub async fn tunnel<F: Future<Output = Result<()>>>(
    connection: impl AsyncRead + AsyncWrite + Unpin,
    inner: impl FnOnce(DuplexStream) -> F,
) -> Result<()> {
    let (mut sink, mut source) = open(connection).await.split();
    let (ours, theirs) = tokio::io::duplex(BUFFER);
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
            let message = Message::binary(buffer[..length].to_vec());
            if sink.send(message).await.is_err() {
                break;
            }
        }
        Ok(())
    };
    tokio::select! {
        done = inward => done,
        done = outward => done,
        done = inner(theirs) => done,
    }
}

/// Returns the next message, or `None` once the connection has ended in any way. Only a message
/// that is too long is an error.
async fn next<C: AsyncRead + AsyncWrite + Unpin>(
    source: &mut SplitStream<WebSocketStream<C>>,
) -> Result<Option<Message>> {
    match source.next().await {
        Some(Err(Error::Capacity(too_long))) => Err(too_long.into()),
        message => Ok(message.and_then(Result::ok)),
    }
}

/// Splits a message into its channel and its bytes. Returns `None` for an empty message or a
/// control message.
fn decode(message: Message, base64: bool) -> Result<Option<(u8, Bytes)>> {
    if !message.is_binary() && !message.is_text() {
        return Ok(None);
    }
    let data = message.into_data();
    let Some(&first) = data.first() else {
        return Ok(None);
    };

    if base64 {
        let channel = first.wrapping_sub(b'0');
        Ok(Some((channel, BASE64_STANDARD.decode(&data[1..])?.into())))
    } else {
        Ok(Some((first, data.slice(1..))))
    }
}

fn encode(channel: u8, bytes: &[u8], base64: bool) -> Message {
    if base64 {
        let digit = char::from(channel.wrapping_add(b'0'));
        Message::text(format!("{digit}{}", BASE64_STANDARD.encode(bytes)))
    } else {
        Message::binary([&[channel], bytes].concat())
    }
}
