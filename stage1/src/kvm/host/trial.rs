//! Starts the file server and QEMU with a pod's arguments, to find out whether they accept them.
//! The machine is built and connected, but its processor never runs.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{FdFlags, fcntl_setfd};

use super::jail::Jail;
use super::options::Options;
use super::{file_server, qemu};

/// Fails with a program's own message if it cannot serve this flavour. This needs root.
pub fn try_programs(options: &Options) -> Result<()> {
    let jail = Jail::create(options)?;
    let (listener, files) = file_server::connect_ahead(&jail)?;
    let arguments = file_server::arguments(&options.virtiofsd, &listener)?;
    let mut server = Program::start(&options.virtiofsd, &arguments, &[listener.as_fd()])?;
    // With this copy closed, QEMU notices if the server has ended.
    drop(listener);

    let (console, _console_end) = UnixStream::pair()?;
    let (serial, _serial_end) = UnixStream::pair()?;
    let machine = qemu::Machine {
        memory_mib: options.memory_mib,
        cpus: options.cpus,
        kernel: jail.kernel_from_outside(options).display().to_string(),
        initramfs: options.initramfs.display().to_string(),
        init: jail.init,
        console: &console,
        serial: &serial,
        files: &files,
        interfaces: &[],
        taps: &[],
    };
    let mut arguments = qemu::arguments(options, &machine);
    arguments.extend(["-S", "-monitor", "stdio"].map(String::from));
    let inherited = [console.as_fd(), serial.as_fd(), files.as_fd(), jail.as_fd()];
    let mut qemu = Program::start(&options.qemu, &arguments, &inherited)?;
    qemu.send("quit\n");
    let timeout = Duration::from_secs(options.boot_timeout_seconds);
    let outcome = qemu.wait(timeout);

    // The server ends with its connection. If it has failed, that is why QEMU has.
    drop((qemu, files));
    if outcome.is_err() {
        server.wait(timeout)?;
    }
    outcome
}

/// A running program, which is killed when this is dropped.
struct Program<'a> {
    path: &'a Path,
    child: Child,
    messages: File,
}

impl<'a> Program<'a> {
    fn start(path: &'a Path, arguments: &[String], inherited: &[BorrowedFd<'_>]) -> Result<Self> {
        let messages = File::from(memfd_create("messages", MemfdFlags::CLOEXEC)?);
        for fd in inherited {
            fcntl_setfd(fd, FdFlags::empty())?;
        }
        let child = Command::new(path)
            .args(arguments)
            .env_clear()
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(messages.try_clone()?)
            .spawn()
            .with_context(|| format!("run {}", path.display()))?;
        Ok(Self {
            path,
            child,
            messages,
        })
    }

    /// Writes to the program's input. If it has ended already, [`Self::wait`] says why.
    fn send(&mut self, text: &str) {
        if let Some(input) = &mut self.child.stdin {
            let _ = input.write_all(text.as_bytes());
        }
    }

    /// Waits for the program to end, and fails unless it has succeeded.
    fn wait(&mut self, timeout: Duration) -> Result<()> {
        let deadline = Instant::now() + timeout;
        while Instant::now() < deadline {
            match self.child.try_wait()? {
                Some(status) if status.success() => return Ok(()),
                Some(status) => bail!("{}: {}", self.path.display(), self.reason_for(status)?),
                None => std::thread::sleep(Duration::from_millis(10)),
            }
        }
        bail!(
            "{} gives no answer in {} seconds",
            self.path.display(),
            timeout.as_secs()
        )
    }

    /// Returns the first message of the program that is no warning, or else its exit status.
    fn reason_for(&mut self, status: ExitStatus) -> Result<String> {
        let mut printed = Vec::new();
        self.messages.rewind()?;
        self.messages.read_to_end(&mut printed)?;
        let printed = String::from_utf8_lossy(&printed);
        match printed.lines().find(|line| !line.contains("warning")) {
            Some(line) => Ok(line.into()),
            None => Ok(status.to_string()),
        }
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
