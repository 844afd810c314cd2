//! Gives each gRPC call a span, so that every line that it logs names the call, its pod and its app.
//! Around that is another span, which continues the caller's trace.

use std::task::{Context, Poll};
use std::time::Instant;

use futures_util::future::BoxFuture;
use tonic::codegen::{Service, http};
use tonic::{Code, Status};
use tracing::Instrument;
use tracing::field::Empty;

use crate::grpc::call_name;
use crate::support::TRACES;

/// A gRPC service whose calls each run in a span.
#[derive(Clone)]
pub struct Spans<S>(pub S);

impl<S, B, R> Service<http::Request<B>> for Spans<S>
where
    S: Service<http::Request<B>, Response = http::Response<R>>,
    S::Future: Send + 'static,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: http::Request<B>) -> Self::Future {
        let traced = tracing::trace_span!(
            target: TRACES,
            "traced call",
            name = request.uri().path().trim_start_matches('/'),
            traceparent = traceparent(&request),
            error = Empty,
        );
        // The span has the highest level, so that no log level hides it. The pod and the app are
        // filled in when the call looks them up.
        let method = call_name(request.uri().path());
        let span = tracing::error_span!(parent: &traced, "call", %method, pod = Empty, app = Empty);

        let start = Instant::now();
        let answer = self.0.call(request);
        let logged = async move {
            tracing::debug!("Received");
            let response = answer.await;
            tracing::debug!(took = ?start.elapsed(), "Answered");
            if let Ok(response) = &response
                && !traced.is_disabled()
                && let Some(status) = Status::from_header_map(response.headers())
                && status.code() != Code::Ok
            {
                traced.record("error", status.message());
            }
            response
        };
        Box::pin(logged.instrument(span))
    }
}

/// Returns the header in which the caller names its own span. It is empty if there is none.
fn traceparent<B>(request: &http::Request<B>) -> &str {
    let header = request.headers().get("traceparent");
    header.and_then(|value| value.to_str().ok()).unwrap_or("")
}
