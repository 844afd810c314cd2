//! Lets a gRPC client send any `:authority`.
//!
//! Some agents dial the bare path of the socket, and send that path as the `:authority` of each
//! call. Go's server answers them. The `h2` crate resets such a stream, and has no option to be
//! lenient. So the header gets a harmless value on its way from the socket to `h2`. Nothing in the
//! daemon reads it.

mod fields;
mod frames;

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixStream;
use tonic::transport::server::{Connected, UdsConnectInfo};

use self::frames::Frames;

/// A client's connection, in which every `:authority` is replaced as it is read.
pub struct AnyAuthority {
    socket: UnixStream,
    frames: Frames,
}

impl AnyAuthority {
    /// Wraps a connection from which nothing has been read yet.
    pub fn new(socket: UnixStream) -> Self {
        Self {
            socket,
            frames: Frames::default(),
        }
    }
}

impl AsyncRead for AnyAuthority {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let filled_before = buffer.filled().len();
        while !self.frames.has_output() {
            // The caller's buffer serves as scratch space.
            ready!(Pin::new(&mut self.socket).poll_read(context, buffer))?;
            let received = &buffer.filled()[filled_before..];
            if received.is_empty() {
                return Poll::Ready(Ok(()));
            }
            let pushed = self.frames.push(received);
            buffer.set_filled(filled_before);
            pushed?;
        }
        let output = self.frames.take_output(buffer.remaining());
        buffer.put_slice(&output);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for AnyAuthority {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

impl Connected for AnyAuthority {
    type ConnectInfo = UdsConnectInfo;

    fn connect_info(&self) -> UdsConnectInfo {
        self.socket.connect_info()
    }
}
