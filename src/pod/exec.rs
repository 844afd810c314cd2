//! Running a command in an app and collecting its output, as probes and lifecycle hooks do.

use std::time::Duration;

use anyhow::{Context, Result};
use protocol::{Exec, bail_with_code, reply, request};
use tokio::time::timeout;

use super::client::{Call, Replies};
use super::{App, Pods};

/// For both streams together, so that the answer fits in the 16 MiB that CRI clients accept. The rest is dropped.
const MAX_OUTPUT: usize = (16 << 20) - 1024;
/// How long a command that has timed out may take to die, before the caller is told anyway.
const KILL_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Finished {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub exit_code: i32,
}

impl Pods {
    /// If the time runs out or the caller goes away, the command is killed with all that it has started.
    /// With `await_output`, the call also waits for children in the background that keep the output open.
    pub async fn run_command(
        &self,
        app: &App,
        args: Vec<String>,
        limit: Option<Duration>,
        await_output: bool,
    ) -> Result<Finished> {
        let run = async {
            app.expect_running()?;
            let exec = Exec {
                app: app.id.clone(),
                args,
                track_descendants: true,
                await_output,
                ..Exec::default()
            };
            let Some(Call {
                requests,
                mut replies,
            }) = app.pod.stage1.connect(request::Kind::Exec(exec)).await?
            else {
                bail_with_code!(FailedPrecondition, "it is not running");
            };
            let Some(limit) = limit else {
                return collect(&mut replies).await;
            };
            if let Ok(finished) = timeout(limit, collect(&mut replies)).await {
                return finished;
            }
            drop(requests);
            let _ = timeout(KILL_PATIENCE, collect(&mut replies)).await;
            bail_with_code!(
                DeadlineExceeded,
                "the command timed out after {}s",
                limit.as_secs()
            )
        };
        run.await.with_context(|| format!("exec in {app}"))
    }
}

async fn collect(replies: &mut Replies) -> Result<Finished> {
    let mut finished = Finished::default();
    loop {
        let room = MAX_OUTPUT - finished.stdout.len() - finished.stderr.len();
        let (stream, bytes) = match replies.expect().await? {
            reply::Kind::Stdout(bytes) => (&mut finished.stdout, bytes),
            reply::Kind::Stderr(bytes) => (&mut finished.stderr, bytes),
            reply::Kind::Exit(exit_code) => {
                return Ok(Finished {
                    exit_code,
                    ..finished
                });
            }
            _ => continue,
        };
        stream.extend_from_slice(&bytes[..bytes.len().min(room)]);
    }
}
