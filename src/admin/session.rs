//! A command, or an app's own streams, over one gRPC call.

use std::sync::Arc;

use anyhow::Result;
use futures_util::stream;
use protocol::bail_with_code;
use tokio_util::task::AbortOnDropHandle;
use tonic::Streaming;

use super::api::{self, input, output};
use crate::grpc::{Stream, to_status};
use crate::pod::{Chunk, Command, Input, Pods, Session, TerminalSize};

pub async fn open(
    pods: Arc<Pods>,
    mut inputs: Streaming<api::Input>,
) -> Result<Stream<api::Output>> {
    let Some(api::Input {
        kind: Some(input::Kind::Open(asked)),
    }) = inputs.message().await?
    else {
        bail_with_code!(InvalidArgument, "a session begins with an opening");
    };
    let (app, terminal) = (pods.app(&asked.app_id)?, asked.terminal.map(size));
    let Session { mut input, output } = match asked {
        api::Opening { start: true, .. } => {
            pods.start_attached(&app, terminal.unwrap_or_default())
                .await?
        }
        api::Opening { command, stdin, .. } if command.is_empty() => app.attach(stdin).await?,
        api::Opening { command, stdin, .. } => {
            app.exec(Command {
                args: command,
                stdin,
                terminal,
                handle: None,
            })
            .await?
        }
    };
    if let Some(size) = terminal.filter(|size| size.columns != 0) {
        input.resize(size).await;
    }
    // It ends with the stream, even while it waits for an app that does not read.
    let feeder = AbortOnDropHandle::new(tokio::spawn(feed(inputs, input)));
    Ok(Box::pin(stream::unfold(
        Some((output, feeder)),
        |state| async {
            let (mut output, feeder) = state?;
            let kind = match output.next().await {
                Ok(Chunk::Stdout(bytes)) => output::Kind::Stdout(bytes),
                Ok(Chunk::Stderr(bytes)) => output::Kind::Stderr(bytes),
                Ok(Chunk::Exit(code)) => output::Kind::ExitCode(code),
                Ok(Chunk::Detached) => return None,
                Err(error) => return Some((Err(to_status(error)), None)),
            };
            let goes_on = !matches!(kind, output::Kind::ExitCode(_));
            Some((
                Ok(api::Output { kind: Some(kind) }),
                goes_on.then_some((output, feeder)),
            ))
        },
    )))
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
