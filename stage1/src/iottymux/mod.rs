//! Where an app's output goes: into its log, and to everyone who is attached. The app waits for the log alone.

mod log;
mod records;

use anyhow::Result;
use protocol::{App, reply};

use self::log::LogFile;
use self::records::Records;
use crate::engine::Stream;

pub struct Mux {
    log: Option<(Records, LogFile)>,
}

impl Mux {
    pub fn open(app: &App) -> Result<Self> {
        let file = app.log.clone().map(LogFile::open).transpose()?;
        Ok(Self {
            log: file.map(|file| (Records::default(), file)),
        })
    }

    pub fn log(&mut self, stream: Stream, output: &[u8]) {
        if let Some((records, file)) = &mut self.log {
            records.add(stream, output, protocol::now(), |batch| file.append(batch));
        }
    }

    pub fn reopen_log(&mut self) -> Result<()> {
        self.log.as_mut().map_or(Ok(()), |(_, file)| file.reopen())
    }

    /// Writes out the lines that never got their newline.
    pub fn finish(self) {
        if let Some((records, mut file)) = self.log {
            records.finish(protocol::now(), |batch| file.append(batch));
        }
    }
}

pub fn reply_with(stream: Stream, output: &[u8]) -> reply::Kind {
    match stream {
        Stream::Stdout => reply::Kind::Stdout(output.to_vec()),
        Stream::Stderr => reply::Kind::Stderr(output.to_vec()),
    }
}
