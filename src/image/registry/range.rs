//! HTTP's `Range` and `Content-Range` headers.

use std::ops::Range;

use anyhow::Result;
use protocol::bail_with_code;
use reqwest::header::{CONTENT_RANGE, HeaderValue};
use reqwest::{Response, StatusCode};

/// Returns the `Range` that asks for these bytes.
pub fn closed(range: &Range<u64>) -> Result<HeaderValue> {
    Ok(format!("bytes={}-{}", range.start, range.end - 1).parse()?)
}

/// Returns the `Range` that asks for everything from an offset on.
pub fn open(from: u64) -> Result<HeaderValue> {
    Ok(format!("bytes={from}-").parse()?)
}

/// Returns whether the response says that it has exactly `range` of a blob of this size.
pub fn is_exactly(response: &Response, range: &Range<u64>, size: u64) -> bool {
    let Some((stated, total)) = content_range(response).and_then(|text| text.split_once('/'))
    else {
        return false;
    };
    let length = range.end - range.start;
    response.status() == StatusCode::PARTIAL_CONTENT
        && stated == format!("{}-{}", range.start, range.end - 1)
        && (total == "*" || total == size.to_string())
        && response.content_length().is_none_or(|sent| sent == length)
}

/// Returns the offset in the blob at which the response begins.
pub fn first_byte(response: &Response, asked: u64) -> Result<u64> {
    match stated_start(response) {
        Some(first) if first > asked => bail_with_code!(
            Unavailable,
            "it sent from byte {first}, and not from {asked}"
        ),
        Some(first) => Ok(first),
        None if response.status() == StatusCode::PARTIAL_CONTENT => Ok(asked),
        None => Ok(0),
    }
}

fn stated_start(response: &Response) -> Option<u64> {
    let (first, _) = content_range(response)?.split_once('-')?;
    first.parse().ok()
}

/// Returns the `Content-Range` without its unit.
fn content_range(response: &Response) -> Option<&str> {
    let header = response.headers().get(CONTENT_RANGE)?.to_str().ok()?;
    header.strip_prefix("bytes ")
}
