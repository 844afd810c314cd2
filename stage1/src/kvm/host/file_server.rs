//! Chooses the file server's arguments. Two programs are called virtiofsd: one in C, which came
//! with QEMU up to version 7.2, and its successor in Rust. Each rejects the other's options.

use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Where the file server finds the share, in its own mount namespace.
pub const SHARE_PATH: &str = "/mnt";

/// How the answer to `--version` begins for the program in C, and for no other.
const C_VERSION_PREFIX: &[u8] = b"virtiofsd version ";

/// Returns a socket for the file server to listen on, and QEMU's connection to it. The socket has
/// a name in `dir` only during this call, so nobody else can connect.
pub fn connect_ahead(dir: impl AsFd) -> Result<(UnixListener, UnixStream)> {
    let path = linux::paths::through_proc(&dir).join("virtiofs.sock");
    let listener = UnixListener::bind(&path)?;
    let connection = UnixStream::connect(&path)?;
    std::fs::remove_file(&path)?;
    Ok((listener, connection))
}

/// Returns the arguments with which `program` serves [`SHARE_PATH`] on `listener`. With them, it
/// pivots into the share, gives up its other namespaces and most capabilities, and filters its
/// system calls.
pub fn arguments(program: &Path, listener: &UnixListener) -> Result<Vec<String>> {
    let words = if is_written_in_c(program)? {
        format!(
            "--rlimit-nofile=0 -osource={SHARE_PATH} -osandbox=namespace -omodcaps=-mknod \
             -ocache=auto -oxattr -oannounce_submounts -olog_level=err"
        )
    } else {
        // To use file handles, the server would keep a capability that opens files outside the
        // share.
        format!(
            "--rlimit-nofile=0 --shared-dir={SHARE_PATH} --sandbox=namespace --modcaps=-mknod \
             --cache=auto --xattr --announce-submounts --log-level=error \
             --inode-file-handles=never"
        )
    };
    let words = format!("{words} --fd={}", listener.as_raw_fd());
    Ok(words.split(' ').map(String::from).collect())
}

fn is_written_in_c(program: &Path) -> Result<bool> {
    let action = || format!("run {} --version", program.display());
    let output = Command::new(program)
        .arg("--version")
        .output()
        .with_context(action)?;
    ensure!(
        output.status.success(),
        "{}: {}: {}",
        action(),
        output.status,
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(output.stdout.starts_with(C_VERSION_PREFIX))
}
