//! Asking a busy server again.

use std::time::Duration;

use reqwest::header::RETRY_AFTER;
use reqwest::{Response, StatusCode};

const MAX_RETRIES: u32 = 3;
const MAX_DELAY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Backoff {
    retries: u32,
}

impl Backoff {
    /// False, at once, if this answer is the last word.
    pub async fn wait_after(&mut self, response: &Response) -> bool {
        let status = response.status();
        if !(status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS) || self.retries == MAX_RETRIES {
            return false;
        }
        let asked = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        tokio::time::sleep(
            asked.map_or(Duration::from_millis(250 << self.retries), Duration::from_secs).min(MAX_DELAY),
        )
        .await;
        self.retries += 1;
        true
    }
}
