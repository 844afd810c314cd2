//! A process that outlives the daemon, and that the next daemon finds again.
//!
//! Its PID is in `NAME.pid`. It has that file open and locked as its standard input, so a stale PID is never believed.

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

pub struct Resident {
    pid_file: PathBuf,
    /// In a scope of its own, it is not stopped with the daemon's unit.
    in_scope: bool,
}

impl Resident {
    pub fn new(state: &Path, name: &str, in_scope: bool) -> Self {
        Self {
            pid_file: state.join(format!("{name}.pid")),
            in_scope,
        }
    }

    pub fn pid(&self) -> Result<Option<u32>> {
        let file = File::open(&self.pid_file)
            .or_absent()
            .with_context(|| format!("open {}", self.pid_file.display()))?;
        let locked = file.filter(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)));
        Ok(locked.and_then(|file| std::io::read_to_string(file).ok()?.trim().parse().ok()))
    }

    /// Returns once the command has written a byte to its standard output.
    pub fn start(&self, command: &[&str]) -> Result<u32> {
        let log = self.pid_file.with_extension("log");
        disk::remove_file(&self.pid_file)?;
        let lock = File::create_new(&self.pid_file)
            .with_context(|| format!("create {}", self.pid_file.display()))?;
        lock.lock()?;
        let scope = [
            "systemd-run",
            "--user",
            "--scope",
            "--quiet",
            "--collect",
            "--description=nacelle's namespaces and network",
        ];
        let words = [if self.in_scope { &scope[..] } else { &[] }, command].concat();
        let mut command = Command::new(words[0]);
        command
            .args(&words[1..])
            .current_dir("/")
            .process_group(0)
            .env_remove("NOTIFY_SOCKET");
        let spawned = command
            .stdin(lock)
            .stdout(Stdio::piped())
            .stderr(File::create(&log)?)
            .spawn();
        let mut child = spawned.with_context(|| format!("run {}", words[0]))?;
        if child
            .stdout
            .take()
            .is_none_or(|mut stdout| stdout.read_exact(&mut [0]).is_err())
        {
            bail!(
                "{}: {}",
                child.wait()?,
                fs::read_to_string(log).unwrap_or_default().trim()
            );
        }
        fs::write(&self.pid_file, format!("{}\n", child.id()))?;
        Ok(child.id())
    }

    pub fn end(&self) -> Result<()> {
        if let Some(pid) = self.pid()? {
            kill(Pid::from_raw(pid.cast_signed()), SIGKILL)?;
        }
        disk::remove_file(&self.pid_file)
    }
}
