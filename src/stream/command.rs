//! Exec and attach sessions. They carry the standard streams and the terminal's size, and end with
//! a status after the last byte of output.

use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::channel::{NewStream, Opened, Stream, StreamWriter, receive};
use super::sizes::Sizes;
use super::stopping::Stopping;
use crate::pod::{App, Chunk, Command, CommandHandle, Input, Output, Session};

/// SPDY's names for the streams, in the order of WebSocket's channel numbers.
const NAMES: [&str; CHANNELS] = ["stdin", "stdout", "stderr", "error", "resize"];
/// How many streams a session can have.
pub const CHANNELS: usize = 5;
/// How long to wait for the terminal's size, so that a program does not start on a terminal with no
/// rows or columns. A client that has a size sends it at once.
const FIRST_SIZE_TIMEOUT: Duration = Duration::from_millis(100);

/// Which standard streams the client has asked for, and whether it wants a terminal.
#[derive(Clone, Copy)]
pub struct WantedStreams {
    pub stdin: bool,
    pub stdout: bool,
    pub stderr: bool,
    pub terminal: bool,
}

struct Streams {
    stdin: Option<Stream>,
    stdout: Option<StreamWriter>,
    stderr: Option<StreamWriter>,
    status: StreamWriter,
    resize: Option<Stream>,
}

impl Streams {
    /// Gathers the session's streams. Returns `None` if the client does not open them in time.
    async fn open(opened: Opened, wanted: WantedStreams, version: u8) -> Option<Self> {
        match opened {
            Opened::Numbered(channels) => Self::from_numbered(channels, wanted).await,
            Opened::Named(new_streams) => {
                let opening = Self::await_named(new_streams, wanted, version);
                timeout(super::SETUP_TIMEOUT, opening).await.ok()?
            }
        }
    }

    /// Waits for a SPDY client to open each stream. Returns `None` if the client goes away first.
    async fn await_named(
        mut new_streams: mpsc::Receiver<NewStream>,
        wanted: WantedStreams,
        version: u8,
    ) -> Option<Self> {
        let needed = [
            wanted.stdin,
            wanted.stdout,
            wanted.stderr,
            true,
            wanted.terminal && version >= 3,
        ];
        let mut streams = [const { None }; CHANNELS];
        while needed
            .iter()
            .zip(&streams)
            .any(|(needed, stream)| *needed && stream.is_none())
        {
            let NewStream { headers, stream } = new_streams.recv().await?;
            let Some(kind) = headers.get("streamtype") else {
                continue;
            };
            if let Some(index) = NAMES.iter().position(|name| name == kind) {
                streams[index] = Some(stream);
            }
        }
        Self::new(streams, wanted)
    }

    async fn from_numbered(channels: Vec<Stream>, wanted: WantedStreams) -> Option<Self> {
        let channels = <[Stream; CHANNELS]>::try_from(channels).ok()?;
        let streams = Self::new(channels.map(Some), wanted)?;

        // An empty message on the first output stream tells the client that the session has begun.
        let first_output = streams.stdout.as_ref().or(streams.stderr.as_ref());
        first_output
            .unwrap_or(&streams.status)
            .send(Bytes::new())
            .await;
        Some(streams)
    }

    /// Keeps the streams that are wanted. Returns `None` if there is none for the status.
    fn new(streams: [Option<Stream>; CHANNELS], wanted: WantedStreams) -> Option<Self> {
        let [stdin, stdout, stderr, status, resize] = streams;
        let stdout = stdout.map(|stream| stream.output);
        let stderr = stderr.map(|stream| stream.output);
        Some(Self {
            stdin: if wanted.stdin { stdin } else { None },
            stdout: if wanted.stdout { stdout } else { None },
            stderr: if wanted.stderr { stderr } else { None },
            status: status?.output,
            resize: if wanted.terminal { resize } else { None },
        })
    }
}

/// Runs `args` in the app, or attaches to the app if `args` is `None`.
///
/// A command is killed if its client disconnects. It keeps running if the daemon stops.
pub async fn run(
    app: &App,
    args: Option<Vec<String>>,
    wanted: WantedStreams,
    opened: Opened,
    version: u8,
    stopping: &Stopping,
) {
    let Some(streams) = Streams::open(opened, wanted, version).await else {
        super::log_error(&anyhow::anyhow!(
            "a client of {app} did not open its streams"
        ));
        return;
    };
    let Streams {
        stdin,
        stdout,
        stderr,
        status,
        resize,
    } = streams;
    let (mut stdin, stdin_writer) = stdin.map(|stream| (stream.input, stream.output)).unzip();
    // Ignore stdin for an app that takes no input, so that the client stays attached when its
    // input ends.
    if args.is_none() && !app.config.stdin {
        stdin = None;
    }
    let client = Client {
        stdin,
        sizes: Sizes::new(resize.map(|stream| stream.input)),
        stdout: stdout.as_ref(),
        stderr: stderr.as_ref(),
        status: &status,
    };

    let outcome = stopping
        .interrupt(relay(app, args, wanted.terminal, client))
        .await
        .inspect_err(super::log_error);

    for writer in [stdout, stderr, stdin_writer].iter().flatten() {
        writer.finish().await;
    }
    if let Some(text) = status_text(outcome, version) {
        status.send(text).await;
    }
    status.finish().await;
}

/// The client's side of a session, as [`relay`] uses it.
struct Client<'a> {
    stdin: Option<mpsc::Receiver<Bytes>>,
    sizes: Sizes,
    stdout: Option<&'a StreamWriter>,
    stderr: Option<&'a StreamWriter>,
    status: &'a StreamWriter,
}

/// Starts the command or attaches, and copies in both directions until either side ends. Returns
/// the exit code to report.
async fn relay(
    app: &App,
    args: Option<Vec<String>>,
    wants_terminal: bool,
    mut client: Client<'_>,
) -> Result<i32> {
    let has_stdin = client.stdin.is_some();
    let mut handle = None;
    let session = match args {
        Some(args) => {
            handle = Some(CommandHandle::unique());
            let terminal = if wants_terminal {
                let first_size = timeout(FIRST_SIZE_TIMEOUT, client.sizes.next()).await;
                Some(first_size.unwrap_or_default())
            } else {
                None
            };
            let command = Command {
                user: None,
                args,
                stdin: has_stdin,
                terminal,
                handle,
            };
            app.exec(command).await?
        }
        None => app.attach(has_stdin).await?,
    };

    let Session {
        mut input,
        mut output,
    } = session;
    tokio::select! {
        () = client.status.wait_for_disconnect() => {
            if let Some(handle) = handle {
                app.kill_command(handle).await;
            }
            Ok(0)
        }
        never = copy_input(&mut input, client.stdin, client.sizes) => match never {},
        code = copy_output(&mut output, client.stdout, client.stderr) => {
            let code = code?;
            // An app's own exit code is in its status, and is not a failure of the attach.
            Ok(if handle.is_some() { code } else { 0 })
        }
    }
}

/// Passes the client's input and terminal sizes to the process. It never returns.
async fn copy_input(
    input: &mut Input,
    mut stdin: Option<mpsc::Receiver<Bytes>>,
    mut sizes: Sizes,
) -> std::convert::Infallible {
    loop {
        tokio::select! {
            size = sizes.next() => input.resize(size).await,
            bytes = receive(&mut stdin) => match bytes {
                Some(bytes) => input.write(&bytes).await,
                None => input.close().await,
            },
        }
    }
}

/// Passes the process's output to the client, and returns its exit code.
async fn copy_output(
    output: &mut Output,
    stdout: Option<&StreamWriter>,
    stderr: Option<&StreamWriter>,
) -> Result<i32> {
    loop {
        let (writer, bytes) = match output.next().await? {
            Chunk::Stdout(bytes) => (stdout, bytes),
            Chunk::Stderr(bytes) => (stderr, bytes),
            Chunk::Exit(code) => return Ok(code),
            Chunk::Detached => return Ok(0),
        };
        if let Some(writer) = writer {
            writer.send(bytes).await;
        }
    }
}

/// Returns what to send on the status stream.
///
/// From version 4 that is a Kubernetes `Status`. Earlier versions get the text of a failure, and
/// nothing for a success.
fn status_text(outcome: Result<i32>, version: u8) -> Option<String> {
    let (reason, message, cause) = match outcome {
        Ok(0) if version < 4 => return None,
        Ok(0) => return Some(json!({"metadata": {}, "status": "Success"}).to_string()),
        Ok(code) => (
            "NonZeroExitCode",
            format!("command terminated with non-zero exit code: {code}"),
            json!({"reason": "ExitCode", "message": code.to_string()}),
        ),
        Err(error) => (
            "InternalError",
            format!("{error:#}"),
            json!({"message": format!("{error:#}")}),
        ),
    };
    if version < 4 {
        return Some(message);
    }

    let status = json!({
        "metadata": {},
        "status": "Failure",
        "reason": reason,
        "message": message,
        "details": {"causes": [cause]},
    });
    Some(status.to_string())
}
