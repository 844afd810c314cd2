//! Carries reports about a start or an exec to the supervisor.
//!
//! The helper and its child both hold one end of a packet socket that closes on exec. So an end of
//! file with no failure before it means that the program is running.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::unistd::Pid;
use prost::Message;
use protocol::Failure;
use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};

// The first byte of a packet says which report it is.
const STEP: u8 = 1;
const PID: u8 = 2;
const TERMINAL: u8 = 3;
const FAILURE: u8 = 4;
const NAMESPACE: u8 = 5;
const LISTENER: u8 = 6;
const MEMORY_VOLUME: u8 = 7;
const DISK: u8 = 8;

/// The longest text in a report. It fits two paths of the greatest length, and words around them.
const MAX_TEXT: usize = 9000;

/// One message from a helper or its child.
pub enum Report {
    /// What the sender is about to do. The error names this step if it never ends.
    Step(String),
    /// The PID of the process that the helper has created.
    Pid(Pid),
    /// The master side of the process's terminal.
    Terminal(OwnedFd),
    /// A namespace that the sender has created.
    Namespace(OwnedFd),
    /// The listener for the process's seccomp notifications.
    Listener(OwnedFd),
    /// The encoded description of a volume that the app's guest must provide.
    MemoryVolume(Vec<u8>),
    /// The next of the app's disks.
    Disk(OwnedFd),
    Failure(Failure),
    /// Every sender has closed the socket.
    End,
}

/// The sending end of the socket. Sending fails only if the supervisor is gone. There is then
/// nobody to tell, so most reports ignore errors.
pub struct Reporter(OwnedFd);

/// The receiving end of the socket.
pub struct Reports(OwnedFd);

/// Creates a report socket, and returns its two ends.
pub fn channel() -> io::Result<(Reporter, Reports)> {
    let (sending, receiving) = socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )?;
    Ok((Reporter(sending), Reports(receiving)))
}

impl Reporter {
    /// Sends [`Report::Step`].
    pub fn step(&self, action: &str) {
        let _ = self.send(STEP, shorten(action).as_bytes(), &[]);
    }

    /// Sends [`Report::Pid`].
    pub fn pid(&self, pid: Pid) {
        let _ = self.send(PID, &pid.as_raw().to_ne_bytes(), &[]);
    }

    /// Sends [`Report::Failure`].
    pub fn failure(&self, error: &anyhow::Error) {
        let whole = Failure::from_error(error);
        let shortened = Failure::new(whole.code(), shorten(&whole.message));
        let _ = self.send(FAILURE, &shortened.encode_to_vec(), &[]);
    }

    /// Sends [`Report::Terminal`].
    pub fn terminal(&self, master: BorrowedFd<'_>) -> io::Result<()> {
        self.send(TERMINAL, &[], &[master])
    }

    /// Sends [`Report::Namespace`].
    pub fn namespace(&self, namespace: BorrowedFd<'_>) -> io::Result<()> {
        self.send(NAMESPACE, &[], &[namespace])
    }

    /// Sends [`Report::Listener`].
    pub fn listener(&self, listener: BorrowedFd<'_>) -> io::Result<()> {
        self.send(LISTENER, &[], &[listener])
    }

    /// Sends [`Report::MemoryVolume`].
    pub fn memory_volume(&self, description: &[u8]) -> io::Result<()> {
        self.send(MEMORY_VOLUME, description, &[])
    }

    /// Sends [`Report::Disk`].
    pub fn disk(&self, device: BorrowedFd<'_>) -> io::Result<()> {
        self.send(DISK, &[], &[device])
    }

    fn send(&self, tag: u8, body: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        if descriptors.is_empty() {
            // This uses plain write(2), which even a tight seccomp profile allows.
            rustix::io::write(&self.0, &[&[tag], body].concat())?;
            return Ok(());
        }

        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(descriptors));
        sendmsg(
            &self.0,
            &[IoSlice::new(&[tag]), IoSlice::new(body)],
            &mut control,
            SendFlags::NOSIGNAL,
        )?;
        Ok(())
    }
}

/// Cuts `text` to at most `MAX_TEXT` bytes, between two characters.
fn shorten(text: &str) -> &str {
    (0..=MAX_TEXT)
        .rev()
        .find_map(|end| text.get(..end))
        .unwrap_or_default()
}

impl Reports {
    /// Returns the next report, or `None` if none has arrived yet.
    pub fn next(&self) -> io::Result<Option<Report>> {
        self.receive(RecvFlags::DONTWAIT)
    }

    /// Blocks until the next report arrives.
    pub fn wait(&self) -> io::Result<Option<Report>> {
        self.receive(RecvFlags::empty())
    }

    fn receive(&self, flags: RecvFlags) -> io::Result<Option<Report>> {
        let mut packet = [0; MAX_TEXT + 64];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = flags | RecvFlags::CMSG_CLOEXEC;
        let mut buffers = [IoSliceMut::new(&mut packet)];
        let length = match recvmsg(&self.0, &mut buffers, &mut control, flags) {
            Err(Errno::AGAIN) => return Ok(None),
            received => received?.bytes,
        };

        let descriptor = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        let report = match (&packet[..length], descriptor) {
            ([], _) => Report::End,
            ([STEP, text @ ..], _) => Report::Step(String::from_utf8_lossy(text).into()),
            (&[PID, a, b, c, d], _) => Report::Pid(Pid::from_raw(i32::from_ne_bytes([a, b, c, d]))),
            ([TERMINAL], Some(master)) => Report::Terminal(master),
            ([NAMESPACE], Some(namespace)) => Report::Namespace(namespace),
            ([LISTENER], Some(listener)) => Report::Listener(listener),
            ([MEMORY_VOLUME, body @ ..], _) => Report::MemoryVolume(body.into()),
            ([DISK], Some(device)) => Report::Disk(device),
            ([FAILURE, body @ ..], _) => Report::Failure(Failure::decode(body)?),
            _ => return Err(io::ErrorKind::InvalidData.into()),
        };
        Ok(Some(report))
    }
}

impl AsFd for Reporter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsFd for Reports {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
