//! When to ask the same host again after a passing fault.

use std::error::Error;
use std::io;
use std::time::Duration;

use reqwest::header::RETRY_AFTER;
use reqwest::{Response, StatusCode};

const MAX_RETRIES: u32 = 4;
const MAX_RETRIES_OF_SERVER_ERROR: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// A server that asks for a longer pause is not waited for. kubelet has a back-off of its own.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Where a host stands among those that can be asked.
#[derive(Clone, Copy, PartialEq)]
pub enum Turn {
    /// Nothing is waited for, since the next host is likely to be quicker.
    OthersFollow,
    LastResort,
}

/// The retries of one request.
pub struct Retries {
    turn: Turn,
    count: u32,
}

impl Retries {
    pub fn new(turn: Turn) -> Self {
        Self { turn, count: 0 }
    }

    /// Whether to ask again after this answer. If so, the pause has been made.
    pub async fn after_answer(&mut self, response: &Response) -> bool {
        let limit = match response.status() {
            StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS => MAX_RETRIES,
            StatusCode::NOT_IMPLEMENTED => 0,
            status if status.is_server_error() && self.turn == Turn::LastResort => {
                MAX_RETRIES_OF_SERVER_ERROR
            }
            _ => 0,
        };
        self.pause(limit, asked_pause(response)).await
    }

    /// Whether to ask again after no answer came. If so, the pause has been made.
    pub async fn after_failure(&mut self, failure: &anyhow::Error) -> bool {
        let limit = match failure.downcast_ref::<reqwest::Error>() {
            Some(cause) if self.turn == Turn::LastResort => retries_after(cause),
            _ => 0,
        };
        self.pause(limit, None).await
    }

    async fn pause(&mut self, limit: u32, asked: Option<Duration>) -> bool {
        if self.count >= limit {
            return false;
        }
        if self.turn == Turn::LastResort {
            tokio::time::sleep(asked.unwrap_or(FIRST_PAUSE * (1 << self.count))).await;
        }
        self.count += 1;
        true
    }
}

fn asked_pause(response: &Response) -> Option<Duration> {
    let seconds = response
        .headers()
        .get(RETRY_AFTER)?
        .to_str()
        .ok()?
        .parse()
        .ok()?;
    Some(Duration::from_secs(seconds)).filter(|pause| *pause <= LONGEST_PAUSE)
}

/// A connection that was made and then broke is worth another. One that was refused, or failed a check, is not.
fn retries_after(failure: &reqwest::Error) -> u32 {
    if failure.is_timeout() {
        // Each of these has taken long.
        return u32::from(!failure.is_connect());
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

/// The error and all that is behind it. `source` alone would skip an error that is wrapped in an `io::Error`.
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
