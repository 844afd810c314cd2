//! Reads requests from one client's socket and writes replies to it, without ever blocking.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use anyhow::Result;
use linux::poller::{Interest, Poller};
use protocol::{Reply, Request, frame, reply};
use rustix::net::sockopt::set_socket_send_buffer_size;

use super::inbox::Inbox;
use super::limits::{LARGE_BUFFER, Quotas, SMALL_BUFFER};
use crate::engine::quota::Permit;

/// A client's socket, with a buffer for each direction.
pub struct Connection {
    socket: UnixStream,
    token: u64,
    /// This is `None` once the client's requests no longer matter. They are then read and dropped.
    inbox: Option<Inbox>,
    unsent: Vec<u8>,
    watched_for: Option<Interest>,
    quotas: Quotas,
    stream_permit: Option<Permit>,
    large_buffers_permit: Option<Permit>,
    long_request_permit: Option<Permit>,
    has_ended_replies: bool,
    /// Whether requests are held back until the task has taken the input that it was last sent.
    pub paused: bool,
    /// Whether the client will send nothing more.
    pub ended: bool,
    /// Whether nothing more can be sent to the client either.
    pub broken: bool,
}

impl Connection {
    /// Wraps a socket that has just been accepted, and that the poller will know by `token`.
    pub fn new(socket: UnixStream, token: u64, quotas: Quotas) -> Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            token,
            inbox: Some(Inbox::default()),
            unsent: Vec::new(),
            watched_for: None,
            quotas,
            stream_permit: None,
            large_buffers_permit: None,
            long_request_permit: None,
            has_ended_replies: false,
            paused: false,
            ended: false,
            broken: false,
        })
    }

    /// Makes this the connection of an exec, an attach or a dial. It begins with small buffers.
    pub fn become_stream(&mut self, permit: Permit) {
        self.stream_permit = Some(permit);
        self.resize_socket();
    }

    /// Returns whether [`Self::become_stream`] has been called.
    pub fn is_stream(&self) -> bool {
        self.stream_permit.is_some()
    }

    /// Returns how many bytes to read or write at a time.
    pub fn buffer_size(&self) -> usize {
        if self.large_buffers_permit.is_some() || self.long_request_permit.is_some() {
            LARGE_BUFFER
        } else {
            SMALL_BUFFER
        }
    }

    /// Gives large buffers to a stream that has filled a small one, if the pod has any to spare.
    fn enlarge_buffers(&mut self) {
        if self.is_stream()
            && self.large_buffers_permit.is_none()
            && let Some(permit) = self.quotas.large_buffers.take()
        {
            self.large_buffers_permit = Some(permit);
            self.resize_socket();
        }
    }

    fn resize_socket(&mut self) {
        // The kernel doubles the size, to allow for its own bookkeeping.
        let size = if self.large_buffers_permit.is_some() {
            2 * LARGE_BUFFER
        } else {
            SMALL_BUFFER
        };
        self.broken |= set_socket_send_buffer_size(&self.socket, size).is_err();
    }

    /// Reads and writes as much as the readiness that the poller reported allows.
    pub fn handle_readiness(&mut self, readiness: Interest, scratch: &mut [u8]) {
        if readiness.contains(Interest::EPOLLIN) && self.may_read() {
            self.read(scratch);
        } else {
            self.ended |= readiness.contains(Interest::EPOLLRDHUP);
            self.broken |= readiness.intersects(Interest::EPOLLHUP | Interest::EPOLLERR);
        }
        self.flush();
    }

    fn may_read(&self) -> bool {
        let has_room = !self.is_receiving_long_request() || self.long_request_permit.is_some();
        has_room && !self.paused && !self.ended
    }

    fn is_receiving_long_request(&self) -> bool {
        match &self.inbox {
            Some(inbox) => !self.paused && inbox.size() >= SMALL_BUFFER,
            None => false,
        }
    }

    fn read(&mut self, scratch: &mut [u8]) {
        let size = self.buffer_size().min(scratch.len());
        match self.socket.read(&mut scratch[..size]) {
            Ok(0) => self.ended = true,
            Ok(length) => {
                let Some(inbox) = &mut self.inbox else { return };
                inbox.add(&scratch[..length]);
                if length == size {
                    self.enlarge_buffers();
                }
            }
            Err(error) => self.broken |= error.kind() != ErrorKind::WouldBlock,
        }
    }

    /// Returns the next request that has arrived, unless the connection is paused.
    pub fn next_request(&mut self) -> Result<Option<Request>> {
        match &mut self.inbox {
            Some(inbox) if !self.paused => inbox.next_request(),
            _ => Ok(None),
        }
    }

    /// Drops the requests that have arrived, and all that will.
    pub fn ignore_requests(&mut self) {
        self.inbox = None;
        self.paused = false;
    }

    /// Sends a reply, and buffers what the socket does not take. A failure marks the connection as
    /// broken.
    pub fn send(&mut self, reply: reply::Kind) {
        self.broken |= frame::encode(&Reply::from(reply), &mut self.unsent).is_err();
        self.flush();
    }

    fn flush(&mut self) {
        while !self.unsent.is_empty() && !self.broken {
            match self.socket.write(&self.unsent) {
                Ok(written) => {
                    self.unsent.drain(..written);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return self.enlarge_buffers();
                }
                Err(_) => self.broken = true,
            }
        }
        self.unsent = Vec::new();
    }

    /// Returns whether any bytes are waiting for the client to make room.
    pub fn is_behind(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Returns how much memory those bytes take.
    pub fn unsent_size(&self) -> usize {
        self.unsent.capacity()
    }

    /// Tells the client that no more replies will come.
    pub fn end_replies(&mut self) {
        if !self.has_ended_replies {
            self.has_ended_replies = true;
            self.broken |= self.socket.shutdown(Shutdown::Write).is_err();
        }
    }

    /// Gives back the permit for a long request, unless one is being received.
    pub fn release_long_request_permit(&mut self) {
        if !self.is_receiving_long_request() {
            self.long_request_permit = None;
        }
    }

    /// Brings the poller up to date with what this connection waits for.
    pub fn watch(&mut self, poller: &Poller) -> Result<()> {
        if self.is_receiving_long_request() && self.long_request_permit.is_none() {
            self.long_request_permit = self.quotas.long_request.take();
        }

        let mut interest = Interest::empty();
        interest.set(Interest::EPOLLIN, self.may_read());
        interest.set(Interest::EPOLLRDHUP, !self.ended);
        interest.set(Interest::EPOLLOUT, self.is_behind());
        if self.watched_for != Some(interest) {
            self.watched_for = Some(interest);
            poller.watch(&self.socket, self.token, interest)?;
        }
        Ok(())
    }

    /// Shuts the socket down, so that the client sees the end at once even if a helper that was
    /// just forked still has a copy.
    pub fn close(self, poller: &Poller) {
        poller.forget(&self.socket);
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}
