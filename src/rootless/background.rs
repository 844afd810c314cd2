//! A process that outlives the daemon, and that the next daemon finds again.
//!
//! Its PID is in `NAME.pid`. The process has that file open and locked as its standard input, so a
//! stale PID is recognised by the missing lock.

use std::fs::{self, File, TryLockError};
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use nix::sys::signal::{SIGKILL, kill};
use nix::unistd::Pid;
use protocol::error::OrAbsent;

use crate::support::disk;

/// The command that runs another in a systemd scope of its own.
const SCOPE_PREFIX: [&str; 6] = [
    "systemd-run",
    "--user",
    "--scope",
    "--quiet",
    "--collect",
    "--description=nacelle's namespaces and network",
];

/// A handle to a background process, which may or may not be running.
pub struct BackgroundProcess {
    pid_file: PathBuf,
    /// Whether the process gets a systemd scope of its own, so that it is not stopped with the
    /// daemon's unit.
    in_scope: bool,
}

impl BackgroundProcess {
    /// Returns a handle to the process whose files in `state` are called `name`. It starts nothing.
    pub fn new(state: &Path, name: &str, in_scope: bool) -> Self {
        Self {
            pid_file: state.join(format!("{name}.pid")),
            in_scope,
        }
    }

    /// Returns the process's PID, or `None` if it is not running.
    pub fn pid(&self) -> Result<Option<u32>> {
        let file = File::open(&self.pid_file)
            .or_absent()
            .with_context(|| format!("open {}", self.pid_file.display()))?;
        let Some(file) = file else {
            return Ok(None);
        };
        let is_locked = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        if !is_locked {
            return Ok(None);
        }

        let Ok(content) = std::io::read_to_string(file) else {
            return Ok(None);
        };
        Ok(content.trim().parse().ok())
    }

    /// Starts the process, and returns its PID once it has written a byte to its standard output.
    pub fn start(&self, command: &[&str]) -> Result<u32> {
        let log = self.pid_file.with_extension("log");
        disk::remove_file(&self.pid_file)?;
        let lock = File::create_new(&self.pid_file)
            .with_context(|| format!("create {}", self.pid_file.display()))?;
        lock.lock()?;

        let prefix: &[&str] = if self.in_scope { &SCOPE_PREFIX } else { &[] };
        let words = [prefix, command].concat();
        let mut command = Command::new(words[0]);
        command
            .args(&words[1..])
            .current_dir("/")
            .process_group(0)
            .env_remove("NOTIFY_SOCKET")
            .stdin(lock)
            .stdout(Stdio::piped())
            .stderr(File::create(&log)?);
        let mut child = command
            .spawn()
            .with_context(|| format!("run {}", words[0]))?;

        let is_ready = match child.stdout.take() {
            Some(mut stdout) => stdout.read_exact(&mut [0]).is_ok(),
            None => false,
        };
        if !is_ready {
            bail!(
                "{}: {}",
                child.wait()?,
                fs::read_to_string(log).unwrap_or_default().trim()
            );
        }

        fs::write(&self.pid_file, format!("{}\n", child.id()))?;
        Ok(child.id())
    }

    /// Kills the process if it is running, and removes its PID file.
    pub fn kill(&self) -> Result<()> {
        if let Some(pid) = self.pid()? {
            kill(Pid::from_raw(pid.cast_signed()), SIGKILL)?;
        }
        disk::remove_file(&self.pid_file)
    }
}
