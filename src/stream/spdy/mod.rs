//! The server's side of SPDY/3.1, as Go's `spdystream` speaks it: that has no flow control, and a server that honoured
//! the window would hang.

mod dictionary;
mod frame;

use std::collections::HashMap;

use anyhow::{Context, Result};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{Notify, mpsc};

pub use self::frame::fuzz;
use self::frame::{Decoder, Encoder, Frame};
use super::channel::{Arrival, Inlet, LINGER, Link, Outgoing, Wire};

/// A forwarded connection takes two.
const MAX_STREAMS: usize = 2048;

/// Returns when the client has gone, or has had its time to go after [`Outgoing::Close`].
pub async fn carry(
    connection: impl AsyncRead + AsyncWrite,
    wire: Wire,
    listener: mpsc::Sender<Arrival>,
) -> Result<()> {
    let ((reading, mut writing), Wire { mut outgoing, link }) =
        (tokio::io::split(connection), wire);
    let heard = Notify::new();
    let write = async {
        let mut encoder = Encoder::new()?;
        while let Some(message) = outgoing
            .recv()
            .await
            .filter(|message| !matches!(message, Outgoing::Close))
        {
            if writing.write_all(&encoder.encode(message)?).await.is_err() {
                return Ok(());
            }
        }
        outgoing.close();
        while tokio::time::timeout(LINGER, heard.notified()).await.is_ok() {}
        Ok(())
    };
    tokio::select! {
        read = read(reading, &link, listener, &heard) => read.context("read a SPDY frame"),
        written = write => written,
    }
}

async fn read(
    reading: impl AsyncRead + Unpin,
    link: &Link,
    listener: mpsc::Sender<Arrival>,
    heard: &Notify,
) -> Result<()> {
    let mut decoder = Decoder::new(BufReader::new(reading));
    let mut inlets: HashMap<u32, Inlet> = HashMap::new();
    while let Some(frame) = decoder.next().await? {
        heard.notify_one();
        match frame {
            Frame::Open {
                id,
                headers,
                is_last,
            } => {
                inlets.retain(|_, inlet| !inlet.is_abandoned());
                if inlets.len() == MAX_STREAMS || listener.is_closed() {
                    link.send(Outgoing::Reject(id)).await;
                    continue;
                }
                // First: the client drops whatever precedes the reply.
                link.send(Outgoing::Accept(id)).await;
                let (stream, mut inlet) = link.stream(id);
                if is_last {
                    inlet.end_input();
                }
                inlets.insert(id, inlet);
                let _ = listener.send(Arrival { headers, stream }).await;
            }
            Frame::Data { id, bytes, is_last } => {
                let Some(inlet) = inlets.get_mut(&id) else {
                    continue;
                };
                inlet.deliver(bytes).await;
                if is_last {
                    inlet.end_input();
                }
            }
            Frame::Reset(id) => inlets.remove(&id).into_iter().for_each(Inlet::reset),
            // The client's are odd. The even ones are our heartbeats, coming back.
            Frame::Ping(id) if id % 2 == 1 => link.offer(Outgoing::Pong(id)),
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
        let (most, mut client) = (
            u32::try_from(MAX_STREAMS).unwrap(),
            frame::tests::Client::new(),
        );
        let mut sent: Vec<_> = (1..=most + 1)
            .flat_map(|id| client.open(id, &[0; 4]))
            .collect();
        sent.extend(Encoder::new().unwrap().encode(Outgoing::Reject(1)).unwrap());
        sent.extend(client.open(most + 2, &[0; 4]));

        let ((_, Wire { mut outgoing, link }), (listener, arrivals)) =
            (channel::link(), mpsc::channel(2 * MAX_STREAMS));
        let refusals = async {
            let mut refused = Vec::new();
            for _ in 0..most + 2 {
                if let Some(Outgoing::Reject(id)) = outgoing.recv().await {
                    refused.push(id);
                }
            }
            refused
        };
        let heard = Notify::new();
        let (outcome, refused) =
            tokio::join!(read(sent.as_slice(), &link, listener, &heard), refusals);
        outcome.unwrap();
        assert_eq!((refused, arrivals.len()), (vec![most + 1], MAX_STREAMS + 1));
    }
}
