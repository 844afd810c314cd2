//! Unpacks each layer in a process of its own, the **unpacker**, since a layer is a stranger's
//! archive.
//!
//! The unpacker is this same program. It gets the blob on its standard input. Its standard output
//! is a socket, on which it asks about the layers below, and reports how it has fared. This file
//! is the daemon's side, and `child` is the unpacker's.

mod child;
mod confine;
mod wire;

use std::os::fd::OwnedFd;
use std::path::Path;
use std::pin::pin;
use std::process::{ExitStatus, Stdio};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use protocol::error::Failure;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStdin, Command};
use tokio::sync::{Mutex, MutexGuard};
use tokio_util::sync::CancellationToken;

pub use self::child::main;
pub use self::confine::{confine_to, mount_read_only};
use self::wire::{Answer, DaemonEnd, Message, Question};
use super::stack::Place;
use super::unpack::{Expected, Lower, LowerLayers, MAX_FRAME_HEADER, has_long_window};
use crate::launch::Launcher;
use crate::support::{blocking, text, tree};

/// The first argument that makes `nacelle` an unpacker.
pub const VERB: &str = "unpack-layer";

/// The unpacker of a blob this large is moved to the slice for pulls. That of a smaller one would
/// end before systemd had moved it.
const LARGE_BLOB: u64 = 8 << 20;
const EARLY_SYNC_PAUSE: Duration = Duration::from_millis(150);
/// An early sync needs this much more of the blob, so that a small or slow pull makes none or few.
const EARLY_SYNC_BYTES: usize = 8 << 20;
const PIPE_SIZE: usize = 256 << 10;
const MAX_LAST_WORDS: u64 = 1 << 10;

/// Lets only one unpacker have a long zstd window at a time, since even a tiny layer can fill its
/// whole window.
static LONG_WINDOW: Mutex<()> = Mutex::const_new(());

/// One early sync serves all the layers that are being unpacked.
static EARLY_SYNC: Mutex<()> = Mutex::const_new(());

/// The unpacking of one layer.
pub struct Unpacking<'a> {
    pub expected: Expected,
    /// The size of the blob.
    pub size: u64,
    /// The empty directory for the layer's files.
    pub target: &'a Path,
    pub place: Place<'a>,
    pub launcher: &'a Launcher,
    pub cancel: &'a CancellationToken,
}

impl Unpacking<'_> {
    /// Unpacks and verifies `blob`. Whatever the outcome, the unpacker has ended when this returns.
    pub async fn run(&self, blob: impl Stream<Item = Result<Bytes>>) -> Result<()> {
        let (socket, unpackers_end) = DaemonEnd::pair()?;
        let mut unpacker = self.spawn(unpackers_end).context("start the unpacker")?;
        let input = unpacker.stdin.take().context("the unpacker has no input")?;
        let pid = unpacker.id().context("the unpacker has no PID")?;
        let _scope = (self.size >= LARGE_BLOB).then(|| self.launcher.move_to_pulls_slice(pid));

        let mut long_window = None;
        let unsynced = AtomicUsize::new(0);
        let blob = blob.inspect_ok(|chunk| {
            unsynced.fetch_add(chunk.len(), Relaxed);
        });
        let until_exit = async {
            self.serve(&socket).await?;
            unpacker.wait().await.context("wait for the unpacker")
        };
        let outcome = tokio::select! {
            exited = until_exit => exited,
            Err(error) = self.feed(blob, input, &mut long_window) => Err(error),
            Err(error) = self.sync_meanwhile(&unsynced) => Err(error),
            () = self.cancel.cancelled() => Err(anyhow!("the pull was cancelled")),
        };
        if outcome.is_err() {
            unpacker.kill().await.context("kill the unpacker")?;
        }

        let status = outcome?;
        if !status.success() {
            return Err(describe_crash(unpacker, status).await);
        }
        Ok(())
    }

    fn spawn(&self, socket: OwnedFd) -> Result<Child> {
        // This path names the running program even after an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("nacelle")
            .arg(VERB)
            .arg(self.target)
            .arg(serde_json::to_string(&self.expected)?)
            .stdin(Stdio::piped())
            .stdout(socket)
            .stderr(Stdio::piped())
            .kill_on_drop(true);

        // The daemon's environment may have a proxy's password.
        command.env_clear();
        if let Some(path) = std::env::var_os("LD_LIBRARY_PATH") {
            command.env("LD_LIBRARY_PATH", path);
        }
        Ok(command.spawn()?)
    }

    /// Writes the blob to the unpacker. It fails only if the blob does.
    async fn feed(
        &self,
        blob: impl Stream<Item = Result<Bytes>>,
        mut input: ChildStdin,
        long_window: &mut Option<MutexGuard<'static, ()>>,
    ) -> Result<()> {
        // A larger pipe only saves wake-ups, and a daemon without root may be refused one.
        let _ = rustix::pipe::fcntl_setpipe_size(&input, PIPE_SIZE);

        let mut blob = pin!(blob);
        let mut head = Vec::new();
        while let Some(chunk) = blob.try_next().await? {
            let missing = MAX_FRAME_HEADER - head.len();
            head.extend(chunk.iter().take(missing));
            if long_window.is_none() && has_long_window(&head) {
                // A lower layer may need the lock too.
                self.place.wait_for_lower().await;
                *long_window = Some(LONG_WINDOW.lock().await);
            }
            if input.write_all(&chunk).await.is_err() {
                // The unpacker has ended, and its own report says why.
                break;
            }
        }
        Ok(())
    }

    /// Answers the unpacker until it ends, or reports a failure.
    async fn serve(&self, socket: &DaemonEnd) -> Result<()> {
        let mut has_warned = false;
        while let Some(message) = socket.receive().await? {
            match message {
                Message::Question(question) => {
                    let look = move |lower: &mut LowerLayers| answer(lower, &question);
                    let found = self.place.with_lower(look).await;
                    socket.send(found.context("read the layers below")?).await?;
                }
                Message::Warning(_) if has_warned => {}
                Message::Warning(warning) => {
                    has_warned = true;
                    tracing::warn!("{}", text::printable(&warning));
                }
                Message::Failure(code, message) => return Err(Failure { code, message }.into()),
            }
        }
        Ok(())
    }

    /// Keeps the disk busy with the small files and the directories that have been written so far.
    /// The unpacker itself starts the writing of large files.
    async fn sync_meanwhile(&self, unsynced: &AtomicUsize) -> Result<()> {
        loop {
            tokio::time::sleep(EARLY_SYNC_PAUSE).await;
            if unsynced.load(Relaxed) < EARLY_SYNC_BYTES {
                continue;
            }
            let Ok(turn) = EARLY_SYNC.try_lock() else {
                continue;
            };
            unsynced.store(0, Relaxed);
            let dir = self.target.to_owned();
            blocking(move || {
                tree::sync_early(&dir);
                drop(turn);
                Ok(())
            })
            .await?;
        }
    }
}

fn answer(lower: &mut LowerLayers, question: &Question) -> Result<Option<Answer>> {
    let found = match question {
        Question::Root(depth) => return Ok(lower.root(*depth)?.map(Answer::directory)),
        Question::Find(path) => lower.find(path)?,
        Question::Follow(path) => lower.follow(path)?,
    };
    Ok(found.map(Answer::of).transpose()?)
}

/// Returns the error for an unpacker that has ended without a report.
async fn describe_crash(mut unpacker: Child, status: ExitStatus) -> anyhow::Error {
    let mut last_words = Vec::new();
    if let Some(errors) = unpacker.stderr.take() {
        let mut errors = errors.take(MAX_LAST_WORDS);
        let _ = errors.read_to_end(&mut last_words).await;
    }
    match String::from_utf8_lossy(&last_words).trim() {
        "" => anyhow!("the unpacker has ended with {status}"),
        words => anyhow!("the unpacker has ended with {status}: {words}"),
    }
}
