//! Sends commands to QEMU, in its protocol QMP. A guest may have taken QEMU over, so each answer is
//! limited in size and in time.

use std::io::{ErrorKind, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::{Value, json};

/// QEMU answers without the guest's help, but it shares the pod's CPU limit.
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_MESSAGE: usize = 256 << 10;

/// The supervisor's end of QEMU's monitor. Nothing else can reach that, as it has no name.
pub struct Monitor {
    socket: UnixStream,
    received: Vec<u8>,
    /// The number of the last command, by which a late answer is told from the awaited one.
    last_id: u64,
}

impl Monitor {
    /// Returns the monitor, and the socket that QEMU must be given.
    pub fn open() -> Result<(Self, UnixStream)> {
        let (socket, qemu_end) = UnixStream::pair()?;
        socket.set_write_timeout(Some(TIMEOUT))?;
        let monitor = Self {
            socket,
            received: Vec::new(),
            last_id: 0,
        };
        Ok((monitor, qemu_end))
    }

    /// Runs a command, and blocks until QEMU has answered.
    pub fn run(&mut self, command: &str, arguments: Value) -> Result<Value> {
        self.run_with(command, arguments, &[])
    }

    /// Does the same for a command that takes a descriptor.
    pub fn run_with(
        &mut self,
        command: &str,
        arguments: Value,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<Value> {
        let action = || format!("have QEMU run {command}");
        // Most pods never need the monitor, so their start does not wait for this greeting.
        if self.last_id == 0 {
            self.send("qmp_capabilities", json!({}), &[])
                .with_context(action)?;
            self.await_answer().with_context(action)?;
        }
        self.send(command, arguments, descriptors)
            .with_context(action)?;
        self.await_answer().with_context(action)
    }

    /// Drops what QEMU has sent unasked, which would otherwise pile up in its memory. Returns false
    /// if QEMU has hung up.
    pub fn skip_events(&mut self) -> bool {
        let is_open = self.fill(Duration::from_millis(1)).is_ok();
        while self.take_line().is_some() {}
        is_open
    }

    fn send(
        &mut self,
        command: &str,
        arguments: Value,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<()> {
        self.last_id += 1;
        let message = json!({"execute": command, "arguments": arguments, "id": self.last_id});
        let bytes = message.to_string().into_bytes();

        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        let sent = sendmsg(
            &self.socket,
            &[IoSlice::new(&bytes)],
            &mut control,
            SendFlags::NOSIGNAL,
        )?;
        Ok(self.socket.write_all(&bytes[sent..])?)
    }

    fn await_answer(&mut self) -> Result<Value> {
        let deadline = Instant::now() + TIMEOUT;
        while let Some(time_left) = deadline.checked_duration_since(Instant::now()) {
            let Some(line) = self.take_line() else {
                self.fill(time_left.max(Duration::from_millis(1)))?;
                continue;
            };
            let message: Value = serde_json::from_slice(&line).context("parse its answer")?;
            if message["id"] != self.last_id {
                continue;
            }
            match message.get("return") {
                Some(value) => return Ok(value.clone()),
                None => bail!("{:.1000}", message["error"]["desc"].to_string()),
            }
        }
        bail!("it gave no answer in {} seconds", TIMEOUT.as_secs())
    }

    /// Reads once, unless nothing arrives in time.
    fn fill(&mut self, timeout: Duration) -> Result<()> {
        ensure!(self.received.len() < MAX_MESSAGE, "its answer is too long");
        self.socket.set_read_timeout(Some(timeout))?;
        let mut buffer = [0; 4096];
        match self.socket.read(&mut buffer) {
            Ok(0) => bail!("it has hung up"),
            Ok(length) => self.received.extend_from_slice(&buffer[..length]),
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    fn take_line(&mut self) -> Option<Vec<u8>> {
        let end = memchr::memchr(b'\n', &self.received)?;
        Some(self.received.drain(..=end).collect())
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
