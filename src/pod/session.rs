//! Opens live connections into a pod: to a new command, to an app's own streams, or to a port.

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
pub use protocol::TerminalSize;
use protocol::{Attach, Empty, Exec, reply, request};

use super::client::{Call, Replies, Requests, SLOW_REQUEST_TIMEOUT};
use super::{App, Pod};

/// A live connection to a command, an app or a port.
pub struct Session {
    pub input: Input,
    pub output: Output,
}

/// The sending half of a session. Dropping it ends the session, and kills a command that has no
/// handle.
///
/// Whatever is sent after the other end has gone is dropped. The [`Output`] tells how it ended.
pub struct Input(Requests);

/// The receiving half of a session.
pub struct Output(Replies);

/// A piece of a session's output, or the way that the session ended.
pub enum Chunk {
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    /// The process exited with this code, and all of its output has been delivered.
    Exit(i32),
    /// The input of an attached client has ended, but the app's input stays open.
    Detached,
}

/// A command to run in an app.
pub struct Command {
    pub args: Vec<String>,
    pub stdin: bool,
    /// The initial size of the command's terminal, if it is to have one.
    pub terminal: Option<TerminalSize>,
    /// A command with a handle outlives its session, and therefore the daemon.
    pub handle: Option<CommandHandle>,
    /// `None` stands for the app's own user.
    pub user: Option<protocol::User>,
}

/// Names a command for [`App::kill_command`].
#[derive(Clone, Copy)]
pub struct CommandHandle(u64);

impl CommandHandle {
    /// Returns a handle that this daemon has not used. It may repeat one of an earlier daemon's,
    /// because a supervisor forgets a handle when its connection closes.
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

impl App {
    /// Starts a command in the running app, and returns a session with its streams.
    pub async fn exec(&self, command: Command) -> Result<Session> {
        let Command {
            args,
            stdin,
            terminal,
            handle,
            user,
        } = command;
        if user.is_some() {
            self.pod
                .expect_capabilities(&[protocol::capability::EXEC_USER])?;
        }
        let exec = Exec {
            app: self.id.clone(),
            args,
            stdin,
            terminal: terminal.is_some(),
            size: terminal,
            track_descendants: false,
            // With a terminal, the session ends as soon as the command exits.
            await_output: handle.is_some() && terminal.is_none(),
            handle: handle.map_or(0, |handle| handle.0),
            user,
        };
        self.open_session(request::Kind::Exec(exec))
            .await
            .with_context(|| format!("exec in {self}"))
    }

    /// Kills a command that has a handle. Call this before dropping the command's session.
    pub async fn kill_command(&self, handle: CommandHandle) {
        // An error does not matter. A supervisor that does not know this request kills the command
        // when the session is dropped.
        let _ = self.pod.socket.ask(request::Kind::KillExec(handle.0)).await;
    }

    /// Returns a session with the running app's own streams.
    pub async fn attach(&self, stdin: bool) -> Result<Session> {
        let attach = Attach {
            app: self.id.clone(),
            stdin,
        };
        self.open_session(request::Kind::Attach(attach))
            .await
            .with_context(|| format!("attach to {self}"))
    }

    async fn open_session(&self, request: request::Kind) -> Result<Session> {
        self.expect_running()?;
        self.pod.open_session(request).await
    }
}

impl Pod {
    /// Connects to a TCP port on the pod's loopback interface. What the port sends arrives as the
    /// session's standard output.
    pub async fn dial(&self, port: u16) -> Result<Session> {
        let open = async {
            self.expect_ready()?;
            self.open_session(request::Kind::Dial(port.into())).await
        };
        open.await
            .with_context(|| format!("forward port {port} to {self}"))
    }

    async fn open_session(&self, request: request::Kind) -> Result<Session> {
        let (_first_reply, call) = self.socket.begin(request, SLOW_REQUEST_TIMEOUT).await?;
        Ok(call.into())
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

impl Input {
    /// Sends input, and waits for as long as the other end does not read it.
    pub async fn write(&mut self, bytes: &[u8]) {
        // The pieces are small, because a stage1 may hold each whole message in its pod's memory.
        for piece in bytes.chunks(64 << 10) {
            self.send(request::Kind::Input(piece.into())).await;
        }
    }

    /// Ends the input, and leaves the output open.
    pub async fn close(&mut self) {
        self.send(request::Kind::CloseInput(Empty {})).await;
    }

    /// Changes the size of the session's terminal.
    pub async fn resize(&mut self, size: TerminalSize) {
        self.send(request::Kind::Resize(size)).await;
    }

    async fn send(&mut self, request: request::Kind) {
        let _ = self.0.send(request).await;
    }
}

impl Output {
    /// Waits for the next chunk. This is safe to cancel.
    pub async fn next(&mut self) -> Result<Chunk> {
        loop {
            let chunk = match self.0.expect().await? {
                reply::Kind::Stdout(bytes) => Chunk::Stdout(bytes),
                reply::Kind::Stderr(bytes) => Chunk::Stderr(bytes),
                reply::Kind::Exit(code) => Chunk::Exit(code),
                reply::Kind::Done(_) => Chunk::Detached,
                _ => continue,
            };
            return Ok(chunk);
        }
    }
}
