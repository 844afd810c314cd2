//! Decides when to repeat a request to the same host after a temporary fault.

use std::error::Error;
use std::io;
use std::time::Duration;

use reqwest::header::RETRY_AFTER;
use reqwest::{Response, StatusCode};

const MAX_RETRIES: u32 = 4;
const MAX_RETRIES_OF_SERVER_ERROR: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// A `Retry-After` that is longer than this is ignored. kubelet has a back-off of its own.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Whether there is something else to try if a request fails.
#[derive(Clone, Copy, PartialEq)]
pub enum Fallback {
    /// There is, such as the next host. That is likely to be quicker, so retries do not pause.
    Available,
    /// This request is the last resort.
    Exhausted,
}

/// The retries of one request.
pub struct Retries {
    fallback: Fallback,
    count: u32,
}

impl Retries {
    /// Starts with no retries counted.
    pub fn new(fallback: Fallback) -> Self {
        Self { fallback, count: 0 }
    }

    /// Returns whether to retry after this response, and if so makes any pause that is due first.
    pub async fn after_answer(&mut self, response: &Response) -> bool {
        let limit = match response.status() {
            StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS => MAX_RETRIES,
            StatusCode::NOT_IMPLEMENTED => 0,
            status if status.is_server_error() && self.fallback == Fallback::Exhausted => {
                MAX_RETRIES_OF_SERVER_ERROR
            }
            _ => 0,
        };
        self.pause(limit, requested_pause(response)).await
    }

    /// Returns whether to retry after no response came, and if so makes any pause that is due
    /// first.
    pub async fn after_failure(&mut self, failure: &anyhow::Error) -> bool {
        let limit = match failure.downcast_ref::<reqwest::Error>() {
            Some(cause) if self.fallback == Fallback::Exhausted => max_retries_after(cause),
            _ => 0,
        };
        self.pause(limit, None).await
    }

    /// Counts a retry and waits until it is due. Returns false if `limit` has been reached.
    async fn pause(&mut self, limit: u32, requested: Option<Duration>) -> bool {
        if self.count >= limit {
            return false;
        }
        if self.fallback == Fallback::Exhausted {
            let back_off = FIRST_PAUSE * (1 << self.count);
            tokio::time::sleep(requested.unwrap_or(back_off)).await;
        }
        self.count += 1;
        true
    }
}

/// Returns the pause in the `Retry-After` header, unless it is too long.
fn requested_pause(response: &Response) -> Option<Duration> {
    let header = response.headers().get(RETRY_AFTER)?.to_str().ok()?;
    let pause = Duration::from_secs(header.parse().ok()?);
    if pause > LONGEST_PAUSE {
        return None;
    }
    Some(pause)
}

/// Returns how many retries a failure deserves. A connection that was made and then broke is
/// retried. One that was refused, or failed a check, is not.
fn max_retries_after(failure: &reqwest::Error) -> u32 {
    if failure.is_timeout() {
        // Each timeout takes long, so there is one retry at most.
        return if failure.is_connect() { 0 } else { 1 };
    }

    let was_cut = causes(failure).any(|cause| {
        let kind = cause.downcast_ref::<io::Error>().map(io::Error::kind);
        matches!(
            kind,
            Some(io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset)
        )
    });
    if was_cut || !failure.is_connect() {
        MAX_RETRIES
    } else {
        0
    }
}

/// Returns the error and all of its causes. `source` alone would skip an error that is wrapped in
/// an `io::Error`.
pub fn causes<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| {
        match error.downcast_ref::<io::Error>() {
            Some(wrapper) => wrapper
                .get_ref()
                .map(|inner| inner as &(dyn Error + 'static)),
            None => error.source(),
        }
    })
}
