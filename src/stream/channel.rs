//! Streams that share one connection, whichever transport carries them.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{Notify, mpsc, watch};

/// How many messages may wait in each direction. This and the size of a message bound a session's
/// memory.
const QUEUE: usize = 4;
/// The time between heartbeats while the client's input is held up.
const HEARTBEAT: Duration = Duration::from_secs(5);
/// How long to wait for the client to close the connection, once it has stopped sending even pings.
/// The client should close first: closing a socket that has unread input resets it, and the client
/// may then lose the last bytes sent to it.
const LINGER: Duration = Duration::from_secs(30);

/// Returns once the client has sent nothing for [`LINGER`].
pub async fn linger(client_activity: &Notify) {
    while tokio::time::timeout(LINGER, client_activity.notified())
        .await
        .is_ok()
    {}
}

/// A message for a transport to send. A transport skips those that its protocol lacks.
pub enum Outgoing {
    /// Bytes for the stream with this ID.
    Data(u32, Bytes),
    /// The end of a stream's output.
    Finish(u32),
    /// Accepts a stream that the client has opened.
    Accept(u32),
    /// Refuses a stream that the client has opened.
    Reject(u32),
    /// Answers the client's ping with this ID.
    Pong(u32),
    /// A write whose only purpose is to find out whether the client has gone.
    Heartbeat,
    /// The session is over.
    Close,
}

/// How a session gets its streams.
pub enum Opened {
    /// WebSocket's streams exist from the start.
    Numbered(Vec<Stream>),
    /// SPDY's streams are opened by the client, one by one.
    Named(mpsc::Receiver<NewStream>),
}

/// A SPDY stream that the client has just opened.
pub struct NewStream {
    /// The stream's headers, with lower-case names.
    pub headers: HashMap<String, String>,
    pub stream: Stream,
}

/// The session's end of a stream.
pub struct Stream {
    /// Bytes from the client. The channel ends when the client has no more to send.
    pub input: mpsc::Receiver<Bytes>,
    pub output: StreamWriter,
}

/// Receives from a stream's input. Returns `None` once when the input ends, and after that, or if
/// there is no input, never returns.
pub async fn receive(input: &mut Option<mpsc::Receiver<Bytes>>) -> Option<Bytes> {
    let Some(receiver) = input else {
        return std::future::pending().await;
    };
    let bytes = receiver.recv().await;
    if bytes.is_none() {
        *input = None;
    }
    bytes
}

/// Sends one stream's output to the client. Once the client has gone, the output is dropped.
pub struct StreamWriter {
    id: u32,
    queue: mpsc::Sender<Outgoing>,
    reset: watch::Receiver<bool>,
}

impl StreamWriter {
    /// Queues bytes for the client, and waits while the queue is full.
    pub async fn send(&self, bytes: impl Into<Bytes>) {
        let _ = self.queue.send(Outgoing::Data(self.id, bytes.into())).await;
    }

    /// Tells the client that this stream has no more output.
    pub async fn finish(&self) {
        let _ = self.queue.send(Outgoing::Finish(self.id)).await;
    }

    /// Returns when the whole connection has ended.
    pub async fn wait_for_disconnect(&self) {
        self.queue.closed().await;
    }

    /// Returns when the client has reset the stream, or the transport has dropped it.
    pub async fn wait_for_reset(&self) {
        let _ = self.reset.clone().wait_for(|reset| *reset).await;
    }
}

/// The transport's end of a stream, which passes the client's input to the session.
pub struct StreamFeeder {
    input: Option<mpsc::Sender<Bytes>>,
    queue: mpsc::Sender<Outgoing>,
    reset: watch::Sender<bool>,
}

impl StreamFeeder {
    /// Passes bytes to the session. Waits until there is room, or until nobody reads any more.
    pub async fn deliver(&self, bytes: Bytes) {
        let Some(input) = &self.input else {
            return;
        };
        if bytes.is_empty() {
            return;
        }

        let mut sending = std::pin::pin!(input.send(bytes));
        // Send heartbeats while waiting. The client's pings go unread meanwhile, so only a write
        // would show that it has gone.
        while tokio::time::timeout(HEARTBEAT, &mut sending).await.is_err() {
            let _ = self.queue.try_send(Outgoing::Heartbeat);
        }
    }

    /// Tells the session that the client has no more to send.
    pub fn end_input(&mut self) {
        self.input = None;
    }

    /// Tells the session that the client has reset the stream.
    pub fn reset(self) {
        self.reset.send_replace(true);
    }

    /// Returns true if the session neither writes to the stream nor reads from it any more.
    pub fn is_abandoned(&self) -> bool {
        self.reset.is_closed() && self.input.as_ref().is_none_or(mpsc::Sender::is_closed)
    }
}

/// The sending side of a connection's queue of outgoing messages.
#[derive(Clone)]
pub struct Link(mpsc::Sender<Outgoing>);

/// The transport's end of that queue.
pub struct TransportEnd {
    pub outgoing: mpsc::Receiver<Outgoing>,
    /// Lets the transport queue messages of its own, and create streams.
    pub link: Link,
}

/// Creates a connection's queue of outgoing messages, and returns both of its ends.
pub fn link() -> (Link, TransportEnd) {
    let (queue, outgoing) = mpsc::channel(QUEUE);
    let link = Link(queue);
    (link.clone(), TransportEnd { outgoing, link })
}

impl Link {
    /// Queues a message, and waits while the queue is full.
    pub async fn send(&self, message: Outgoing) {
        let _ = self.0.send(message).await;
    }

    /// Queues a message if there is room. It is for messages that may be left out while the client
    /// is not reading.
    pub fn try_send(&self, message: Outgoing) {
        let _ = self.0.try_send(message);
    }

    /// Creates a stream, and returns the session's end and the transport's end.
    pub fn stream(&self, id: u32) -> (Stream, StreamFeeder) {
        let (sender, input) = mpsc::channel(QUEUE);
        let reset = watch::Sender::new(false);
        let output = StreamWriter {
            id,
            queue: self.0.clone(),
            reset: reset.subscribe(),
        };
        let feeder = StreamFeeder {
            input: Some(sender),
            queue: self.0.clone(),
            reset,
        };
        (Stream { input, output }, feeder)
    }

    /// Creates `count` streams, numbered from 0.
    pub fn numbered(&self, count: usize) -> (Vec<Stream>, Vec<StreamFeeder>) {
        (0..).take(count).map(|id| self.stream(id)).unzip()
    }
}
