//! What the daemon's gRPC services share.

use anyhow::Result;
use futures_util::stream::{self, BoxStream, StreamExt};
use protocol::error::{Code, Failure};
use tonic::transport::server::UdsConnectInfo;
use tonic::{Request, Response, Status};

use crate::image::Untrusted;
use crate::pod::{Event, EventBus};
use crate::support::{detached, text};

/// What a service's method returns.
pub type Answer<T> = Result<Response<T>, Status>;
/// The body of a streamed response.
pub type Stream<T> = BoxStream<'static, Result<T, Status>>;

/// Converts an error for the caller, and logs it. This is the only place that logs a call's error,
/// so each is logged once.
pub fn to_status(error: anyhow::Error) -> Status {
    let mut failure = Failure::from_error(&error);
    if error.is::<Untrusted>() {
        // kubelet shows this word as the reason only if it comes first, and with this code.
        let message = format!("SignatureValidationFailed: {}", failure.message);
        failure = Failure::new(Code::Unknown, message);
    }
    // `NotFound` is routine, because kubelet often asks about things that have just been removed.
    if failure.code() == Code::NotFound {
        tracing::debug!("{}", text::printable(&failure.message));
    } else {
        tracing::warn!("{}", text::printable(&failure.message));
    }
    Status::new(failure.code.into(), failure.message)
}

/// Returns the letters of the method's name, which is the last part of a request's path.
pub fn call_name(path: &str) -> String {
    let method = path.rsplit('/').next().unwrap_or_default();
    method.chars().filter(char::is_ascii_alphabetic).collect()
}

/// Names the process that made the call, for the log. An example is `kubelet[812]`.
pub fn caller<T>(request: &Request<T>) -> String {
    let peer = request
        .extensions()
        .get::<UdsConnectInfo>()
        .and_then(|connection| connection.peer_cred);
    // A process outside the daemon's PID namespace has the number 0.
    let pid = peer.and_then(|peer| peer.pid()).unwrap_or(0);
    if pid == 0 {
        return "unknown".into();
    }

    let name = std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
    format!("{}[{pid}]", text::printable(name.trim_end()))
}

/// Converts an outcome to a response, and logs it if it is an error.
pub fn answer<T>(outcome: Result<T>) -> Answer<T> {
    outcome.map(Response::new).map_err(to_status)
}

/// Runs work that changes something in a task of its own, and answers with its outcome.
///
/// A call is dropped at the caller's deadline. The change must still finish or roll back, and its
/// error must still be logged.
pub async fn change<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Answer<T> {
    match detached(async move { Ok(answer(work.await)) }).await {
        Ok(response) => response,
        Err(error) => Err(to_status(error)),
    }
}

/// Streams the events from now on, except those for which `describe` returns `None`. If the reader
/// falls behind, an error ends the stream, so that no gap goes unnoticed.
pub fn events<T: Send + 'static>(bus: &EventBus, describe: fn(Event) -> Option<T>) -> Stream<T> {
    let all = stream::unfold(bus.subscribe(), |mut events| async {
        Some((events.recv().await, events))
    });
    Box::pin(all.filter_map(move |event| async move {
        match event {
            Ok(event) => describe(event).map(Ok),
            Err(_) => Some(Err(Status::data_loss(
                "events came faster than they were read",
            ))),
        }
    }))
}
