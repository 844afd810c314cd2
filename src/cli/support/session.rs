//! Joining this terminal, or these pipes, to a command or an app.

use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use futures_util::stream;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::{Client, print_bytes};
use crate::admin::api::{Empty, Input, Opening, Output, Size, input, output};

#[derive(Clone, clap::Args)]
pub struct DetachKeys {
    /// On a terminal, these leave the app running and end the session
    #[arg(long = "detach-keys", value_name = "KEYS", default_value = "ctrl-p,ctrl-q", value_parser = parse_keys)]
    pub keys: std::vec::Vec<u8>,
}

pub enum Ending {
    Exited(i32),
    Detached,
}

impl From<Ending> for ExitCode {
    fn from(ending: Ending) -> Self {
        if let Ending::Exited(code) = ending {
            Self::from(u8::try_from(code).unwrap_or(u8::MAX))
        } else {
            Self::SUCCESS
        }
    }
}

/// Ours, for an opening that wants a terminal. Without one here it is 0 by 0.
pub fn terminal_size() -> Size {
    let size = tcgetwinsize(std::io::stdout()).or_else(|_| tcgetwinsize(std::io::stdin()));
    size.map(|size| Size {
        columns: size.ws_col.into(),
        rows: size.ws_row.into(),
    })
    .unwrap_or_default()
}

pub async fn converse(client: &mut Client, opening: Opening, detach_keys: &[u8]) -> Result<Ending> {
    let (has_stdin, has_terminal) = (opening.stdin, opening.terminal.is_some());
    let (sender, mut inputs) = mpsc::channel(1);
    sender.send(input::Kind::Open(opening)).await?;
    let inputs = stream::poll_fn(move |context| {
        inputs
            .poll_recv(context)
            .map(|kind| Some(Input { kind: Some(kind?) }))
    });
    let mut outputs = client.connect(inputs).await?.into_inner();
    let raw = (has_stdin && has_terminal && std::io::stdin().is_terminal())
        .then(RawMode::enter)
        .transpose()?;

    let mut resizes = signal(SignalKind::window_change())?;
    let resize = async {
        while has_terminal && resizes.recv().await.is_some() {
            let _ = sender.send(input::Kind::Resize(terminal_size())).await;
        }
        std::future::pending().await
    };
    let drain = async {
        while let Some(Output { kind }) = outputs.message().await? {
            match kind {
                Some(output::Kind::Stdout(bytes)) => print_bytes(&bytes)?,
                Some(output::Kind::Stderr(bytes)) => std::io::stderr().write_all(&bytes)?,
                Some(output::Kind::ExitCode(code)) => return Ok(Ending::Exited(code)),
                None => {}
            }
        }
        Ok(Ending::Detached)
    };
    tokio::select! {
        ending = drain => ending,
        ending = resize => ending,
        ending = feed(&sender, if raw.is_some() { detach_keys } else { &[] }), if has_stdin => ending,
    }
}

/// Returns only for the keys.
async fn feed(sender: &mpsc::Sender<input::Kind>, keys: &[u8]) -> Result<Ending> {
    let (mut stdin, mut buffer, mut pending) = (tokio::io::stdin(), vec![0; 32 << 10], Vec::new());
    while let length @ 1.. = stdin
        .read(&mut buffer)
        .await
        .context("read standard input")?
    {
        pending.extend_from_slice(&buffer[..length]);
        let found = (0..pending.len()).find(|at| {
            !keys.is_empty()
                && (pending[*at..].starts_with(keys) || keys.starts_with(&pending[*at..]))
        });
        // What may be the start of the keys is held back.
        let held = pending.split_off(found.unwrap_or(pending.len()));
        let _ = sender
            .send(input::Kind::Stdin(std::mem::replace(&mut pending, held)))
            .await;
        if !keys.is_empty() && pending.starts_with(keys) {
            return Ok(Ending::Detached);
        }
    }
    let _ = sender.send(input::Kind::CloseStdin(Empty {})).await;
    std::future::pending().await
}

fn parse_keys(text: &str) -> Result<Vec<u8>> {
    let key = |name: &str| match (
        name.strip_prefix("ctrl-").map(str::as_bytes),
        name.as_bytes(),
    ) {
        (Some(&[letter @ (b'a'..=b'z' | b'@' | b'['..=b'_')]), _) => Ok(letter & 0x1f),
        (_, &[plain]) => Ok(plain),
        _ => bail!("{name:?} is neither a character nor like ctrl-a"),
    };
    text.split(',').map(key).collect()
}

struct RawMode(Termios);

impl RawMode {
    fn enter() -> Result<Self> {
        let before = tcgetattr(std::io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(std::io::stdin(), OptionalActions::Drain, &raw)
            .context("put the terminal in raw mode")?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // It may have hung up.
        let _ = tcsetattr(std::io::stdin(), OptionalActions::Drain, &self.0);
    }
}
