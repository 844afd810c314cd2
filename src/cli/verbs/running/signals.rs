//! Turns the signals that `nacelle run` gets into requests to stop its pod.

use std::convert::Infallible;

use anyhow::Result;
use futures_util::future::{self, select_all};
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::pods;
use crate::cli::support::{Cli, session};

/// The signals that ask for the pod to be stopped.
pub struct StopSignals(Vec<Signal>);

impl StopSignals {
    /// Listens for SIGINT and SIGTERM. If the pod `needs_caller`, to remove or to restart it, a
    /// hangup and SIGQUIT stop it too. Otherwise those end this process and leave the pod running.
    pub fn listen(needs_caller: bool) -> Result<Self> {
        let mut kinds = vec![SignalKind::interrupt(), SignalKind::terminate()];
        if needs_caller {
            let others = [SignalKind::hangup(), SignalKind::quit()];
            kinds.extend(others.into_iter().filter(|kind| !is_ignored(*kind)));
        }
        Ok(Self(
            kinds.into_iter().map(signal).collect::<Result<_, _>>()?,
        ))
    }

    /// Listens for nothing. It is for a pod that is left running.
    pub fn none() -> Self {
        Self(Vec::new())
    }

    /// Waits for one of the signals.
    pub async fn next(&mut self) {
        if self.0.is_empty() {
            return future::pending().await;
        }
        select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }

    /// Stops the pod with a grace period at the first signal, and with none at the second.
    pub async fn stop_pod(&mut self, cli: &Cli, pod_id: &str) -> Infallible {
        let stop = async |seconds| {
            // A failure is left to the caller's own connection to report.
            if let Ok(mut client) = session::reconnect(cli).await {
                let _ = pods::stop_in_order(&mut client, pod_id, seconds).await;
            }
        };
        self.next().await;
        let hurry = async {
            self.next().await;
            stop(Some(0)).await;
        };
        future::join(stop(None), hurry).await;
        future::pending().await
    }
}

/// Returns whether this process was started with the signal ignored, as by `nohup`.
fn is_ignored(kind: SignalKind) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let field = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = field.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok());
    mask.unwrap_or(0) & (1 << (kind.as_raw_value() - 1)) != 0
}
