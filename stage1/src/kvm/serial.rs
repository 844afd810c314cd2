//! Carries messages between a supervisor and its guest, without ever blocking.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use linux::poller::{Interest, Poller};
use prost::Message;
use protocol::frame;

/// The files that a guest reports of each app's cgroup.
pub const COUNTER_FILES: [&str; 16] = [
    "cpu.stat",
    "cpu.max",
    "cpu.pressure",
    "memory.current",
    "memory.peak",
    "memory.max",
    "memory.min",
    "memory.stat",
    "memory.events",
    "memory.swap.current",
    "memory.swap.max",
    "memory.pressure",
    "io.pressure",
    "pids.current",
    "pids.max",
    "cgroup.procs",
];

/// The most memory that an empty buffer keeps.
const IDLE_CAPACITY: usize = 256 << 10;

/// Either end of the serial port, with a buffer for each direction.
pub struct Serial {
    file: File,
    token: u64,
    received: Vec<u8>,
    unsent: Vec<u8>,
}

impl Serial {
    /// Wraps one end of the port, which the poller knows by `token`.
    pub fn new(fd: OwnedFd, token: u64) -> Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        Ok(Self {
            file: fd.into(),
            token,
            received: Vec::new(),
            unsent: Vec::new(),
        })
    }

    /// Queues a message for the next [`Self::flush`].
    pub fn send(&mut self, message: &impl Message) -> Result<()> {
        frame::encode(message, &mut self.unsent)
    }

    /// Returns how many queued bytes have not been written yet.
    pub fn backlog(&self) -> usize {
        self.unsent.len()
    }

    /// Writes what it can, and has the poller watch for the rest.
    pub fn flush(&mut self, poller: &Poller) -> Result<()> {
        while !self.unsent.is_empty() {
            match self.file.write(&self.unsent) {
                Ok(written) => {
                    self.unsent.drain(..written);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                // The next read reports that the port has failed.
                Err(_) => self.unsent.clear(),
            }
        }

        if self.unsent.is_empty() {
            self.unsent.shrink_to(IDLE_CAPACITY);
        }

        let writing = if self.unsent.is_empty() {
            Interest::empty()
        } else {
            Interest::EPOLLOUT
        };
        poller.watch(&self.file, self.token, Interest::EPOLLIN | writing)
    }

    /// Reads once from the port into the buffer. Returns false if the other end has gone.
    pub fn fill(&mut self, scratch: &mut [u8]) -> bool {
        match self.file.read(scratch) {
            Ok(length) => {
                self.received.extend_from_slice(&scratch[..length]);
                length > 0
            }
            Err(error) => error.kind() == ErrorKind::WouldBlock,
        }
    }

    /// Returns the next message that has arrived whole.
    pub fn next<M: Message + Default>(&mut self) -> Result<Option<M>> {
        if self.received.is_empty() {
            self.received.shrink_to(IDLE_CAPACITY);
        }
        frame::decode(&mut self.received).context("read from the serial port")
    }
}
