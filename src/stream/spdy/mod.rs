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
pub async fn carry(connection: impl AsyncRead + AsyncWrite, wire: Wire, listener: mpsc::Sender<Arrival>) -> Result<()> {
    let ((reading, mut writing), Wire { mut outgoing, link }) = (tokio::io::split(connection), wire);
    let heard = Notify::new();
    let write = async {
        let mut encoder = Encoder::new()?;
        while let Some(message) = outgoing.recv().await.filter(|message| !matches!(message, Outgoing::Close)) {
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
            Frame::Open { id, headers, is_last } => {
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
                let Some(inlet) = inlets.get_mut(&id) else { continue };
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
