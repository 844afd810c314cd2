//! Connects to a port on the pod's loopback without blocking. It tries IPv4 first, and then IPv6.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

use anyhow::Result;
use linux::poller::{Interest, Poller};
use protocol::error::{Code, ContextWithCode};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, connect, socket_with, sockopt};

use super::Slot;
use crate::engine::Task;

/// A connection that is being made.
pub struct Dialing {
    task: Task,
    port: u16,
    socket: OwnedFd,
    /// The size of each of the socket's two buffers.
    buffer_size: usize,
    /// Why IPv4 failed, once IPv6 is being tried. This is the error that gets reported, because
    /// most pods have no IPv6.
    ipv4_error: Option<io::Error>,
}

impl Dialing {
    /// Starts to connect, and has the poller watch for the outcome.
    pub fn begin(task: Task, port: u16, buffer_size: usize, poller: &Poller) -> Result<Self> {
        let (socket, ipv4_error) =
            match start_connecting(Ipv4Addr::LOCALHOST.into(), port, buffer_size) {
                Ok(socket) => (socket, None),
                Err(error) => match start_connecting(Ipv6Addr::LOCALHOST.into(), port, buffer_size)
                {
                    Ok(socket) => (socket, Some(error)),
                    Err(_) => return connect_error(port, error),
                },
            };
        poller.watch(&socket, Slot::Setup.token(task), Interest::EPOLLOUT)?;
        Ok(Self {
            task,
            port,
            socket,
            buffer_size,
            ipv4_error,
        })
    }

    /// Checks the outcome once the socket is writable. Returns the connected socket, or `None` if
    /// IPv6 is now being tried.
    pub fn ready(&mut self, poller: &Poller) -> Result<Option<OwnedFd>> {
        self.abandon(poller);
        let Err(error) = sockopt::socket_error(&self.socket)? else {
            sockopt::set_tcp_nodelay(&self.socket, true)?;
            return Ok(Some(self.socket.try_clone()?));
        };

        if let Some(ipv4_error) = self.ipv4_error.take() {
            return connect_error(self.port, ipv4_error);
        }
        let Ok(socket) = start_connecting(Ipv6Addr::LOCALHOST.into(), self.port, self.buffer_size)
        else {
            return connect_error(self.port, error.into());
        };
        poller.watch(&socket, Slot::Setup.token(self.task), Interest::EPOLLOUT)?;
        self.socket = socket;
        self.ipv4_error = Some(error.into());
        Ok(None)
    }

    /// Stops watching the socket.
    pub fn abandon(&self, poller: &Poller) {
        poller.forget(&self.socket);
    }
}

fn start_connecting(address: IpAddr, port: u16, buffer_size: usize) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    let socket = socket_with(
        family,
        SocketType::STREAM,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?;
    sockopt::set_socket_send_buffer_size(&socket, buffer_size)?;
    sockopt::set_socket_recv_buffer_size(&socket, buffer_size)?;
    match connect(&socket, &SocketAddr::new(address, port)) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(error) => Err(error.into()),
    }
}

fn connect_error<T>(port: u16, cause: io::Error) -> Result<T> {
    Err(cause).context_with_code(Code::Unavailable, || {
        format!("connect to localhost:{port} in the pod")
    })
}
