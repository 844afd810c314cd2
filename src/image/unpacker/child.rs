//! The unpacker's own process.

use std::io;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use linux::paths::open_subdir;
use linux::sys::scheduling::set_io_priority;
use protocol::error::Failure;
use rustix::process::{Signal, set_parent_process_death_signal, setpriority_process};

use super::confine::confine_to;
use super::wire::{Message, UnpackerEnd};
use crate::image::unpack::{Expected, unpack};

const NICE: i32 = 10;
/// The lowest level of the ordinary class. In the idle class, one busy writer would stall a pull.
const IO_PRIORITY: (u16, u16) = (2, 7);

/// Unpacks standard input into `target`. `expected` is an [`Expected`] in JSON.
pub fn main(target: &Path, expected: &str) -> ExitCode {
    let mut daemon = UnpackerEnd(io::stdout());
    let (report, code) = match run(target, expected, &mut daemon) {
        Ok(None) => return ExitCode::SUCCESS,
        Ok(Some(warning)) => (Message::Warning(warning), ExitCode::SUCCESS),
        Err(error) => {
            let Failure { code, message } = Failure::from_error(&error);
            (Message::Failure(code, message), ExitCode::FAILURE)
        }
    };
    match daemon.send(&report) {
        Ok(()) => code,
        Err(_) => ExitCode::FAILURE,
    }
}

fn run(target: &Path, expected: &str, daemon: &mut UnpackerEnd) -> Result<Option<String>> {
    let expected: Expected = serde_json::from_str(expected)?;
    set_parent_process_death_signal(Some(Signal::KILL))?;
    rustix::thread::set_name(c"nacelle-unpack")?;
    lower_priority().context("lower the unpacker's priority")?;
    confine_to(target).context("confine the unpacker")?;

    let root = open_subdir(rustix::fs::CWD, "/")?;
    unpack(io::stdin(), &expected, root, daemon)
}

fn lower_priority() -> Result<()> {
    if rustix::process::getpriority_process(None)? < NICE {
        setpriority_process(None, NICE)?;
    }
    set_io_priority(IO_PRIORITY.0, IO_PRIORITY.1)?;
    // The daemon's own score would make the OOM killer take pods first.
    linux::oom::set_score(0)
}
