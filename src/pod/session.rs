//! Live connections into a pod: a command, an app's own streams, or a port.

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
pub use protocol::TerminalSize;
use protocol::{Attach, Empty, Exec, reply, request};

use super::client::{Call, EVENTUALLY, Replies, Requests};
use super::{App, Pod};

pub struct Session {
    pub input: Input,
    pub output: Output,
}

/// Dropping it ends the session, and kills a command that has no handle.
pub struct Input(Requests);
pub struct Output(Replies);

pub enum Chunk {
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    /// All output has been delivered.
    Exit(i32),
    /// The input of an attached client has ended, and the app's goes on.
    Detached,
}

pub struct Command {
    pub args: Vec<String>,
    pub stdin: bool,
    /// A terminal, of this size at first.
    pub terminal: Option<TerminalSize>,
    /// With one, the command outlives its session, and so the daemon.
    pub handle: Option<CommandHandle>,
}

/// Names a command for [`App::kill_command`].
#[derive(Clone, Copy)]
pub struct CommandHandle(u64);

impl CommandHandle {
    /// It need not differ from an earlier daemon's, since a supervisor forgets a handle with its connection.
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

impl App {
    pub async fn exec(
        &self,
        Command {
            args,
            stdin,
            terminal,
            handle,
        }: Command,
    ) -> Result<Session> {
        let exec = Exec {
            app: self.id.clone(),
            args,
            stdin,
            terminal: terminal.is_some(),
            size: terminal,
            track_descendants: false,
            // A terminal ends with its command, as it does under a login.
            await_output: handle.is_some() && terminal.is_none(),
            handle: handle.map_or(0, |handle| handle.0),
        };
        let open = async {
            self.expect_running()?;
            self.pod.open(request::Kind::Exec(exec)).await
        };
        open.await.with_context(|| format!("exec in {self}"))
    }

    /// Call it before the session is dropped.
    pub async fn kill_command(&self, handle: CommandHandle) {
        // A supervisor that does not know this request kills the command when the session is dropped.
        let _ = self.pod.stage1.ask(request::Kind::KillExec(handle.0)).await;
    }

    pub async fn attach(&self, stdin: bool) -> Result<Session> {
        let open = async {
            self.expect_running()?;
            self.pod
                .open(request::Kind::Attach(Attach {
                    app: self.id.clone(),
                    stdin,
                }))
                .await
        };
        open.await.with_context(|| format!("attach to {self}"))
    }
}

impl Pod {
    /// A TCP port on the pod's loopback. What it sends is the session's standard output.
    pub async fn dial(&self, port: u16) -> Result<Session> {
        let open = async {
            self.expect_ready()?;
            self.open(request::Kind::Dial(port.into())).await
        };
        open.await
            .with_context(|| format!("forward port {port} to {self}"))
    }

    async fn open(&self, request: request::Kind) -> Result<Session> {
        Ok(self.stage1.begin(request, EVENTUALLY).await?.1.into())
    }
}

impl From<Call> for Session {
    fn from(Call { requests, replies }: Call) -> Self {
        Self {
            input: Input(requests),
            output: Output(replies),
        }
    }
}

/// What is sent after the other end has gone is dropped; the output tells how it ended.
impl Input {
    /// Waits for as long as the other end does not read.
    pub async fn write(&mut self, bytes: &[u8]) {
        // The supervisor holds one message at a time, within the pod's memory limit.
        for piece in bytes.chunks(64 << 10) {
            self.send(request::Kind::Input(piece.into())).await;
        }
    }

    pub async fn close(&mut self) {
        self.send(request::Kind::CloseInput(Empty {})).await;
    }

    pub async fn resize(&mut self, size: TerminalSize) {
        self.send(request::Kind::Resize(size)).await;
    }

    async fn send(&mut self, request: request::Kind) {
        let _ = self.0.send(request).await;
    }
}

impl Output {
    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<Chunk> {
        loop {
            return Ok(match self.0.expect().await? {
                reply::Kind::Stdout(bytes) => Chunk::Stdout(bytes),
                reply::Kind::Stderr(bytes) => Chunk::Stderr(bytes),
                reply::Kind::Exit(code) => Chunk::Exit(code),
                reply::Kind::Done(_) => Chunk::Detached,
                _ => continue,
            });
        }
    }
}
