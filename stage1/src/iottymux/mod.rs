//! Writes an app's output to its log, and has the backlog for attached clients. The supervisor
//! sends the output to those clients.

mod backlog;
mod cap;
mod log;
mod records;
mod reserve;

use anyhow::Result;
use linux::cgroup::Cgroup;
use protocol::{App, reply};

pub use self::backlog::Backlog;
use self::log::LogFile;
use self::records::Records;
use crate::engine::Stream;

/// Writes one app's output to its log, if it has one.
pub struct Mux {
    log: Option<(Records, LogFile)>,
}

impl Mux {
    /// Opens the log of `app`. `own_cgroup` is the supervisor's.
    pub fn open(app: &App, own_cgroup: &Cgroup) -> Result<Self> {
        let log = match &app.log {
            Some(location) => Some((
                Records::default(),
                LogFile::open(location.clone(), own_cgroup)?,
            )),
            None => None,
        };
        Ok(Self { log })
    }

    /// Logs `output`. The end of it is kept back if its line is not complete.
    pub fn log(&mut self, stream: Stream, output: &[u8]) {
        if let Some((records, file)) = &mut self.log {
            records.add(stream, output, protocol::now(), |batch| file.append(batch));
        }
    }

    /// Opens the log's path again, after the file has been rotated.
    pub fn reopen_log(&mut self, own_cgroup: &Cgroup) -> Result<()> {
        match &mut self.log {
            Some((_, file)) => file.reopen(own_cgroup),
            None => Ok(()),
        }
    }

    /// Writes out the lines that never got their newline.
    pub fn finish(self) {
        if let Some((records, mut file)) = self.log {
            records.finish(protocol::now(), |batch| file.append(batch));
            file.finish();
        }
    }
}

/// Returns the reply that carries `output` to a client.
pub fn reply_with(stream: Stream, output: &[u8]) -> reply::Kind {
    match stream {
        Stream::Stdout => reply::Kind::Stdout(output.to_vec()),
        Stream::Stderr => reply::Kind::Stderr(output.to_vec()),
    }
}
