//! The daemon's sockets. Whoever can connect to one can do anything as root.

use std::ffi::OsStr;
use std::fs;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt};
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::{Stream, stream};
use protocol::error::OrAbsent;
use rustix::fs::{Mode, OFlags, Stat, fchmod, fstat, lstat, open};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::net::{UnixListener, UnixStream};

use super::authority::AnyAuthority;
use crate::support::disk;

/// A socket's file, which the daemon has made.
pub struct SocketFile {
    path: PathBuf,
    /// Holding the file keeps its inode's number from being used again.
    file: OwnedFd,
}

impl SocketFile {
    /// Removes the file, unless another program has put its own socket in its place.
    pub fn remove(&self) -> Result<()> {
        let identity = |stat: Stat| (stat.st_dev, stat.st_ino);
        if lstat(&self.path).map(identity) == fstat(&self.file).map(identity) {
            disk::remove_file(&self.path)?;
        }
        Ok(())
    }
}

/// Listens at `path`. Fails if anything is there but a socket on which nothing listens.
pub fn listen(path: &Path) -> Result<(UnixListener, SocketFile)> {
    let action = || format!("listen on {}", path.display());
    let listener = bind(path).with_context(action)?;
    let file = open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).with_context(action)?;
    let path = path.into();
    Ok((listener, SocketFile { path, file }))
}

/// Listens at a path that is another runtime's too. If that runtime has the socket, or it cannot
/// be made, this logs that `what_is_lost`.
pub fn listen_if_free(path: &Path, what_is_lost: &str) -> Option<(UnixListener, SocketFile)> {
    let listening = create_private_parent(path).and_then(|()| listen(path));
    listening
        .inspect_err(|error| tracing::warn!("{error:#}; {what_is_lost}"))
        .ok()
}

/// Creates the socket's directory for its owner alone. One that exists keeps its mode.
fn create_private_parent(path: &Path) -> Result<()> {
    let dir = path.parent().unwrap_or(path);
    let mut builder = fs::DirBuilder::new();
    let created = builder.recursive(true).mode(0o700).create(dir);
    created.with_context(|| format!("create {}", dir.display()))
}

/// Returns the connections that the daemon's own user makes to any of `listeners`, for gRPC.
pub fn grpc_connections(
    listeners: Vec<UnixListener>,
) -> impl Stream<Item = std::io::Result<AnyAuthority>> {
    stream::select_all(listeners.into_iter().map(|listener| {
        Box::pin(stream::unfold(listener, |listener| async {
            let connection = AnyAuthority::new(accept(&listener).await);
            Some((Ok(connection), listener))
        }))
    }))
}

fn bind(path: &Path) -> Result<UnixListener> {
    if let Some(dir) = path.parent() {
        fs::create_dir_all(dir)?;
    }
    remove_stale_socket(path)?;

    let socket = new_socket()?;
    // `bind` creates the file with this mode, so there is no moment at which others can connect.
    fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    rustix::net::listen(&socket, 1024)?;
    Ok(UnixListener::from_std(socket.into())?)
}

fn new_socket() -> rustix::io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)
}

/// Removes a socket on which nothing listens. Fails if anything else is at `path`.
fn remove_stale_socket(path: &Path) -> Result<()> {
    let Some(existing) = fs::symlink_metadata(path).or_absent()? else {
        return Ok(());
    };
    ensure!(
        existing.file_type().is_socket(),
        "it exists and is not a socket"
    );

    // Only a refusal shows that nothing listens. A program that is merely stuck keeps its socket,
    // and must not make the daemon wait.
    match rustix::net::connect(new_socket()?, &SocketAddrUnix::new(path)?) {
        Err(Errno::CONNREFUSED) => Ok(fs::remove_file(path)?),
        Ok(()) | Err(Errno::AGAIN) => bail!("another program is listening there"),
        Err(cause) => Err(cause).context("find out whether another program is listening there"),
    }
}

/// Waits for a connection from the daemon's own user. Other users and errors are logged.
pub async fn accept(listener: &UnixListener) -> UnixStream {
    loop {
        match accept_with_uid(listener).await {
            Ok((uid, socket)) if uid == rustix::process::geteuid().as_raw() => return socket,
            Ok((uid, _)) => tracing::warn!("refused a connection from user {uid}"),
            Err(cause) => {
                tracing::warn!("accept a connection: {cause}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn accept_with_uid(listener: &UnixListener) -> std::io::Result<(u32, UnixStream)> {
    let (socket, _) = listener.accept().await?;
    Ok((socket.peer_cred()?.uid(), socket))
}

/// Tells systemd that a unit of `Type=notify` has started, so that kubelet's unit can be ordered
/// after it.
pub fn tell_systemd_ready() {
    if let Some(address) = std::env::var_os("NOTIFY_SOCKET")
        && let Err(cause) = send_ready(&address)
    {
        tracing::warn!("tell systemd that we are ready: {cause}");
    }
}

fn send_ready(address: &OsStr) -> std::io::Result<()> {
    let address = match address.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(address)?,
    };
    UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address)?;
    Ok(())
}
