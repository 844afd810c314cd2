//! Port-forward sessions. Each connection has one stream for its data and one for an error.

use std::collections::HashMap;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::mpsc;

use super::channel::{NewStream, Stream, StreamWriter};
use super::stopping::Stopping;
use crate::pod::{Chunk, Pod, Session};

/// How many streams may wait for the other of their pair. A client opens the two together.
const MAX_UNPAIRED: usize = 1024;

/// Serves a SPDY client, which opens a pair of streams for each connection and names the port in
/// their headers.
pub async fn on_demand(pod: &Pod, mut new_streams: mpsc::Receiver<NewStream>, stopping: &Stopping) {
    let mut unpaired = HashMap::new();
    let mut connections = FuturesUnordered::new();
    while unpaired.len() < MAX_UNPAIRED {
        let next_stream = stopping.interrupt(new_streams.recv().map(Ok));
        let new_stream = tokio::select! {
            Ok(Some(new_stream)) = next_stream => new_stream,
            Some(()) = connections.next() => continue,
            else => return,
        };
        let NewStream {
            mut headers,
            stream,
        } = new_stream;

        let request = headers.remove("requestid");
        let Some(partner) = unpaired.remove(&request) else {
            unpaired.insert(request, stream);
            continue;
        };
        let is_data = headers.get("streamtype").is_some_and(|kind| kind == "data");
        let (data, error) = if is_data {
            (stream, partner)
        } else {
            (partner, stream)
        };

        let port = headers.remove("port").unwrap_or_default();
        let port = port
            .parse()
            .with_context(|| format!("read the port {port:?}"));
        connections.push(connect(pod, port, data, error.output, stopping));
    }
}

/// Serves a plain WebSocket client, which gets one connection to each port in its request.
pub async fn listed_ports(pod: &Pod, ports: &[u16], channels: Vec<Stream>, stopping: &Stopping) {
    let mut channels = channels.into_iter();
    let mut connections = Vec::new();
    for &port in ports {
        let Some((data, error)) = channels.next().zip(channels.next()) else {
            break;
        };
        // Each stream begins with the number of its port.
        data.output.send(port.to_le_bytes().to_vec()).await;
        error.output.send(port.to_le_bytes().to_vec()).await;
        connections.push(connect(pod, Ok(port), data, error.output, stopping));
    }
    join_all(connections).await;
}

/// Forwards one connection, and then finishes its streams.
///
/// Any text on `error` makes kubectl end the whole session, so an ordinary disconnect writes none.
async fn connect(
    pod: &Pod,
    port: Result<u16>,
    mut data: Stream,
    error: StreamWriter,
    stopping: &Stopping,
) {
    if let Err(cause) = stopping.interrupt(relay(pod, port, &mut data)).await {
        super::log_error(&cause);
        error.send(format!("{cause:#}")).await;
    }
    data.output.finish().await;
    error.finish().await;
}

/// Connects to the port, and copies in both directions until the pod closes the connection or
/// the client resets the stream.
async fn relay(pod: &Pod, port: Result<u16>, data: &mut Stream) -> Result<()> {
    let Session {
        mut input,
        mut output,
    } = pod.dial(port?).await?;
    let inward = async {
        while let Some(bytes) = data.input.recv().await {
            input.write(&bytes).await;
        }
        input.close().await;
        std::future::pending().await
    };
    let outward = async {
        while let Chunk::Stdout(bytes) = output.next().await? {
            data.output.send(bytes).await;
        }
        Ok::<_, anyhow::Error>(())
    };
    tokio::select! {
        done = inward => done,
        done = outward => done,
        () = data.output.wait_for_reset() => Ok(()),
    }
}
