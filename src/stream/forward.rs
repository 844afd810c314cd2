//! Port-forward. Each connection has a stream for its data and one for an error.

use std::collections::HashMap;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::mpsc;

use super::channel::{Arrival, Outlet, Stream};
use super::stopping::Stopping;
use crate::pod::{Chunk, Pod, Session};

/// Streams whose partner has not come. A client opens the two together.
const MAX_UNPAIRED: usize = 1024;

/// SPDY: the client opens a pair of streams for each connection, and names the port on them.
pub async fn on_demand(pod: &Pod, mut arrivals: mpsc::Receiver<Arrival>, stopping: &Stopping) {
    let (mut unpaired, mut connections) = (HashMap::new(), FuturesUnordered::new());
    while unpaired.len() < MAX_UNPAIRED {
        let Arrival {
            mut headers,
            stream,
        } = tokio::select! {
            Ok(Some(arrival)) = stopping.interrupt(arrivals.recv().map(Ok)) => arrival,
            Some(()) = connections.next() => continue,
            else => return,
        };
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
        connections.push(connect(
            pod,
            port.parse()
                .with_context(|| format!("read the port {port:?}")),
            data,
            error.output,
            stopping,
        ));
    }
}

/// WebSocket: one connection to each port of the request.
pub async fn listed_ports(pod: &Pod, ports: &[u16], channels: Vec<Stream>, stopping: &Stopping) {
    let (mut channels, mut connections) = (channels.into_iter(), Vec::new());
    for &port in ports {
        let Some((data, error)) = channels.next().zip(channels.next()) else {
            break;
        };
        data.output.send(port.to_le_bytes().to_vec()).await;
        error.output.send(port.to_le_bytes().to_vec()).await;
        connections.push(connect(pod, Ok(port), data, error.output, stopping));
    }
    join_all(connections).await;
}

/// Any text on `error` makes kubectl end the whole session, so an ordinary disconnect writes none.
async fn connect(
    pod: &Pod,
    port: Result<u16>,
    Stream {
        input: mut from_client,
        output: to_client,
    }: Stream,
    error: Outlet,
    stopping: &Stopping,
) {
    let relay = async {
        let Session {
            mut input,
            mut output,
        } = pod.dial(port?).await?;
        let inward = async {
            while let Some(bytes) = from_client.recv().await {
                input.write(&bytes).await;
            }
            input.close().await;
            std::future::pending().await
        };
        let outward = async {
            while let Chunk::Stdout(bytes) = output.next().await? {
                to_client.send(bytes).await;
            }
            Ok::<_, anyhow::Error>(())
        };
        tokio::select! {
            done = inward => done,
            done = outward => done,
            () = to_client.unwanted() => Ok(()),
        }
    };
    if let Err(cause) = stopping.interrupt(relay).await {
        super::report(&cause);
        error.send(format!("{cause:#}")).await;
    }
    to_client.finish().await;
    error.finish().await;
}
