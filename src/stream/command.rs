//! Exec and attach: standard streams, terminal sizes, and a status that follows the last byte.

use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::channel::{Arrival, Opened, Outlet, Stream};
use super::stopping::Stopping;
use crate::pod::{App, Chunk, Command, CommandHandle, Input, Output, Session, TerminalSize};

/// SPDY's names, in the order of WebSocket's numbers.
const NAMES: [&str; CHANNELS] = ["stdin", "stdout", "stderr", "error", "resize"];
pub const CHANNELS: usize = 5;
/// A client says its terminal's size at once, if it has one. Waiting for it spares a program a terminal of 0 by 0.
const FIRST_SIZE_PATIENCE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub struct Wanted {
    pub stdin: bool,
    pub stdout: bool,
    pub stderr: bool,
    pub terminal: bool,
}

struct Streams {
    stdin: Option<Stream>,
    stdout: Option<Outlet>,
    stderr: Option<Outlet>,
    status: Outlet,
    resize: Option<Stream>,
}

impl Streams {
    /// `None` if the client goes away first.
    async fn await_named(
        mut arrivals: mpsc::Receiver<Arrival>,
        wanted: Wanted,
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
            let Arrival { headers, stream } = arrivals.recv().await?;
            if let Some(place) = NAMES
                .iter()
                .position(|name| headers.get("streamtype").is_some_and(|it| it == name))
            {
                streams[place] = Some(stream);
            }
        }
        Self::new(streams, wanted)
    }

    async fn from_numbered(channels: Vec<Stream>, wanted: Wanted) -> Option<Self> {
        let streams = Self::new(
            <[Stream; CHANNELS]>::try_from(channels).ok()?.map(Some),
            wanted,
        )?;
        // This tells the client that the session has begun.
        streams
            .stdout
            .as_ref()
            .or(streams.stderr.as_ref())
            .unwrap_or(&streams.status)
            .send(Bytes::new())
            .await;
        Some(streams)
    }

    fn new(
        [stdin, stdout, stderr, status, resize]: [Option<Stream>; CHANNELS],
        wanted: Wanted,
    ) -> Option<Self> {
        Some(Self {
            stdin: stdin.filter(|_| wanted.stdin),
            stdout: stdout.filter(|_| wanted.stdout).map(|stream| stream.output),
            stderr: stderr.filter(|_| wanted.stderr).map(|stream| stream.output),
            status: status?.output,
            resize: resize.filter(|_| wanted.terminal),
        })
    }
}

/// Runs `args` in the app, or attaches to it if there are none.
///
/// A command is killed when its client goes, and runs on when the daemon does.
pub async fn run(
    app: &App,
    args: Option<Vec<String>>,
    wanted: Wanted,
    opened: Opened,
    version: u8,
    stopping: &Stopping,
) {
    let streams = match opened {
        Opened::Numbered(channels) => Streams::from_numbered(channels, wanted).await,
        Opened::Named(arrivals) => timeout(
            super::SETUP_TIMEOUT,
            Streams::await_named(arrivals, wanted, version),
        )
        .await
        .ok()
        .flatten(),
    };
    let Some(Streams {
        stdin,
        stdout,
        stderr,
        status,
        resize,
    }) = streams
    else {
        return super::report(&anyhow::anyhow!(
            "a client of {app} did not open its streams"
        ));
    };
    let (stdin, stdin_outlet) = stdin.map(|stream| (stream.input, stream.output)).unzip();
    // An app that takes no input stays attached when its client's input ends.
    let stdin = stdin.filter(|_| args.is_some() || app.record.config.stdin);
    let mut sizes = Sizes {
        input: resize.map(|stream| stream.input),
        received: Vec::new(),
    };
    let converse = async {
        let handle = args.is_some().then(CommandHandle::unique);
        let Session {
            mut input,
            mut output,
        } = match args {
            Some(args) => {
                let mut terminal = None;
                if wanted.terminal {
                    terminal = Some(
                        timeout(FIRST_SIZE_PATIENCE, sizes.next())
                            .await
                            .unwrap_or_default(),
                    );
                }
                app.exec(Command {
                    args,
                    stdin: stdin.is_some(),
                    terminal,
                    handle,
                })
                .await?
            }
            None => app.attach(stdin.is_some()).await?,
        };
        tokio::select! {
            () = status.client_gone() => {
                if let Some(handle) = handle {
                    app.kill_command(handle).await;
                }
                Ok(0)
            }
            never = feed(&mut input, stdin, sizes) => match never {},
            // An app's own exit code is in its status, and is no failure of the attach.
            code = drain(&mut output, stdout.as_ref(), stderr.as_ref()) => code.map(|code| if handle.is_some() { code } else { 0 }),
        }
    };
    let outcome = stopping
        .interrupt(converse)
        .await
        .inspect_err(super::report);
    for outlet in [stdout, stderr, stdin_outlet].iter().flatten() {
        outlet.finish().await;
    }
    if let Some(text) = describe(outcome, version) {
        status.send(text).await;
    }
    status.finish().await;
}

async fn feed(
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

async fn drain(
    output: &mut Output,
    stdout: Option<&Outlet>,
    stderr: Option<&Outlet>,
) -> Result<i32> {
    loop {
        let (outlet, bytes) = match output.next().await? {
            Chunk::Stdout(bytes) => (stdout, bytes),
            Chunk::Stderr(bytes) => (stderr, bytes),
            Chunk::Exit(code) => return Ok(code),
            Chunk::Detached => return Ok(0),
        };
        if let Some(outlet) = outlet {
            outlet.send(bytes).await;
        }
    }
}

/// Reports the end once, and waits for ever after that.
async fn receive(input: &mut Option<mpsc::Receiver<Bytes>>) -> Option<Bytes> {
    let Some(open) = input else {
        return std::future::pending().await;
    };
    let bytes = open.recv().await;
    input.take_if(|_| bytes.is_none());
    bytes
}

/// A Kubernetes `Status`, or before version 4 the text of a failure.
fn describe(outcome: Result<i32>, version: u8) -> Option<String> {
    let failure = |reason: &str, message: String, cause| {
        let status = json!({"metadata": {}, "status": "Failure", "reason": reason, "message": message, "details": {"causes": [cause]}});
        Some(if version >= 4 {
            status.to_string()
        } else {
            message
        })
    };
    match outcome {
        Ok(0) => (version >= 4).then(|| json!({"metadata": {}, "status": "Success"}).to_string()),
        Ok(code) => {
            let message = format!("command terminated with non-zero exit code: {code}");
            failure(
                "NonZeroExitCode",
                message,
                json!({"reason": "ExitCode", "message": code.to_string()}),
            )
        }
        Err(error) => failure(
            "InternalError",
            format!("{error:#}"),
            json!({"message": format!("{error:#}")}),
        ),
    }
}

/// JSON objects, one after another, cut into messages anywhere.
struct Sizes {
    input: Option<mpsc::Receiver<Bytes>>,
    received: Vec<u8>,
}

impl Sizes {
    /// Safe to cancel.
    async fn next(&mut self) -> TerminalSize {
        #[derive(Deserialize)]
        struct Size {
            #[serde(alias = "Width")]
            width: u32,
            #[serde(alias = "Height")]
            height: u32,
        }
        loop {
            let mut objects =
                serde_json::Deserializer::from_slice(&self.received).into_iter::<Size>();
            match objects.next() {
                Some(Ok(Size { width, height })) => {
                    self.received.drain(..objects.byte_offset());
                    // A client sends 0 when it does not know.
                    if width == 0 || height == 0 {
                        continue;
                    }
                    return TerminalSize {
                        columns: width,
                        rows: height,
                    };
                }
                Some(Err(error)) if error.is_eof() && self.received.len() < 1024 => {}
                _ => self.received.clear(),
            }
            self.received
                .extend(receive(&mut self.input).await.unwrap_or_default());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn sizes_need_not_be_aligned_with_messages() {
        let (sender, input) = mpsc::channel(8);
        for piece in [
            "nonsense",
            "{\"Width\":80,\"He",
            "ight\":24}\n{\"Width\":0,\"Height\":0}{\"Width\":1,\"Height\":2}",
        ] {
            sender.send(piece.into()).await.unwrap();
        }
        let mut sizes = Sizes {
            input: Some(input),
            received: Vec::new(),
        };
        assert_eq!(
            [sizes.next().await, sizes.next().await].map(|size| (size.columns, size.rows)),
            [(80, 24), (1, 2)]
        );
    }
}
