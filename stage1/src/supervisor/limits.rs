//! Bounds what clients can make the supervisor hold.
//!
//! The supervisor's memory counts against its pod's limit, and so do the kernel's buffers for what
//! it writes to a socket. So each limit here is for the whole pod. A **stream** is the connection
//! of an exec, an attach or a dial.

use anyhow::Result;
use protocol::error_with_code;

use crate::engine::quota::{Permit, Quota};

/// The most connections that are open at once. Others wait to be accepted. Streams cannot use them
/// all up, so the daemon can always reach the supervisor.
pub const MAX_CONNECTIONS: usize = 1024;
/// The most streams, not counting those of probes.
const MAX_STREAMS: usize = 256;
/// The most probes. They are counted apart, so that users' streams cannot make a probe fail.
const MAX_PROBES: usize = 256;
/// How many streams may have large buffers.
const MAX_LARGE_STREAMS: usize = 4;

/// How many bytes a connection reads or writes at a time, to begin with.
pub const SMALL_BUFFER: usize = 4 << 10;
/// The same for a stream that has filled its small buffers, and has been allowed large ones.
pub const LARGE_BUFFER: usize = 64 << 10;

/// How much of the apps' output is kept for attached clients that are behind.
pub const MAX_ATTACH_BACKLOG: usize = 1 << 20;
/// While the connections hold more unsent bytes than this, execs and dials are read in small
/// pieces. Each holds at most one piece, since its output waits while its client is behind.
pub const MAX_UNSENT_IN_LARGE_PIECES: usize = 512 << 10;

/// The permits that a pod's connections share.
#[derive(Clone)]
pub struct Quotas {
    streams: Quota,
    probes: Quota,
    pub large_buffers: Quota,
    /// A request can have megabytes, so only one that exceeds a small buffer is received at a time.
    pub long_request: Quota,
}

impl Quotas {
    /// Returns quotas of which nothing is taken.
    pub fn new() -> Self {
        Self {
            streams: Quota::new(MAX_STREAMS),
            probes: Quota::new(MAX_PROBES),
            large_buffers: Quota::new(MAX_LARGE_STREAMS),
            long_request: Quota::new(1),
        }
    }

    /// Returns the permit for a user's stream, or an error that names the limit.
    pub fn admit_stream(&self) -> Result<Permit> {
        self.streams.take().ok_or_else(|| {
            error_with_code!(
                ResourceExhausted,
                "the pod has reached its limit of {MAX_STREAMS} exec, attach and port-forward \
                 connections"
            )
        })
    }

    /// Returns the permit for a probe's stream, or an error that names the limit.
    pub fn admit_probe(&self) -> Result<Permit> {
        self.probes.take().ok_or_else(|| {
            error_with_code!(
                ResourceExhausted,
                "the pod has reached its limit of {MAX_PROBES} probes and lifecycle hooks"
            )
        })
    }
}
