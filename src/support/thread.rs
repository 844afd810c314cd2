//! Threads for work that may block for as long as an outsider likes.

use anyhow::{Context, Result};
use tokio::runtime::Handle;
use tokio::sync::oneshot;

/// Runs `work` on a new thread, which goes on even if the caller is dropped.
///
/// Use this, and not [`super::blocking`], for work that waits for the network, a pipe or other such
/// work. The pool behind `blocking` is limited, and a pod cannot start or stop while it is full.
pub async fn outside_pool<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = oneshot::channel();
    let runtime = Handle::current();
    let span = tracing::Span::current();
    std::thread::Builder::new()
        .spawn(move || {
            let _in_runtime = runtime.enter();
            let _ = sender.send(span.in_scope(work));
        })
        .context("start a thread")?;
    receiver.await.context("a thread panicked")?
}
