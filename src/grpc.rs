//! What the two gRPC edges share.

use anyhow::Result;
use futures_util::stream::{self, BoxStream, StreamExt};
use protocol::error::{Code, Failure};
use tonic::transport::server::UdsConnectInfo;
use tonic::{Request, Response, Status};

use crate::pod::{Event, Pods};
use crate::support::{detached, text};

pub type Answer<T> = Result<Response<T>, Status>;
pub type Stream<T> = BoxStream<'static, Result<T, Status>>;

/// The one place where an error is printed: to the caller, and once to the log.
pub fn to_status(error: anyhow::Error) -> Status {
    let failure = Failure::from_error(&error);
    // kubelet asks after things that have just been removed all the time.
    if failure.code() == Code::NotFound {
        tracing::debug!("{}", text::printable(&failure.message));
    } else {
        tracing::warn!("{}", text::printable(&failure.message));
    }
    Status::new(failure.code.into(), failure.message)
}

/// The process that made the call, for the log: `kubelet[812]`.
pub fn caller<T>(request: &Request<T>) -> String {
    let peer = request
        .extensions()
        .get::<UdsConnectInfo>()
        .and_then(|connection| connection.peer_cred);
    // A process outside our PID namespace has the number 0.
    let Some(pid) = peer.and_then(|peer| peer.pid()).filter(|pid| *pid != 0) else {
        return "unknown".into();
    };
    let name = std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
    format!("{}[{pid}]", text::printable(name.trim_end()))
}

pub fn answer<T>(outcome: Result<T>) -> Answer<T> {
    outcome.map(Response::new).map_err(to_status)
}

/// A call is dropped at the caller's deadline. A change must still finish or roll back, and its error be logged.
pub async fn change<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Answer<T> {
    detached(async move { Ok(answer(work.await)) })
        .await
        .unwrap_or_else(|error| Err(to_status(error)))
}

/// Those from now on that `describe` has words for. An error ends the stream, so no gap goes unnoticed.
pub fn events<T: Send + 'static>(pods: &Pods, describe: fn(Event) -> Option<T>) -> Stream<T> {
    let all = stream::unfold(pods.subscribe(), |mut events| async {
        Some((events.recv().await, events))
    });
    Box::pin(all.filter_map(move |event| async move {
        event
            .map(describe)
            .map_err(|_| Status::data_loss("events came faster than they were read"))
            .transpose()
    }))
}
