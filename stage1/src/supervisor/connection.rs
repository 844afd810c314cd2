//! Reads requests from one client's socket and writes replies to it, without ever blocking.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use anyhow::Result;
use linux::poller::{Interest, Poller};
use protocol::{Reply, Request, frame, reply};

/// A client's socket, with a buffer for each direction.
pub struct Connection {
    socket: UnixStream,
    token: u64,
    received: Vec<u8>,
    unsent: Vec<u8>,
    watched_for: Option<Interest>,
    /// Whether requests are held back until the task has taken the last one's input.
    pub paused: bool,
    /// Whether the client will send nothing more.
    pub ended: bool,
    /// Whether nothing more can be sent to the client either.
    pub broken: bool,
}

impl Connection {
    pub fn new(socket: UnixStream, token: u64) -> Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            token,
            received: Vec::new(),
            unsent: Vec::new(),
            watched_for: None,
            paused: false,
            ended: false,
            broken: false,
        })
    }

    /// Reads and writes as much as the readiness that the poller reported allows.
    pub fn handle_readiness(&mut self, readiness: Interest, scratch: &mut [u8]) {
        if readiness.contains(Interest::EPOLLIN) && !self.paused && !self.ended {
            match self.socket.read(scratch) {
                Ok(0) => self.ended = true,
                Ok(length) => self.received.extend_from_slice(&scratch[..length]),
                Err(error) => self.broken |= error.kind() != ErrorKind::WouldBlock,
            }
        } else {
            self.ended |= readiness.contains(Interest::EPOLLRDHUP);
            self.broken |= readiness.intersects(Interest::EPOLLHUP | Interest::EPOLLERR);
        }
        self.flush();
    }

    /// Returns the next request that has arrived whole, unless the connection is paused.
    pub fn next_request(&mut self) -> Result<Option<Request>> {
        if self.paused {
            return Ok(None);
        }
        frame::decode(&mut self.received)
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
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(_) => self.broken = true,
            }
        }
        self.unsent = Vec::new();
    }

    /// Returns how many bytes are waiting for the client to make room.
    pub fn backlog(&self) -> usize {
        self.unsent.len()
    }

    /// Brings the poller up to date with what this connection waits for.
    pub fn watch(&mut self, poller: &Poller) -> Result<()> {
        let mut interest = Interest::empty();
        interest.set(Interest::EPOLLIN, !self.paused && !self.ended);
        interest.set(Interest::EPOLLRDHUP, !self.ended);
        interest.set(Interest::EPOLLOUT, !self.unsent.is_empty());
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
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
    }
}
