//! The server's side of SPDY/3.1, as Go's `spdystream` speaks it.
//!
//! That library has no flow control, so a server that honoured the window would hang.

mod dictionary;
mod frame;

use std::collections::HashMap;

use anyhow::{Context, Result};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{Notify, mpsc};

pub use self::frame::fuzz;
use self::frame::{Decoder, Encoder, Frame};
use super::channel::{Link, NewStream, Outgoing, StreamFeeder, TransportEnd, linger};

/// How many streams one client may have open. A forwarded connection takes two.
const MAX_STREAMS: usize = 2048;

/// Carries streams over the connection, and sends each one that the client opens to `listener`.
///
/// Returns when the client has gone, or has fallen silent after [`Outgoing::Close`].
pub async fn serve(
    connection: impl AsyncRead + AsyncWrite,
    end: TransportEnd,
    listener: mpsc::Sender<NewStream>,
) -> Result<()> {
    let (reading, mut writing) = tokio::io::split(connection);
    let TransportEnd { mut outgoing, link } = end;
    let client_activity = Notify::new();
    tokio::select! {
        done = read(reading, &link, listener, &client_activity) => {
            done.context("read a SPDY frame")
        }
        done = write(&mut writing, &mut outgoing, &client_activity) => done,
    }
}

/// Sends the session's messages until it closes, and then waits for the client to fall silent.
async fn write(
    writing: &mut (impl AsyncWrite + Unpin),
    outgoing: &mut mpsc::Receiver<Outgoing>,
    client_activity: &Notify,
) -> Result<()> {
    let mut encoder = Encoder::new()?;
    while let Some(message) = outgoing.recv().await {
        if matches!(message, Outgoing::Close) {
            break;
        }
        if writing.write_all(&encoder.encode(message)?).await.is_err() {
            return Ok(());
        }
    }

    outgoing.close();
    linger(client_activity).await;
    Ok(())
}

/// Handles the client's frames until the connection ends.
async fn read(
    reading: impl AsyncRead + Unpin,
    link: &Link,
    listener: mpsc::Sender<NewStream>,
    client_activity: &Notify,
) -> Result<()> {
    let mut decoder = Decoder::new(BufReader::new(reading));
    let mut feeders: HashMap<u32, StreamFeeder> = HashMap::new();
    while let Some(frame) = decoder.next().await? {
        client_activity.notify_one();
        match frame {
            Frame::Open {
                id,
                headers,
                is_last,
            } => {
                feeders.retain(|_, feeder| !feeder.is_abandoned());
                if feeders.len() == MAX_STREAMS || listener.is_closed() {
                    link.send(Outgoing::Reject(id)).await;
                    continue;
                }

                // Accept the stream before the session can write to it. The client drops whatever
                // precedes the reply.
                link.send(Outgoing::Accept(id)).await;
                let (stream, mut feeder) = link.stream(id);
                if is_last {
                    feeder.end_input();
                }
                feeders.insert(id, feeder);
                let _ = listener.send(NewStream { headers, stream }).await;
            }
            Frame::Data { id, bytes, is_last } => {
                let Some(feeder) = feeders.get_mut(&id) else {
                    continue;
                };
                feeder.deliver(bytes).await;
                if is_last {
                    feeder.end_input();
                }
            }
            Frame::Reset(id) => {
                if let Some(feeder) = feeders.remove(&id) {
                    feeder.reset();
                }
            }
            // The client's pings have odd IDs. Even ones are our own heartbeats, coming back.
            Frame::Ping(id) if id % 2 == 1 => link.try_send(Outgoing::Pong(id)),
            Frame::Ping(_) | Frame::Other => {}
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stream::channel;

    #[tokio::test]
    async fn one_stream_too_many_is_refused_until_another_has_ended() {
        let most = u32::try_from(MAX_STREAMS).unwrap();
        let mut client = frame::tests::Client::new();
        let mut sent: Vec<_> = (1..=most + 1)
            .flat_map(|id| client.open(id, &[0; 4]))
            .collect();
        sent.extend(Encoder::new().unwrap().encode(Outgoing::Reject(1)).unwrap());
        sent.extend(client.open(most + 2, &[0; 4]));

        let (_, TransportEnd { mut outgoing, link }) = channel::link();
        let (listener, new_streams) = mpsc::channel(2 * MAX_STREAMS);
        let refusals = async {
            let mut refused = Vec::new();
            for _ in 0..most + 2 {
                if let Some(Outgoing::Reject(id)) = outgoing.recv().await {
                    refused.push(id);
                }
            }
            refused
        };
        let client_activity = Notify::new();
        let (outcome, refused) = tokio::join!(
            read(sent.as_slice(), &link, listener, &client_activity),
            refusals
        );
        outcome.unwrap();
        assert_eq!(
            (refused, new_streams.len()),
            (vec![most + 1], MAX_STREAMS + 1)
        );
    }
}
