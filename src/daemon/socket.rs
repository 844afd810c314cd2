//! The socket that the daemon serves on. Whoever can use it can do anything as root.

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

/// The connections of our own user.
pub fn listen(path: &Path) -> Result<impl Stream<Item = std::io::Result<AnyAuthority>> + use<>> {
    let listener = bind(path).with_context(|| format!("listen on {}", path.display()))?;
    Ok(stream::unfold(listener, |listener| async {
        Some((Ok(AnyAuthority::new(accept(&listener).await)), listener))
    }))
}

fn bind(path: &Path) -> Result<UnixListener> {
    path.parent().map(fs::create_dir_all).transpose()?;
    if let Some(existing) = fs::symlink_metadata(path).or_absent()? {
        ensure!(
            existing.file_type().is_socket(),
            "it exists and is not a socket"
        );
        ensure!(
            std::os::unix::net::UnixStream::connect(path).is_err(),
            "another program is listening there"
        );
        fs::remove_file(path)?;
    }
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    // The file is born with this mode, so there is no moment at which others can connect.
    fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    rustix::net::listen(&socket, 1024)?;
    Ok(UnixListener::from_std(socket.into())?)
}

async fn accept(listener: &UnixListener) -> UnixStream {
    loop {
        match listener
            .accept()
            .await
            .and_then(|(socket, _)| Ok((socket.peer_cred()?.uid(), socket)))
        {
            Ok((uid, socket)) if uid == nix::unistd::geteuid().as_raw() => return socket,
            Ok((uid, _)) => tracing::warn!("refused a connection from user {uid}"),
            Err(cause) => {
                tracing::warn!("accept a connection: {cause}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

/// For a unit of `Type=notify`, so that kubelet's can be ordered after it.
pub fn tell_systemd_ready() {
    let Some(address) = std::env::var_os("NOTIFY_SOCKET") else {
        return;
    };
    let address = match address.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name),
        None => SocketAddr::from_pathname(&address),
    };
    if let Err(cause) =
        address.and_then(|address| UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address))
    {
        tracing::warn!("tell systemd that we are ready: {cause}");
    }
}
