//! The daemon's end of the stage1 protocol. Each call is one connection to a pod's supervisor.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use linux::paths;
use protocol::error::{Code, ContextWithCode};
use protocol::{Reply, Request, bail_with_code, error_with_code, frame, reply, request};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

use crate::support::disk;

/// The time allowed for a request that the supervisor answers by itself. It is long because the
/// supervisor shares its pod's CPU limit, which may be tiny.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// The time allowed for a request that waits on a helper process. The supervisor gives up on its
/// helpers sooner, and can say why.
pub const SLOW_REQUEST_TIMEOUT: Duration = Duration::from_secs(110);

/// The directory of the supervisors' sockets. It is reached through a descriptor, which keeps the
/// paths short enough for a socket address.
pub struct Sockets(Arc<OwnedFd>);

/// The address of one pod's supervisor.
pub struct SupervisorSocket {
    dir: Arc<OwnedFd>,
    name: String,
}

/// One call's connection.
pub struct Call {
    pub requests: Requests,
    pub replies: Replies,
}

/// The sending half of a call. Dropping it tells the supervisor that the caller is gone.
pub struct Requests(OwnedWriteHalf);

/// The receiving half of a call.
pub struct Replies {
    socket: OwnedReadHalf,
    received: Vec<u8>,
}

impl Sockets {
    /// Opens the directory, which must exist.
    pub fn open(dir: &Path) -> Result<Self> {
        let dir = paths::open_dir(dir).with_context(|| format!("open {}", dir.display()))?;
        Ok(Self(Arc::new(dir)))
    }

    /// Returns the address of a pod's supervisor, whether or not there is one.
    pub fn for_pod(&self, pod_id: &str) -> SupervisorSocket {
        SupervisorSocket {
            dir: self.0.clone(),
            name: format!("{pod_id}.sock"),
        }
    }
}

impl SupervisorSocket {
    fn path(&self) -> PathBuf {
        paths::through_proc(&self.dir).join(&self.name)
    }

    /// Creates the socket that a new supervisor is given.
    pub fn listen(&self) -> Result<UnixListener> {
        UnixListener::bind(self.path()).context("create the supervisor's socket")
    }

    /// Removes the socket's file, if it is there.
    pub fn remove_socket(&self) -> Result<()> {
        disk::remove_file(&self.path())
    }

    /// Connects and sends a request. Returns `None` if nobody listens, so the supervisor is dead.
    pub async fn connect(&self, request: request::Kind) -> Result<Option<Call>> {
        let socket = match UnixStream::connect(self.path()).await {
            Err(error) if means_nobody_listens(&error) => return Ok(None),
            connected => connected.context_with_code(Code::Unavailable, || {
                "connect to the pod's supervisor".into()
            })?,
        };

        let (reading, writing) = socket.into_split();
        let mut call = Call {
            requests: Requests(writing),
            replies: Replies {
                socket: reading,
                received: Vec::new(),
            },
        };

        // If the supervisor has closed the connection already, the caller learns that as it reads.
        call.requests.send(request).await?;
        Ok(Some(call))
    }

    /// Sends a request, and returns its first reply with the call, which is still open.
    pub async fn begin(
        &self,
        request: request::Kind,
        timeout: Duration,
    ) -> Result<(reply::Kind, Call)> {
        let exchange = async {
            let mut call = self.connect(request).await?.ok_or_else(supervisor_gone)?;
            let reply = call.replies.expect().await?;
            Ok((reply, call))
        };
        match tokio::time::timeout(timeout, exchange).await {
            Ok(outcome) => outcome,
            Err(_timed_out) => bail_with_code!(
                DeadlineExceeded,
                "the pod's supervisor gave no answer in {} seconds",
                timeout.as_secs()
            ),
        }
    }

    /// Sends a request, waits for the supervisor to answer it, and ends the call.
    pub async fn ask(&self, request: request::Kind) -> Result<()> {
        self.begin(request, REQUEST_TIMEOUT).await?;
        Ok(())
    }
}

impl Requests {
    /// Sends a request. Returns false if the supervisor has closed the connection.
    pub async fn send(&mut self, request: request::Kind) -> Result<bool> {
        let mut bytes = Vec::new();
        frame::encode(&Request::from(request), &mut bytes)?;
        match self.0.write_all(&bytes).await {
            Ok(()) => Ok(true),
            Err(error) if is_disconnected(&error) => Ok(false),
            Err(error) => Err(error).context("write to the pod's supervisor"),
        }
    }
}

impl Replies {
    /// Returns the next reply, or `None` once the connection has closed. A failure becomes an
    /// error, and a reply of an unknown kind is skipped. This is safe to cancel.
    pub async fn next(&mut self) -> Result<Option<reply::Kind>> {
        loop {
            while let Some(reply) = self.take_frame()? {
                match reply.kind {
                    Some(reply::Kind::Failure(failure)) => return Err(failure.into()),
                    Some(kind) => return Ok(Some(kind)),
                    None => continue,
                }
            }

            match self.socket.read_buf(&mut self.received).await {
                Ok(0) => return Ok(None),
                Ok(_) => {}
                Err(error) if is_disconnected(&error) => return Ok(None),
                Err(error) => return Err(error).context_with_code(Code::Unavailable, read_action),
            }
        }
    }

    fn take_frame(&mut self) -> Result<Option<Reply>> {
        frame::decode(&mut self.received).context_with_code(Code::Unavailable, read_action)
    }

    /// Works like [`Self::next`], but a closed connection is an error.
    pub async fn expect(&mut self) -> Result<reply::Kind> {
        self.next().await?.ok_or_else(supervisor_gone)
    }
}

fn read_action() -> String {
    "read from the pod's supervisor".into()
}

fn means_nobody_listens(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::NotFound | ErrorKind::ConnectionRefused
    )
}

/// Returns whether the error means that the other end has closed the connection.
fn is_disconnected(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::ConnectionReset | ErrorKind::BrokenPipe
    )
}

fn supervisor_gone() -> anyhow::Error {
    error_with_code!(FailedPrecondition, "the pod's supervisor is gone")
}

/// Returns the error for a reply that does not match its request.
pub fn unexpected<T>() -> Result<T> {
    bail_with_code!(
        Unknown,
        "the pod's supervisor gave an answer of the wrong kind"
    )
}
