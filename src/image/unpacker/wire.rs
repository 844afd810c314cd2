//! The messages between an unpacker and the daemon, which does not trust them.
//!
//! Each is one packet. The unpacker's begin with a letter for their kind. An answer is a file's
//! type, and comes with the descriptor of a directory. Both ends are always the same build.

use std::ffi::OsStr;
use std::io::{self, IoSlice, IoSliceMut, Stdout};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result};
use linux::paths::clean;
use rustix::fs::FileType;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, send, sendmsg, socketpair,
};
use tokio::io::Interest;
use tokio::net::UnixDatagram;

use crate::image::unpack::{Lower, LowerFile};

/// Longer text is cut off, and a longer path is refused.
const MAX_PACKET: usize = 16 << 10;

/// What an unpacker sends.
#[derive(Debug, PartialEq)]
pub enum Message {
    Question(Question),
    Warning(String),
    /// The code and the text of the error that ends the unpacker.
    Failure(i32, String),
}

/// A call of one of the methods of [`Lower`].
#[derive(Debug, PartialEq)]
pub enum Question {
    Root(usize),
    Find(PathBuf),
    Follow(PathBuf),
}

/// A [`LowerFile`] that can be sent.
pub struct Answer {
    kind: FileType,
    /// The directory itself, or the one that holds any other file.
    dir: OwnedFd,
}

impl Message {
    fn encode(&self) -> Vec<u8> {
        let (letter, number, rest): (u8, usize, &[u8]) = match self {
            Self::Question(Question::Root(depth)) => (b'R', *depth, &[]),
            Self::Question(Question::Find(path)) => (b'F', 0, path.as_os_str().as_bytes()),
            Self::Question(Question::Follow(path)) => (b'L', 0, path.as_os_str().as_bytes()),
            Self::Warning(text) => (b'W', 0, text.as_bytes()),
            Self::Failure(code, text) => (b'E', code.unsigned_abs() as usize, text.as_bytes()),
        };
        [&[letter], &number.to_ne_bytes()[..], rest].concat()
    }

    fn decode(packet: &[u8]) -> Option<Self> {
        let (letter, rest) = packet.split_first()?;
        let (number, rest) = rest.split_first_chunk()?;
        let number = usize::from_ne_bytes(*number);
        // A clean path is relative and has no `..`, so it stays in the layers.
        let path = || clean(Path::new(OsStr::from_bytes(rest)));
        let text = || String::from_utf8_lossy(rest).into_owned();
        Some(match letter {
            b'R' => Self::Question(Question::Root(number)),
            b'F' => Self::Question(Question::Find(path())),
            b'L' => Self::Question(Question::Follow(path())),
            b'W' => Self::Warning(text()),
            b'E' => Self::Failure(number.try_into().ok()?, text()),
            _ => return None,
        })
    }
}

impl Answer {
    /// Returns the answer for a directory.
    pub fn directory(dir: OwnedFd) -> Self {
        let kind = FileType::Directory;
        Self { kind, dir }
    }

    /// Returns the answer for any file.
    pub fn of(file: LowerFile) -> io::Result<Self> {
        match file {
            LowerFile::Directory(dir) => Ok(Self::directory(dir)),
            LowerFile::Leaf { parent, kind } => {
                let dir = parent.try_clone()?;
                Ok(Self { kind, dir })
            }
        }
    }

    fn into_file(self) -> LowerFile {
        if self.kind.is_dir() {
            return LowerFile::Directory(self.dir);
        }
        let parent = Rc::new(self.dir);
        let kind = self.kind;
        LowerFile::Leaf { parent, kind }
    }
}

/// The daemon's end of the socket.
pub struct DaemonEnd(UnixDatagram);

impl DaemonEnd {
    /// Creates a socket, and returns both of its ends.
    pub fn pair() -> Result<(Self, OwnedFd)> {
        let (kind, flags) = (SocketType::SEQPACKET, SocketFlags::CLOEXEC);
        let (ours, theirs) = socketpair(AddressFamily::UNIX, kind, flags, None)
            .context("create a socket for the unpacker")?;
        rustix::io::ioctl_fionbio(&ours, true)?;
        Ok((Self(UnixDatagram::from_std(ours.into())?), theirs))
    }

    /// Returns the next message, or `None` once the unpacker has ended.
    pub async fn receive(&self) -> Result<Option<Message>> {
        let mut packet = vec![0; MAX_PACKET];
        let length = match self.0.recv(&mut packet).await {
            Ok(length) => length,
            // The unpacker has died before it could read an answer.
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => 0,
            Err(error) => return Err(error).context("read from the unpacker"),
        };
        if length == 0 {
            return Ok(None);
        }
        let message = Message::decode(&packet[..length]);
        Ok(Some(message.context("the unpacker has sent nonsense")?))
    }

    /// Answers a question. It is no error if the unpacker has died meanwhile.
    pub async fn send(&self, answer: Option<Answer>) -> Result<()> {
        let kind = answer.as_ref().map_or(0, |found| found.kind.as_raw_mode());
        let dirs = Vec::from_iter(answer.as_ref().map(|found| found.dir.as_fd()));
        let write = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&dirs));
            let kind = kind.to_ne_bytes();
            let data = [IoSlice::new(&kind)];
            Ok(sendmsg(&self.0, &data, &mut control, SendFlags::NOSIGNAL)?)
        };
        match self.0.async_io(Interest::WRITABLE, write).await {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(error).context("answer the unpacker")
            }
            _ => Ok(()),
        }
    }
}

/// The unpacker's end of the socket.
pub struct UnpackerEnd(pub Stdout);

impl UnpackerEnd {
    /// Sends a message.
    pub fn send(&self, message: &Message) -> io::Result<()> {
        let mut packet = message.encode();
        if packet.len() > MAX_PACKET && matches!(message, Message::Question(_)) {
            return Err(rustix::io::Errno::NAMETOOLONG.into());
        }
        packet.truncate(MAX_PACKET);
        send(&self.0, &packet, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    fn ask(&self, question: Question) -> io::Result<Option<Answer>> {
        self.send(&Message::Question(question))?;

        let mut kind = [0; 4];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let data = &mut [IoSliceMut::new(&mut kind)];
        if recvmsg(&self.0, data, &mut control, RecvFlags::empty())?.bytes == 0 {
            return Err(io::Error::other("the daemon has gone"));
        }
        let mode = u32::from_ne_bytes(kind);
        if mode == 0 {
            return Ok(None);
        }

        if let Some(RecvAncillaryMessage::ScmRights(mut dirs)) = control.drain().next()
            && let Some(dir) = dirs.next()
        {
            let kind = FileType::from_raw_mode(mode);
            return Ok(Some(Answer { kind, dir }));
        }
        Err(io::Error::other("a lower directory has not arrived"))
    }
}

impl Lower for UnpackerEnd {
    fn root(&mut self, depth: usize) -> io::Result<Option<OwnedFd>> {
        Ok(self.ask(Question::Root(depth))?.map(|found| found.dir))
    }

    fn find(&mut self, path: &Path) -> io::Result<Option<LowerFile>> {
        let found = self.ask(Question::Find(path.into()))?;
        Ok(found.map(Answer::into_file))
    }

    fn follow(&mut self, path: &Path) -> io::Result<Option<LowerFile>> {
        let found = self.ask(Question::Follow(path.into()))?;
        Ok(found.map(Answer::into_file))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_question_names_a_path_outside_the_layers() {
        for path in ["/etc/shadow", "../../etc/shadow", "a/../../etc/./shadow"] {
            let packet = Message::Question(Question::Find(path.into())).encode();
            let inside = Message::Question(Question::Find("etc/shadow".into()));
            assert_eq!(Message::decode(&packet), Some(inside));
        }
        assert_eq!(Message::decode(b"F"), None);
        assert_eq!(Message::decode(&[b'?'; 20]), None);
    }
}
