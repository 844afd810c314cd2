//! Joins this process's terminal or pipes to a command or an app.

use std::io::{IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::{StreamExt, stream};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;
use tonic::Streaming;

use super::{Cli, Client, note, print_bytes};
use crate::admin::api::{Empty, Id, Input, Opening, Output, Size, input, output};

/// How long a session waits for a daemon that has gone.
const DAEMON_PATIENCE: Duration = Duration::from_secs(60);
const RECONNECT_INTERVAL: Duration = Duration::from_millis(200);

/// The flag for the keys that end an attached session.
#[derive(Clone, clap::Args)]
pub struct DetachKeys {
    /// On a terminal, these leave the app running and end the session
    #[arg(
        long = "detach-keys",
        value_name = "KEYS",
        default_value = "ctrl-p,ctrl-q",
        value_parser = parse_keys
    )]
    pub keys: std::vec::Vec<u8>,
}

/// How a session ended.
pub enum Ending {
    /// The command or the app exited with this code.
    Exited(i32),
    /// The session ended without an exit, so the app may still be running.
    Detached,
}

impl From<Ending> for ExitCode {
    fn from(ending: Ending) -> Self {
        match ending {
            Ending::Exited(code) => Self::from(u8::try_from(code).unwrap_or(u8::MAX)),
            Ending::Detached => Self::SUCCESS,
        }
    }
}

/// Returns the size of this process's terminal, or 0 by 0 if it has none.
pub fn terminal_size() -> Size {
    match tcgetwinsize(std::io::stdout()).or_else(|_| tcgetwinsize(std::io::stdin())) {
        Ok(size) => Size {
            columns: size.ws_col.into(),
            rows: size.ws_row.into(),
        },
        Err(_) => Size::default(),
    }
}

/// Returns the value of `Opening::terminal` for a session that does or does not want a terminal.
pub fn terminal_if(is_wanted: bool) -> Option<Size> {
    if is_wanted {
        Some(terminal_size())
    } else {
        None
    }
}

/// Opens a session, and copies its input and output until it ends. The detach keys work only when
/// they are typed on a terminal.
pub async fn relay(client: &mut Client, opening: Opening, detach_keys: &[u8]) -> Result<Ending> {
    let has_stdin = opening.stdin;
    let has_terminal = opening.terminal.is_some();

    let (sender, mut receiver) = mpsc::channel(1);
    sender.send(input::Kind::Open(opening)).await?;
    let inputs = stream::poll_fn(move |context| {
        receiver
            .poll_recv(context)
            .map(|kind| Some(Input { kind: Some(kind?) }))
    });
    let mut outputs = client.connect(inputs).await?.into_inner();

    let raw_mode = if has_stdin && has_terminal && std::io::stdin().is_terminal() {
        Some(RawMode::enter()?)
    } else {
        None
    };
    let detach_keys = if raw_mode.is_some() { detach_keys } else { &[] };
    let mut resizes = signal(SignalKind::window_change())?;

    tokio::select! {
        ending = print_output(&mut outputs) => ending,
        ending = send_resizes(&sender, &mut resizes), if has_terminal => ending,
        ending = send_stdin(&sender, detach_keys), if has_stdin => ending,
    }
}

/// Relays a session with an app's own streams, as `relay` does. If the daemon restarts, it joins
/// the app again through a new `client`.
pub async fn relay_app(
    cli: &Cli,
    client: &mut Client,
    pod_id: &str,
    mut opening: Opening,
    detach_keys: &[u8],
) -> Result<Ending> {
    let mut has_rejoined = false;
    loop {
        let error = match relay(client, opening.clone(), detach_keys).await {
            Err(error) if error.is::<tonic::Status>() => error,
            ending => return ending,
        };
        let is_lost = is_lost(client).await;
        if is_lost {
            note(
                "the daemon has gone; waiting for it, while the app's output goes only to its log",
            );
            *client = reconnect(cli).await?;
        } else if !has_rejoined {
            return Err(error);
        }

        // The app may have exited meanwhile, or just before it was joined again.
        let pod = client.get_pod(Id { id: pod_id.into() }).await?.into_inner();
        let app = pod.apps.iter().find(|app| app.id == opening.app_id);
        match app {
            Some(app) if app.state == "exited" => return Ok(Ending::Exited(app.exit_code)),
            Some(app) if is_lost => opening.start &= app.state == "created",
            _ => return Err(error),
        }
        has_rejoined = true;
    }
}

/// Returns whether the connection to the daemon has broken.
pub async fn is_lost(client: &mut Client) -> bool {
    client.list_pulls(Empty {}).await.is_err()
}

/// Connects to a daemon that is restarting.
pub async fn reconnect(cli: &Cli) -> Result<Client> {
    let keep_trying = async {
        loop {
            if let Ok(mut client) = cli.connect().await
                && !is_lost(&mut client).await
            {
                return client;
            }
            tokio::time::sleep(RECONNECT_INTERVAL).await;
        }
    };
    let client = tokio::time::timeout(DAEMON_PATIENCE, keep_trying)
        .await
        .ok();
    client.context("the daemon has not come back, and the pod may still be running")
}

/// Starts an app, and returns the work of printing all of its output.
pub async fn start_printing(
    client: &mut Client,
    app_id: String,
) -> Result<impl Future<Output = Result<Ending>> + use<>> {
    let opening = Opening {
        app_id,
        start: true,
        ..Opening::default()
    };
    let first = Input {
        kind: Some(input::Kind::Open(opening)),
    };
    let inputs = stream::iter([first]).chain(stream::pending());
    let mut outputs = client.connect(inputs).await?.into_inner();
    Ok(async move { print_output(&mut outputs).await })
}

async fn print_output(outputs: &mut Streaming<Output>) -> Result<Ending> {
    while let Some(Output { kind }) = outputs.message().await? {
        match kind {
            Some(output::Kind::Stdout(bytes)) => print_bytes(&bytes)?,
            Some(output::Kind::Stderr(bytes)) => std::io::stderr().write_all(&bytes)?,
            Some(output::Kind::ExitCode(code)) => return Ok(Ending::Exited(code)),
            None => {}
        }
    }
    Ok(Ending::Detached)
}

/// Sends the terminal's size whenever it changes. It never returns.
async fn send_resizes(sender: &mpsc::Sender<input::Kind>, resizes: &mut Signal) -> Result<Ending> {
    while resizes.recv().await.is_some() {
        let _ = sender.send(input::Kind::Resize(terminal_size())).await;
    }
    std::future::pending().await
}

/// Sends standard input. It returns only for the detach keys or an error, and not at the end of the
/// input.
async fn send_stdin(sender: &mpsc::Sender<input::Kind>, detach_keys: &[u8]) -> Result<Ending> {
    let mut stdin = tokio::io::stdin();
    let mut buffer = vec![0; 32 << 10];
    let mut unsent = Vec::new();

    loop {
        let length = stdin
            .read(&mut buffer)
            .await
            .context("read standard input")?;
        if length == 0 {
            break;
        }
        unsent.extend_from_slice(&buffer[..length]);

        // Hold back what may be the start of the keys.
        let sendable = length_before_keys(&unsent, detach_keys);
        let bytes = unsent.drain(..sendable).collect();
        let _ = sender.send(input::Kind::Stdin(bytes)).await;

        if !detach_keys.is_empty() && unsent.starts_with(detach_keys) {
            return Ok(Ending::Detached);
        }
    }

    let _ = sender.send(input::Kind::CloseStdin(Empty {})).await;
    std::future::pending().await
}

/// Returns how many bytes come before the keys, or before a last few bytes that may become them.
fn length_before_keys(bytes: &[u8], keys: &[u8]) -> usize {
    if keys.is_empty() {
        return bytes.len();
    }
    for start in 0..bytes.len() {
        let rest = &bytes[start..];
        if rest.starts_with(keys) || keys.starts_with(rest) {
            return start;
        }
    }
    bytes.len()
}

fn parse_keys(text: &str) -> Result<Vec<u8>> {
    text.split(',').map(parse_key).collect()
}

fn parse_key(name: &str) -> Result<u8> {
    if let Some(rest) = name.strip_prefix("ctrl-")
        && let &[letter] = rest.as_bytes()
        && matches!(letter, b'a'..=b'z' | b'@' | b'['..=b'_')
    {
        return Ok(letter & 0x1f);
    }
    match name.as_bytes() {
        &[character] => Ok(character),
        _ => bail!("{name:?} is neither a character nor like ctrl-a"),
    }
}

/// Keeps the terminal in raw mode until it is dropped. It holds the settings to restore.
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
        // A failure is ignored, since the terminal may have hung up.
        let _ = tcsetattr(std::io::stdin(), OptionalActions::Drain, &self.0);
    }
}
