//! One client of the supervisor: a socket that is never waited for, in either direction.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use anyhow::Result;
use linux::poller::{Interest, Poller};
use protocol::{Reply, Request, frame, reply, request};

pub struct Connection {
    socket: UnixStream,
    token: u64,
    received: Vec<u8>,
    unsent: Vec<u8>,
    watched_for: Option<Interest>,
    /// No more requests are taken until the last one's input has been.
    pub paused: bool,
    /// The client will send nothing more.
    pub ended: bool,
    /// Nothing more can be sent to it either.
    pub broken: bool,
}

impl Connection {
    pub fn new(socket: UnixStream, token: u64) -> Result<Self> {
        socket.set_nonblocking(true)?;
        let (received, unsent) = (Vec::new(), Vec::new());
        Ok(Self {
            socket,
            token,
            received,
            unsent,
            watched_for: None,
            paused: false,
            ended: false,
            broken: false,
        })
    }

    pub fn ready(&mut self, readiness: Interest, scratch: &mut [u8]) {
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

    pub fn next_request(&mut self) -> Result<Option<Option<request::Kind>>> {
        if self.paused {
            return Ok(None);
        }
        Ok(frame::decode::<Request>(&mut self.received)?.map(|request| request.kind))
    }

    pub fn send(&mut self, reply: reply::Kind) {
        self.broken |= frame::encode(&Reply::from(reply), &mut self.unsent).is_err();
        self.flush();
    }

    fn flush(&mut self) {
        while !self.unsent.is_empty() && !self.broken {
            match self.socket.write(&self.unsent) {
                Ok(written) => drop(self.unsent.drain(..written)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(_) => self.broken = true,
            }
        }
        self.unsent = Vec::new();
    }

    /// How many bytes the client has yet to make room for.
    pub fn backlog(&self) -> usize {
        self.unsent.len()
    }

    /// Brings the poller up to date with what this connection waits for.
    pub fn watch(&mut self, poller: &Poller) -> Result<()> {
        let mut interest = Interest::empty();
        interest.set(Interest::EPOLLIN, !self.paused && !self.ended);
        interest.set(Interest::EPOLLRDHUP, !self.ended);
        interest.set(Interest::EPOLLOUT, !self.unsent.is_empty());
        if self.watched_for.replace(interest) != Some(interest) {
            poller.watch(&self.socket, self.token, interest)?;
        }
        Ok(())
    }

    /// The client sees the end now, even if a helper that was just forked still has a copy of the socket.
    pub fn close(self, poller: &Poller) {
        poller.forget(&self.socket);
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
    }
}
