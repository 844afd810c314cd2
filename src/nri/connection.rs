//! Makes calls to one plugin, and takes in the calls that it makes.
//!
//! One task owns the socket. So a caller that gives up never leaves half a message on it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use prost::Message as _;
use protocol::Failure;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, timeout_at};

use super::ttrpc;
use super::wire::{Channel, Message, Reader};

const PLUGIN_SERVICE: &str = "nri.pkg.api.v1alpha1.Plugin";
/// How many messages may wait in each direction. Beyond that, the sender waits.
const QUEUE: usize = 16;

/// The connection to one plugin.
pub struct Connection {
    outgoing: mpsc::Sender<Vec<u8>>,
    /// Where the answer to each open call goes, by the call's number.
    open_calls: Mutex<HashMap<u32, oneshot::Sender<ttrpc::Response>>>,
    /// ttrpc wants a caller's numbers to be odd, and to rise.
    next_call: AtomicU32,
    /// Why the connection was closed, once it has been.
    closed: watch::Sender<Option<String>>,
}

/// The calls that a plugin makes. They end when the connection does.
pub type Requests = mpsc::Receiver<Request>;

/// A call that a plugin has made.
pub struct Request {
    call: u32,
    pub method: String,
    pub payload: Vec<u8>,
}

/// Why a call has no answer.
pub enum CallError {
    /// The plugin has answered with an error of its own, which has a gRPC code.
    Refused {
        code: i32,
        message: String,
    },
    /// The request could not be sent, through no fault of the plugin's.
    Unsendable(anyhow::Error),
    TimedOut,
    /// The connection is closed, for this reason.
    Closed(String),
}

impl Connection {
    /// Starts the task that serves `socket`, until the connection is closed.
    pub fn open(socket: UnixStream) -> (Arc<Self>, Requests) {
        let (outgoing, to_send) = mpsc::channel(QUEUE);
        let (requests, received) = mpsc::channel(QUEUE);
        let connection = Arc::new(Self {
            outgoing,
            open_calls: Mutex::default(),
            next_call: AtomicU32::new(1),
            closed: watch::Sender::new(None),
        });
        tokio::spawn(connection.clone().serve(socket, to_send, requests));
        (connection, received)
    }

    async fn serve(
        self: Arc<Self>,
        socket: UnixStream,
        to_send: mpsc::Receiver<Vec<u8>>,
        requests: mpsc::Sender<Request>,
    ) {
        let (reading, writing) = socket.into_split();
        let outcome = tokio::select! {
            outcome = self.receive_all(reading, &requests) => outcome,
            outcome = send_all(writing, to_send) => outcome,
            _ = self.wait_until_closed() => Ok(()),
        };
        if let Err(error) = outcome {
            self.close(format!("{error:#}"));
        }
    }

    async fn receive_all(
        &self,
        socket: OwnedReadHalf,
        requests: &mpsc::Sender<Request>,
    ) -> Result<()> {
        let mut reader = Reader::new(socket);
        loop {
            let Message {
                channel,
                call,
                body,
            } = reader.next().await?;

            if channel == Channel::Runtime {
                let ttrpc::Request {
                    method, payload, ..
                } = ttrpc::Request::decode(body).context("read its request")?;
                let request = Request {
                    call,
                    method,
                    payload,
                };
                requests
                    .send(request)
                    .await
                    .ok()
                    .context("the daemon no longer takes its calls")?;
                continue;
            }

            let response = ttrpc::Response::decode(body).context("read its answer")?;
            // The caller may have given up, and then the answer is dropped.
            if let Some(caller) = self.open_calls.lock().remove(&call) {
                let _ = caller.send(response);
            }
        }
    }

    /// Calls a method of the plugin. An answer that cannot be decoded closes the connection.
    pub async fn call<Answer: prost::Message + Default>(
        &self,
        method: &str,
        payload: Vec<u8>,
        time_allowed: Duration,
    ) -> Result<Answer, CallError> {
        let payload = self.call_for_bytes(method, payload, time_allowed).await?;
        Answer::decode(payload.as_slice()).map_err(|error| {
            let why = format!("read its answer: {error}");
            self.close(why.clone());
            CallError::Closed(why)
        })
    }

    async fn call_for_bytes(
        &self,
        method: &str,
        payload: Vec<u8>,
        time_allowed: Duration,
    ) -> Result<Vec<u8>, CallError> {
        let request = ttrpc::Request {
            service: PLUGIN_SERVICE.into(),
            method: method.into(),
            payload,
            timeout_nano: time_allowed.as_nanos().try_into().unwrap_or(i64::MAX),
        };
        let call = self.next_call.fetch_add(2, Ordering::Relaxed);
        let message = Message {
            channel: Channel::Plugin,
            call,
            body: request.encode_to_vec().into(),
        };
        let bytes = message.encode().map_err(CallError::Unsendable)?;

        let (sender, answer) = oneshot::channel();
        self.open_calls.lock().insert(call, sender);
        let deadline = Instant::now() + time_allowed;
        let outcome = timeout_at(deadline, self.exchange(bytes, answer)).await;
        self.open_calls.lock().remove(&call);

        let response = outcome.map_err(|_| CallError::TimedOut)??;
        match response.status {
            // The plugin knows the deadline too, and may give up with an error at that moment.
            Some(ttrpc::Status { code, .. }) if code != 0 && Instant::now() >= deadline => {
                Err(CallError::TimedOut)
            }
            Some(ttrpc::Status { code, message }) if code != 0 => {
                Err(CallError::Refused { code, message })
            }
            _ => Ok(response.payload),
        }
    }

    /// Sends a request, and waits for its answer or for the connection's end.
    async fn exchange(
        &self,
        request: Vec<u8>,
        answer: oneshot::Receiver<ttrpc::Response>,
    ) -> Result<ttrpc::Response, CallError> {
        // This fails only if the connection is closing, which the wait below reports.
        let _ = self.outgoing.send(request).await;
        tokio::select! {
            // An answer counts even if the plugin has hung up right after it.
            biased;
            Ok(response) = answer => Ok(response),
            why = self.wait_until_closed() => Err(CallError::Closed(why)),
        }
    }

    /// Answers one of the plugin's calls.
    pub async fn respond(&self, request: &Request, outcome: Result<Vec<u8>>) {
        let (payload, failure) = match outcome {
            Ok(payload) => (payload, Failure::default()),
            Err(error) => (Vec::new(), Failure::from_error(&error)),
        };
        let Failure { code, message } = failure;
        let response = ttrpc::Response {
            status: Some(ttrpc::Status { code, message }),
            payload,
        };
        let message = Message {
            channel: Channel::Runtime,
            call: request.call,
            body: response.encode_to_vec().into(),
        };
        match message.encode() {
            // This fails only if the connection is closed, and then nobody waits for the answer.
            Ok(bytes) => drop(self.outgoing.send(bytes).await),
            Err(error) => self.close(format!("answer its call: {error:#}")),
        }
    }

    /// Closes the connection. Only the first reason is kept.
    pub fn close(&self, why: String) {
        self.closed.send_modify(|reason| {
            reason.get_or_insert(why);
        });
    }

    /// Returns whether either side has closed the connection.
    pub fn is_closed(&self) -> bool {
        self.closed.borrow().is_some()
    }

    /// Waits until the connection is closed, and returns the reason.
    pub async fn wait_until_closed(&self) -> String {
        // The wait cannot fail, because the connection holds the sender.
        let _ = self.closed.subscribe().wait_for(Option::is_some).await;
        self.closed.borrow().clone().unwrap_or_default()
    }
}

async fn send_all(mut socket: OwnedWriteHalf, mut to_send: mpsc::Receiver<Vec<u8>>) -> Result<()> {
    while let Some(bytes) = to_send.recv().await {
        socket.write_all(&bytes).await.context("write to it")?;
    }
    Ok(())
}
