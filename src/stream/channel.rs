//! Streams that share one connection, whatever carries them.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{mpsc, watch};

/// Messages, in each direction. This and the size of a message bound a session's memory.
const QUEUE: usize = 4;
const HEARTBEAT: Duration = Duration::from_secs(5);
/// Closing a socket that has unread input resets it, and the client may lose our last bytes. So it closes first, and
/// gets this long to do so once it has stopped sending even pings.
pub const LINGER: Duration = Duration::from_secs(30);

/// What a transport is asked to send. Each sends those that its protocol has.
pub enum Outgoing {
    Data(u32, Bytes),
    Finish(u32),
    Accept(u32),
    Reject(u32),
    Pong(u32),
    Heartbeat,
    /// The session is over.
    Close,
}

/// How a session gets its streams.
pub enum Opened {
    /// WebSocket's exist from the start.
    Numbered(Vec<Stream>),
    /// SPDY's are opened by the client, one by one.
    Named(mpsc::Receiver<Arrival>),
}

pub struct Arrival {
    /// With lower-case names.
    pub headers: HashMap<String, String>,
    pub stream: Stream,
}

pub struct Stream {
    /// It ends when the client has no more to send.
    pub input: mpsc::Receiver<Bytes>,
    pub output: Outlet,
}

/// Sending waits for the client. Once that has gone, what is sent is dropped.
pub struct Outlet {
    id: u32,
    queue: mpsc::Sender<Outgoing>,
    reset: watch::Receiver<bool>,
}

impl Outlet {
    pub async fn send(&self, bytes: impl Into<Bytes>) {
        let _ = self.queue.send(Outgoing::Data(self.id, bytes.into())).await;
    }

    pub async fn finish(&self) {
        let _ = self.queue.send(Outgoing::Finish(self.id)).await;
    }

    /// Returns if the whole connection ends.
    pub async fn client_gone(&self) {
        self.queue.closed().await;
    }

    /// Returns if the client resets the stream.
    pub async fn unwanted(&self) {
        let _ = self.reset.clone().wait_for(|reset| *reset).await;
    }
}

/// The transport's end of a stream.
pub struct Inlet {
    input: Option<mpsc::Sender<Bytes>>,
    queue: mpsc::Sender<Outgoing>,
    reset: watch::Sender<bool>,
}

impl Inlet {
    /// Waits until there is room, or nobody reads any more.
    pub async fn deliver(&self, bytes: Bytes) {
        let Some(input) = self.input.as_ref().filter(|_| !bytes.is_empty()) else {
            return;
        };
        let mut sending = std::pin::pin!(input.send(bytes));
        // Meanwhile the client's pings go unread, and only a write would show that it has gone.
        while tokio::time::timeout(HEARTBEAT, &mut sending).await.is_err() {
            let _ = self.queue.try_send(Outgoing::Heartbeat);
        }
    }

    pub fn end_input(&mut self) {
        self.input = None;
    }

    pub fn reset(self) {
        self.reset.send_replace(true);
    }

    pub fn is_abandoned(&self) -> bool {
        self.reset.is_closed() && self.input.as_ref().is_none_or(mpsc::Sender::is_closed)
    }
}

/// The way out of a session.
#[derive(Clone)]
pub struct Link(mpsc::Sender<Outgoing>);

/// The transport's end of that.
pub struct Wire {
    pub outgoing: mpsc::Receiver<Outgoing>,
    pub link: Link,
}

pub fn link() -> (Link, Wire) {
    let (queue, outgoing) = mpsc::channel(QUEUE);
    (
        Link(queue.clone()),
        Wire {
            outgoing,
            link: Link(queue),
        },
    )
}

impl Link {
    pub async fn send(&self, message: Outgoing) {
        let _ = self.0.send(message).await;
    }

    /// For what may as well be left out while the client is not reading.
    pub fn offer(&self, message: Outgoing) {
        let _ = self.0.try_send(message);
    }

    pub fn stream(&self, id: u32) -> (Stream, Inlet) {
        let (sender, input) = mpsc::channel(QUEUE);
        let reset = watch::Sender::new(false);
        let output = Outlet {
            id,
            queue: self.0.clone(),
            reset: reset.subscribe(),
        };
        (
            Stream { input, output },
            Inlet {
                input: Some(sender),
                queue: self.0.clone(),
                reset,
            },
        )
    }

    pub fn numbered(&self, count: usize) -> (Vec<Stream>, Vec<Inlet>) {
        (0..).take(count).map(|id| self.stream(id)).unzip()
    }
}
