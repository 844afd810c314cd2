//! Starts the file server and QEMU with a pod's arguments, to find out whether they accept them.
//! QEMU runs in its jail. The machine is built and connected, but its processor never runs.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use linux::sys::net::open_tap;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{FdFlags, fcntl_setfd};

use super::jail::{INITRAMFS, Jail, KERNEL};
use super::options::Options;
use super::size::Sizes;
use super::{file_server, programs, qemu};
use crate::kvm::messages::Interface;

/// Fails with a program's own message if it cannot serve this flavour. This needs root.
pub fn try_programs(options: &Options) -> Result<()> {
    let jail = Jail::create(options)?;
    let (listener, files) = file_server::connect_ahead(&jail)?;
    let arguments = file_server::arguments(&options.virtiofsd, &listener)?;
    let mut server = Program::start(&options.virtiofsd, &arguments, &[listener.as_fd()], 0)?;
    // With this copy closed, QEMU notices if the server has ended.
    drop(listener);

    // A thread of its own enters the jail, so that the rest of this process stays outside.
    let outcome = std::thread::scope(|scope| {
        let thread = scope.spawn(|| try_qemu(options, &jail, files));
        thread
            .join()
            .map_err(|_| anyhow!("the trial has panicked"))?
    });
    // The server ends with its connection. If it has failed, that is why QEMU has.
    if outcome.is_err() {
        server.wait(options)?;
    }
    outcome
}

fn try_qemu(options: &Options, jail: &Jail, files: UnixStream) -> Result<()> {
    programs::leave_host_namespaces().context("create QEMU's namespaces")?;
    let taps = [open_tap("trial").context("create a tap device")?];
    let interface = Interface {
        mac: vec![2, 0, 0, 0, 0, 1],
        ..Interface::default()
    };
    jail.enter(options).context("enter QEMU's root")?;

    let (console, _console_end) = UnixStream::pair()?;
    let (serial, _serial_end) = UnixStream::pair()?;
    let (monitor, _monitor_end) = UnixStream::pair()?;
    let machine = qemu::Machine {
        sizes: Sizes::without_limits(options),
        kernel: format!("/{KERNEL}"),
        initramfs: format!("/{INITRAMFS}"),
        init: jail.init,
        console: &console,
        serial: &serial,
        monitor: &monitor,
        files: &files,
        interfaces: &[interface],
        taps: &taps,
    };
    let mut arguments = qemu::arguments(options, &machine);
    arguments.extend(["-S", "-monitor", "stdio"].map(String::from));
    let inherited = [
        console.as_fd(),
        serial.as_fd(),
        monitor.as_fd(),
        files.as_fd(),
        taps[0].as_fd(),
    ];
    let user = programs::qemu_user();
    let mut qemu = Program::start(&options.qemu, &arguments, &inherited, user)?;
    qemu.send("quit\n");
    qemu.wait(options)
}

/// A running program, which is killed when this is dropped.
struct Program<'a> {
    path: &'a Path,
    child: Child,
    messages: File,
}

impl<'a> Program<'a> {
    fn start(
        path: &'a Path,
        arguments: &[String],
        inherited: &[BorrowedFd<'_>],
        user: u32,
    ) -> Result<Self> {
        let messages = File::from(memfd_create("messages", MemfdFlags::CLOEXEC)?);
        for fd in inherited {
            fcntl_setfd(fd, FdFlags::empty())?;
        }
        let child = Command::new(path)
            .args(arguments)
            .env_clear()
            .uid(user)
            .gid(user)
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
    fn wait(&mut self, options: &Options) -> Result<()> {
        let timeout = Duration::from_secs(options.boot_timeout_seconds);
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
