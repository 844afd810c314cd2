//! Small tools that every layer uses.

pub mod backoff;
pub mod disk;
pub mod go;
pub mod id;
pub mod keyed_lock;
pub mod number;
pub mod text;
pub mod thread;
pub mod tree;

use anyhow::{Context, Result};
use tracing::{Instrument, Span};

/// The target of the spans that only traces have. They are disabled unless there is a collector.
pub const TRACES: &str = "traces";

/// Returns the span for one step of a call. Do not look a pod or an app up inside it, since that
/// would not name them in the log.
pub fn step(name: impl std::fmt::Display) -> Span {
    tracing::trace_span!(target: TRACES, "step", name = %name)
}

/// Runs `work` on a thread that may block, so that file I/O does not hold up the async threads.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let span = Span::current();
    tokio::task::spawn_blocking(move || span.in_scope(work))
        .await
        .context("a worker thread panicked")?
}

/// Runs `work` on a new thread and waits for it. This is for work that leaves its thread in another
/// namespace, so that the thread must not be used again.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().ok().context("a thread panicked")?
    })
}

/// Runs `work` to its end, even if the caller is dropped first.
pub async fn detached<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(work.in_current_span())
        .await
        .context("a task panicked")?
}
