//! The daemon's end of the stage1 protocol.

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

/// For a request that the supervisor answers by itself. It shares its pod's CPU limit, which may be tiny.
pub const PROMPTLY: Duration = Duration::from_secs(30);
/// For one that waits on a helper. The supervisor gives up on those first, and can say why.
pub const EVENTUALLY: Duration = Duration::from_secs(110);

/// The directory of the supervisors' sockets. Reaching it by descriptor keeps their paths within a socket address.
pub struct Sockets(Arc<OwnedFd>);

pub struct Stage1 {
    dir: Arc<OwnedFd>,
    name: String,
}

/// One call's connection.
pub struct Call {
    pub requests: Requests,
    pub replies: Replies,
}

/// Dropping it tells the supervisor that the caller is gone.
pub struct Requests(OwnedWriteHalf);

pub struct Replies {
    socket: OwnedReadHalf,
    received: Vec<u8>,
}

impl Sockets {
    pub fn open(dir: &Path) -> Result<Self> {
        Ok(Self(Arc::new(
            paths::open_dir(dir).with_context(|| format!("open {}", dir.display()))?,
        )))
    }

    pub fn of(&self, pod_id: &str) -> Stage1 {
        Stage1 {
            dir: self.0.clone(),
            name: format!("{pod_id}.sock"),
        }
    }
}

impl Stage1 {
    fn path(&self) -> PathBuf {
        paths::through_proc(&self.dir).join(&self.name)
    }

    pub fn listen(&self) -> Result<UnixListener> {
        UnixListener::bind(self.path()).context("create the supervisor's socket")
    }

    pub fn remove_socket(&self) -> Result<()> {
        disk::remove_file(&self.path())
    }

    /// `None` if, and only if, the supervisor is dead.
    pub async fn connect(&self, request: request::Kind) -> Result<Option<Call>> {
        let socket = match UnixStream::connect(self.path()).await {
            Err(error) if is_death(&error) => return Ok(None),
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
        Ok(call.requests.send(request).await?.then_some(call))
    }

    /// Sends a request and waits for its first reply.
    pub async fn begin(
        &self,
        request: request::Kind,
        patience: Duration,
    ) -> Result<(reply::Kind, Call)> {
        let exchange = async {
            let mut call = self.connect(request).await?.ok_or_else(gone)?;
            Ok((call.replies.expect().await?, call))
        };
        let late = |_| {
            error_with_code!(
                DeadlineExceeded,
                "the pod's supervisor gave no answer in {} seconds",
                patience.as_secs()
            )
        };
        tokio::time::timeout(patience, exchange)
            .await
            .map_err(late)?
    }

    pub async fn ask(&self, request: request::Kind) -> Result<()> {
        self.begin(request, PROMPTLY).await.map(drop)
    }
}

impl Requests {
    /// False if the supervisor has closed the connection.
    pub async fn send(&mut self, request: request::Kind) -> Result<bool> {
        let mut bytes = Vec::new();
        frame::encode(&Request::from(request), &mut bytes)?;
        match self.0.write_all(&bytes).await {
            Err(error) if is_death(&error) => Ok(false),
            sent => sent.map(|()| true).context("write to the pod's supervisor"),
        }
    }
}

impl Replies {
    /// `None` at the end. A reply of a kind that we do not know is skipped. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<reply::Kind>> {
        loop {
            match frame::decode::<Reply>(&mut self.received)?.map(|reply| reply.kind) {
                Some(Some(reply::Kind::Failure(failure))) => return Err(failure.into()),
                Some(Some(reply)) => return Ok(Some(reply)),
                Some(None) => continue,
                None => {}
            }
            match self.socket.read_buf(&mut self.received).await {
                Ok(0) => return Ok(None),
                Err(error) if is_death(&error) => return Ok(None),
                read => read.context("read from the pod's supervisor")?,
            };
        }
    }

    pub async fn expect(&mut self) -> Result<reply::Kind> {
        self.next().await?.ok_or_else(gone)
    }
}

fn is_death(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::NotFound
            | ErrorKind::ConnectionRefused
            | ErrorKind::ConnectionReset
            | ErrorKind::BrokenPipe
    )
}

fn gone() -> anyhow::Error {
    error_with_code!(FailedPrecondition, "the pod's supervisor is gone")
}

pub fn unexpected<T>() -> Result<T> {
    bail_with_code!(
        Unknown,
        "the pod's supervisor gave an answer of the wrong kind"
    )
}
