//! The daemon's sockets. Whoever can connect to one can do anything as root.

use std::ffi::OsStr;
use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::{Stream, stream};
use protocol::error::OrAbsent;
use rustix::fs::{Mode, fchmod};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::net::{UnixListener, UnixStream};

use super::authority::AnyAuthority;

/// Listens at `path`, and returns the connections that the daemon's own user makes.
pub fn listen(path: &Path) -> Result<impl Stream<Item = std::io::Result<AnyAuthority>> + use<>> {
    let listener = bind(path).with_context(|| format!("listen on {}", path.display()))?;
    Ok(stream::unfold(listener, |listener| async {
        let connection = AnyAuthority::new(accept(&listener).await);
        Some((Ok(connection), listener))
    }))
}

fn bind(path: &Path) -> Result<UnixListener> {
    if let Some(dir) = path.parent() {
        fs::create_dir_all(dir)?;
    }
    remove_stale_socket(path)?;

    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    // `bind` creates the file with this mode, so there is no moment at which others can connect.
    fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    rustix::net::listen(&socket, 1024)?;
    Ok(UnixListener::from_std(socket.into())?)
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
    ensure!(
        std::os::unix::net::UnixStream::connect(path).is_err(),
        "another program is listening there"
    );
    Ok(fs::remove_file(path)?)
}

/// Waits for a connection from the daemon's own user. Other users and errors are logged.
async fn accept(listener: &UnixListener) -> UnixStream {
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
