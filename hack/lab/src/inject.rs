//! Injects faults that both the behaviour tests and the chaos run use.

use std::io::Write;
use std::os::unix::net::UnixListener;
use std::thread::JoinHandle;

use crate::sh;

/// A length of 4 GiB, which no frame of the stage1 protocol may have.
pub const MALFORMED_FRAME: &[u8] = &[0xff; 4];

/// Makes each read of the file fail with `EIO`, since no process has memory at address 0.
pub fn break_reads(path: &str) {
    sh(&format!("mount --bind /proc/1/mem {path}"));
}

/// Undoes [`break_reads`].
pub fn mend_reads(path: &str) {
    sh(&format!("umount --lazy {path}"));
}

/// Answers the next connection to a pod's supervisor with `bytes`, and closes it. Later connections
/// reach the real supervisor. The thread ends once it has answered.
///
/// Call this while the daemon is down. Its first connection is then the one on which it watches.
pub fn answer_next_connection(pod_id: &str, bytes: &'static [u8]) -> JoinHandle<()> {
    let socket = format!("/run/nacelle/supervisors/{pod_id}.sock");
    let moved = format!("/run/nacelle/{pod_id}.moved");
    std::fs::rename(&socket, &moved).unwrap();
    let listener = UnixListener::bind(&socket).unwrap();

    std::thread::spawn(move || {
        let (mut connection, _) = listener.accept().unwrap();
        std::fs::rename(&moved, &socket).unwrap();
        // The write fails if the daemon has been killed meanwhile.
        let _ = connection.write_all(bytes);
    })
}
