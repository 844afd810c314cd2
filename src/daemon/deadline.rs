//! Ends a call that outlasts its caller's deadline with `DeadlineExceeded`.
//!
//! tonic would say `Cancelled`. A caller that got that before its own clock ran out would not know
//! that the call had timed out.

use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::{Service, http};

/// A gRPC service whose calls are limited by their `grpc-timeout` headers.
#[derive(Clone)]
pub struct Deadlines<S>(pub S);

impl<S, B> Service<http::Request<B>> for Deadlines<S>
where
    S: Service<http::Request<B>, Response = http::Response<Body>>,
    S::Future: Send + 'static,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: http::Request<B>) -> Self::Future {
        let limit = request
            .headers()
            .get("grpc-timeout")
            .and_then(|value| parse(value.to_str().ok()?));
        let answer = self.0.call(request);
        let Some(limit) = limit else {
            return Box::pin(answer);
        };

        // Start the timer here and not at the first poll, so that it is due before tonic's.
        let answer = tokio::time::timeout(limit, answer);
        Box::pin(async {
            match answer.await {
                Ok(response) => response,
                Err(_) => {
                    let status = Status::deadline_exceeded("the caller's deadline has passed");
                    Ok(status.into_http())
                }
            }
        })
    }
}

/// Parses a `grpc-timeout` header, which is a count followed by one letter for its unit.
fn parse(timeout: &str) -> Option<Duration> {
    let (count, unit) = timeout.split_at_checked(timeout.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_call_that_is_too_slow_has_exceeded_its_deadline() {
        let never =
            tower::service_fn(|_| std::future::pending::<Result<http::Response<Body>, ()>>());
        let request = http::Request::builder()
            .header("grpc-timeout", "900u")
            .body(())
            .unwrap();
        let response = Deadlines(never).call(request).await.unwrap();
        assert_eq!(
            Status::from_header_map(response.headers()).unwrap().code(),
            tonic::Code::DeadlineExceeded
        );
        assert_eq!(
            ["2M", "", "5", "-1S"].map(parse),
            [Some(Duration::from_secs(120)), None, None, None]
        );
    }
}
