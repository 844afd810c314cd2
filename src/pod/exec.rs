//! Runs a command in an app and collects its output, for probes and lifecycle hooks.

use std::time::Duration;

use anyhow::{Context, Result};
use protocol::{Exec, bail_with_code, capability, reply, request};
use tokio::time::timeout;

use super::App;
use super::client::{Call, Replies};

/// The most output that is kept, for both streams together. The rest is dropped, so that the answer
/// fits in the 16 MiB that CRI clients accept.
const MAX_OUTPUT: usize = (16 << 20) - 1024;
/// How long a command that has timed out may take to die, before the caller is told anyway.
const KILL_TIMEOUT: Duration = Duration::from_secs(2);

/// The output and exit code of a command that has ended.
#[derive(Default)]
pub struct Finished {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub exit_code: i32,
}

impl App {
    /// Runs a command in the app, and returns once it has exited.
    ///
    /// If the time runs out or the caller goes away, the command is killed with all that it has
    /// started. With `await_output`, this also waits for background children that keep the output
    /// open.
    pub async fn run_command(
        &self,
        args: Vec<String>,
        limit: Option<Duration>,
        await_output: bool,
    ) -> Result<Finished> {
        let exec = Exec {
            app: self.id.clone(),
            args,
            track_descendants: true,
            await_output,
            ..Exec::default()
        };
        run_to_end(self, exec, limit)
            .await
            .with_context(|| format!("exec in {self}"))
    }
}

/// Sends the command to the app's supervisor, and waits for its exit for at most `limit`.
async fn run_to_end(app: &App, exec: Exec, limit: Option<Duration>) -> Result<Finished> {
    app.expect_running()?;
    if exec.await_output {
        app.pod.expect_capabilities(&[capability::AWAIT_OUTPUT])?;
    }
    let Some(call) = app.pod.socket.connect(request::Kind::Exec(exec)).await? else {
        bail_with_code!(FailedPrecondition, "it is not running");
    };
    let Call {
        requests,
        mut replies,
    } = call;

    let Some(limit) = limit else {
        return collect_output(&mut replies).await;
    };
    if let Ok(finished) = timeout(limit, collect_output(&mut replies)).await {
        return finished;
    }

    // The time is up. Closing our half of the call makes the supervisor kill the command.
    drop(requests);
    let _ = timeout(KILL_TIMEOUT, collect_output(&mut replies)).await;
    bail_with_code!(
        DeadlineExceeded,
        "the command timed out after {}s",
        limit.as_secs()
    )
}

/// Reads replies until the command exits, and keeps the first [`MAX_OUTPUT`] bytes of its output.
async fn collect_output(replies: &mut Replies) -> Result<Finished> {
    let mut finished = Finished::default();
    loop {
        let room = MAX_OUTPUT - finished.stdout.len() - finished.stderr.len();
        let (stream, bytes) = match replies.expect().await? {
            reply::Kind::Stdout(bytes) => (&mut finished.stdout, bytes),
            reply::Kind::Stderr(bytes) => (&mut finished.stderr, bytes),
            reply::Kind::Exit(exit_code) => {
                finished.exit_code = exit_code;
                return Ok(finished);
            }
            _ => continue,
        };
        stream.extend_from_slice(&bytes[..bytes.len().min(room)]);
    }
}
