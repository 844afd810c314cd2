//! How a helper and its child tell the supervisor about a start. Both hold one end of a packet socket that closes on
//! exec, so an end of file with no failure before it means that the program runs.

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

const STEP: u8 = 1;
const PID: u8 = 2;
const TERMINAL: u8 = 3;
const FAILURE: u8 = 4;
const NAMESPACE: u8 = 5;
const LISTENER: u8 = 6;
/// Two paths of the greatest length, and words around them.
const MAX_TEXT: usize = 9000;

pub enum Report {
    /// What is being done now, to be named if it never ends.
    Step(String),
    Pid(Pid),
    /// The master side.
    Terminal(OwnedFd),
    Namespace(OwnedFd),
    /// Of the seccomp notifier.
    Listener(OwnedFd),
    Failure(Failure),
    End,
}

pub struct Reporter(OwnedFd);
pub struct Reports(OwnedFd);

pub fn channel() -> io::Result<(Reporter, Reports)> {
    let (sending, receiving) = socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )?;
    Ok((Reporter(sending), Reports(receiving)))
}

/// Sending fails only if the supervisor is gone, and then there is nobody to tell.
impl Reporter {
    pub fn step(&self, action: &str) {
        let _ = self.send(STEP, shorten(action).as_bytes(), &[]);
    }

    pub fn pid(&self, pid: Pid) {
        let _ = self.send(PID, &pid.as_raw().to_ne_bytes(), &[]);
    }

    pub fn failure(&self, error: &anyhow::Error) {
        let whole = Failure::from_error(error);
        let _ = self.send(
            FAILURE,
            &Failure::new(whole.code(), shorten(&whole.message)).encode_to_vec(),
            &[],
        );
    }

    pub fn terminal(&self, master: BorrowedFd<'_>) -> io::Result<()> {
        self.send(TERMINAL, &[], &[master])
    }

    pub fn namespace(&self, namespace: BorrowedFd<'_>) -> io::Result<()> {
        self.send(NAMESPACE, &[], &[namespace])
    }

    pub fn listener(&self, listener: BorrowedFd<'_>) -> io::Result<()> {
        self.send(LISTENER, &[], &[listener])
    }

    fn send(&self, tag: u8, body: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        if descriptors.is_empty() {
            // Plain write(2), which even a tight seccomp profile allows.
            return Ok(rustix::io::write(&self.0, &[&[tag], body].concat()).map(drop)?);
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

fn shorten(text: &str) -> &str {
    (0..=MAX_TEXT)
        .rev()
        .find_map(|end| text.get(..end))
        .unwrap_or_default()
}

impl Reports {
    /// `None` if nothing has come yet.
    pub fn next(&self) -> io::Result<Option<Report>> {
        self.receive(RecvFlags::DONTWAIT)
    }

    pub fn wait(&self) -> io::Result<Option<Report>> {
        self.receive(RecvFlags::empty())
    }

    fn receive(&self, flags: RecvFlags) -> io::Result<Option<Report>> {
        let mut packet = [0; MAX_TEXT + 64];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = flags | RecvFlags::CMSG_CLOEXEC;
        let length = match recvmsg(
            &self.0,
            &mut [IoSliceMut::new(&mut packet)],
            &mut control,
            flags,
        ) {
            Err(Errno::AGAIN) => return Ok(None),
            received => received?.bytes,
        };
        let descriptor = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        Ok(Some(match (&packet[..length], descriptor) {
            ([], _) => Report::End,
            ([STEP, text @ ..], _) => Report::Step(String::from_utf8_lossy(text).into()),
            (&[PID, a, b, c, d], _) => Report::Pid(Pid::from_raw(i32::from_ne_bytes([a, b, c, d]))),
            ([TERMINAL], Some(master)) => Report::Terminal(master),
            ([NAMESPACE], Some(namespace)) => Report::Namespace(namespace),
            ([LISTENER], Some(listener)) => Report::Listener(listener),
            ([FAILURE, body @ ..], _) => Report::Failure(Failure::decode(body)?),
            _ => return Err(io::ErrorKind::InvalidData.into()),
        }))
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
