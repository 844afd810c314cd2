//! A call that outlasts its caller's deadline ends as `DeadlineExceeded`. tonic would say `Cancelled`, and callers that
//! hear of it before their own clock runs out would not know it for a timeout.

use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::{Service, http};

#[derive(Clone)]
pub struct Deadlines<S>(pub S);

impl<S: Service<http::Request<B>, Response = http::Response<Body>, Future: Send + 'static>, B>
    Service<http::Request<B>> for Deadlines<S>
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
        // Set here and not when first polled, so that it is due before tonic's timer.
        let answer = tokio::time::timeout(limit, answer);
        Box::pin(async {
            answer.await.unwrap_or_else(|_| {
                Ok(Status::deadline_exceeded("the caller's deadline has passed").into_http())
            })
        })
    }
}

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
