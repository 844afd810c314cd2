//! Fetches the next parts of a large blob on connections of their own, since a cloud's storage
//! limits the speed of each connection.
//!
//! This only ever helps. A part that fails leaves a gap, which [`Blob`](super::Blob) fetches in the
//! ordinary way, with its retries and its other hosts.

use std::collections::VecDeque;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::future::{MaybeDone, maybe_done};
use reqwest::header::{HeaderMap, RANGE};
use reqwest::{Response, Url};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio_util::task::AbortOnDropHandle;

use super::body::Body;
use super::stall::StallDetector;
use super::{Source, range};

/// The length of a part.
pub const PART_SIZE: u64 = 4 << 20;
/// How many parts of one blob are fetched at once, less one for each that has failed.
const PARTS_OF_A_BLOB: usize = 8;
/// A server that takes longer to answer probably keeps further connections waiting.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

/// The parts that all pulls together may have in memory. Nobody waits for a place here.
static WINDOW: Semaphore = Semaphore::const_new(10);

/// How many blobs are being downloaded.
static DOWNLOADS: AtomicUsize = AtomicUsize::new(0);
/// With more downloads than this, the window is closed. They have enough connections between them,
/// and their unpackers need the memory.
const MAX_DOWNLOADS_WITH_PARTS: usize = 10;

/// Counts towards [`DOWNLOADS`] until it is dropped.
struct Download(());

impl Default for Download {
    fn default() -> Self {
        DOWNLOADS.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        DOWNLOADS.fetch_sub(1, Relaxed);
    }
}

/// Where a blob's parts are to be had.
#[derive(Clone)]
pub struct Location {
    pub source: Arc<Source>,
    /// The blob's URL at that host.
    pub url: Url,
    /// Where that has last redirected to. Such a URL expires.
    pub direct_url: Url,
    pub headers: HeaderMap,
    /// The size of the whole blob.
    pub size: u64,
    pub stall_timeout: Duration,
}

/// The parts of one blob that are being fetched, or are waiting to be read.
#[derive(Default)]
pub struct ReadAhead {
    /// This is set once a host has answered a range correctly.
    location: Option<Location>,
    /// The parts, in order.
    parts: VecDeque<Part>,
    failures: usize,
    _download: Download,
}

struct Part {
    range: Range<u64>,
    task: MaybeDone<AbortOnDropHandle<Option<Fetched>>>,
}

/// A part's bytes, which keep their place in the window until they are dropped.
struct Fetched {
    content: Vec<u8>,
    direct_url: Url,
    _place: SemaphorePermit<'static>,
}

impl AsRef<[u8]> for Fetched {
    fn as_ref(&self) -> &[u8] {
        &self.content
    }
}

impl ReadAhead {
    /// Sets where further parts are fetched from. With `None`, it drops the parts that it has.
    pub fn set_location(&mut self, location: Option<Location>) {
        if location.is_none() {
            self.parts.clear();
        }
        self.location = location;
    }

    /// Returns whether no pull can start a part at the moment.
    pub fn is_window_full() -> bool {
        WINDOW.available_permits() == 0 || DOWNLOADS.load(Relaxed) > MAX_DOWNLOADS_WITH_PARTS
    }

    /// Returns the offset of the first part, if there is one.
    pub fn start(&self) -> Option<u64> {
        self.parts.front().map(|part| part.range.start)
    }

    /// Counts a part that has failed.
    pub fn count_failure(&mut self) {
        self.failures += 1;
    }

    /// Returns whether so many parts have failed that no more are fetched.
    pub fn has_given_up(&self) -> bool {
        self.failures >= PARTS_OF_A_BLOB
    }

    /// Starts as many further parts as there is room for. The caller has all before `offset`, or is
    /// fetching it.
    pub fn fill_window(&mut self, offset: u64) {
        let Some(location) = &self.location else {
            return;
        };
        let mut start = self.parts.back().map_or(offset, |part| part.range.end);
        while start < location.size
            && self.parts.len() + self.failures < PARTS_OF_A_BLOB
            && !Self::is_window_full()
            && let Ok(place) = WINDOW.try_acquire()
        {
            let range = start..location.size.min(start + PART_SIZE);
            start = range.end;
            let fetch = fetch_part(location.clone(), range.clone(), place);
            let task = maybe_done(AbortOnDropHandle::new(tokio::spawn(fetch)));
            self.parts.push_back(Part { range, task });
        }
    }

    /// Waits for the part that starts at `offset`. Returns `None` if there is none, or it has failed.
    pub async fn take(&mut self, offset: u64) -> Option<Bytes> {
        if self.start() != Some(offset) {
            return None;
        }
        let mut task = self.parts.pop_front()?.task;
        (&mut task).await;
        if let Some(Ok(Some(fetched))) = Pin::new(&mut task).take_output() {
            if let Some(location) = &mut self.location {
                location.direct_url = fetched.direct_url.clone();
            }
            return Some(Bytes::from_owner(fetched));
        }

        // The host may limit connections, so let the others end before the caller opens one.
        self.count_failure();
        for part in &mut self.parts {
            (&mut part.task).await;
        }
        None
    }
}

async fn fetch_part(
    location: Location,
    range: Range<u64>,
    place: SemaphorePermit<'static>,
) -> Option<Fetched> {
    match try_fetch_part(&location, &range).await {
        Ok((content, direct_url)) => Some(Fetched {
            content,
            direct_url,
            _place: place,
        }),
        Err(error) => {
            let host = &location.source.endpoint;
            tracing::debug!("fetch bytes {range:?} from {host}: {error:#}");
            None
        }
    }
}

async fn try_fetch_part(location: &Location, range: &Range<u64>) -> Result<(Vec<u8>, Url)> {
    let mut answer = request_part(location, &location.direct_url, range).await;
    if answer.is_err() && location.direct_url != location.url {
        answer = request_part(location, &location.url, range).await;
    }
    let response = answer?;
    let direct_url = response.url().clone();

    let length = usize::try_from(range.end - range.start)?;
    let mut content = Vec::with_capacity(length);
    let mut body = Body::raw(response);
    let mut stall_detector = StallDetector::new(location.stall_timeout);
    while let Some(chunk) = stall_detector.chunk(&mut body).await? {
        ensure!(chunk.len() <= length - content.len(), "it has sent more");
        content.extend_from_slice(&chunk);
    }
    ensure!(content.len() == length, "it has sent less");
    Ok((content, direct_url))
}

async fn request_part(location: &Location, url: &Url, range: &Range<u64>) -> Result<Response> {
    let mut headers = location.headers.clone();
    headers.insert(RANGE, range::closed(range)?);
    let request = location.source.endpoint.get_once(url, &headers);
    let response = tokio::time::timeout(ANSWER_TIMEOUT, request)
        .await
        .context("it has not answered")??;
    ensure!(
        range::is_exactly(&response, range, location.size),
        "it has answered with {} and not with that range",
        response.status()
    );
    Ok(response)
}
