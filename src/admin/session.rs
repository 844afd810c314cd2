//! Carries a command's streams, or an app's own, over one gRPC call.

use std::sync::Arc;

use anyhow::Result;
use futures_util::stream;
use protocol::bail_with_code;
use tokio_util::task::AbortOnDropHandle;
use tonic::Streaming;

use super::api::{self, input, output};
use crate::grpc::{Stream, to_status};
use crate::pod::{App, Chunk, Command, Input, Output, Session, TerminalSize};
use crate::services::Services;
use crate::support::blocking;

/// What the stream of outputs owns while its session lasts.
struct OpenSession {
    output: Output,
    /// The task that feeds the input. It ends with the stream, even while it waits for an app that
    /// does not read.
    _feeder: AbortOnDropHandle<()>,
    _removal: Option<Removal>,
}

/// Removes an app when it is dropped.
struct Removal(Arc<Services>, Arc<App>);

impl Drop for Removal {
    fn drop(&mut self) {
        let (services, app) = (self.0.clone(), self.1.clone());
        tokio::spawn(async move {
            if let Err(error) = services.apps.remove(&app).await {
                tracing::warn!("{error:#}");
            }
        });
    }
}

/// Opens the session that the first input asks for, and returns its output. The session starts an
/// app, attaches to one, or runs a command in one.
pub async fn open(
    services: Arc<Services>,
    mut inputs: Streaming<api::Input>,
) -> Result<Stream<api::Output>> {
    let first = inputs.message().await?.and_then(|message| message.kind);
    let Some(input::Kind::Open(asked)) = first else {
        bail_with_code!(InvalidArgument, "a session begins with an opening");
    };
    let app = services.index.app(&asked.app_id)?;
    let terminal = asked.terminal.map(size);
    let removal = asked
        .remove_after
        .then(|| Removal(services.clone(), app.clone()));

    let Session { mut input, output } = if asked.start {
        super::volumes::bind_sub_paths(&app).await?;
        app.start_attached(terminal.unwrap_or_default()).await?
    } else if asked.command.is_empty() {
        app.attach(asked.stdin).await?
    } else {
        let user = match asked.user.as_str() {
            "" => None,
            _ => {
                let app = app.clone();
                Some(blocking(move || services.apps.look_up_user(&app, asked.user)).await?)
            }
        };
        let command = Command {
            user,
            args: asked.command,
            stdin: asked.stdin,
            terminal,
            handle: None,
        };
        app.exec(command).await?
    };
    if let Some(size) = terminal
        && size.columns != 0
    {
        input.resize(size).await;
    }

    let session = OpenSession {
        output,
        _feeder: AbortOnDropHandle::new(tokio::spawn(feed(inputs, input))),
        _removal: removal,
    };
    Ok(Box::pin(stream::unfold(Some(session), next_output)))
}

/// Returns the stream's next item, with the session if it goes on. An exit code or an error is the
/// last item.
async fn next_output(
    session: Option<OpenSession>,
) -> Option<(tonic::Result<api::Output>, Option<OpenSession>)> {
    let mut session = session?;
    let (kind, rest) = match session.output.next().await {
        Ok(Chunk::Stdout(bytes)) => (output::Kind::Stdout(bytes), Some(session)),
        Ok(Chunk::Stderr(bytes)) => (output::Kind::Stderr(bytes), Some(session)),
        Ok(Chunk::Exit(code)) => (output::Kind::ExitCode(code), None),
        Ok(Chunk::Detached) => return None,
        Err(error) => return Some((Err(to_status(error)), None)),
    };
    Some((Ok(api::Output { kind: Some(kind) }), rest))
}

async fn feed(mut inputs: Streaming<api::Input>, mut input: Input) {
    while let Ok(Some(message)) = inputs.message().await {
        match message.kind {
            Some(input::Kind::Stdin(bytes)) => input.write(&bytes).await,
            Some(input::Kind::CloseStdin(_)) => input.close().await,
            Some(input::Kind::Resize(asked)) => input.resize(size(asked)).await,
            Some(input::Kind::Open(_)) | None => {}
        }
    }
}

fn size(api::Size { columns, rows }: api::Size) -> TerminalSize {
    TerminalSize { columns, rows }
}
