//! A confined process's standard input, output and error: pipes to the supervisor, or a terminal of the app's own.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result};
use oci_spec::runtime::User;
use protocol::TerminalSize;
use rustix::fs::{Gid, Mode, Uid, fchmod, fchown};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout, stderr, stdin, stdout};
use rustix::termios::{Winsize, tcsetwinsize};

use super::devices;
use super::report::Reporter;

pub enum ChildStdio {
    Pipes {
        stdin: Option<OwnedFd>,
        stdout: OwnedFd,
        stderr: OwnedFd,
    },
    Terminal(TerminalSize),
}

impl ChildStdio {
    /// The helper's part: lets go of the supervisor's own streams.
    pub(super) fn install(&self) -> Result<()> {
        disconnect()?;
        if let Self::Pipes {
            stdin,
            stdout,
            stderr,
        } = self
        {
            stdin.as_ref().map(dup2_stdin).transpose()?;
            dup2_stdout(stdout)?;
            dup2_stderr(stderr)?;
        }
        Ok(())
    }

    /// The helper's too. Programs open their own streams again as `/dev/stdout`, so the pipes become the user's, by its ID
    /// on the host. Other users may open them too, each in its own direction, for a program that drops to another user
    /// first. That gives nothing away: a pipe has no name but those in `/proc/PID/fd`, which the kernel guards.
    pub(super) fn hand_over(&self, uid: u32, gid: u32) -> Result<()> {
        if matches!(self, Self::Terminal(_)) {
            return Ok(());
        }
        for (pipe, mode) in [(stdin(), 0o644), (stdout(), 0o622), (stderr(), 0o622)] {
            let given = fchmod(pipe, Mode::from_raw_mode(mode))
                .and_then(|()| fchown(pipe, Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid))));
            given.with_context(|| format!("give the pipes to user {uid}"))?;
        }
        Ok(())
    }

    /// The real process's part, once the app's `/dev` exists. Returns the terminal, if there is one.
    pub(super) fn connect(
        &self,
        root: &OwnedFd,
        user: &User,
        reporter: &Reporter,
    ) -> Result<Option<OwnedFd>> {
        rustix::process::setsid().context("start a session")?;
        let owner = Some(Uid::from_raw(user.uid()));
        match self {
            Self::Terminal(size) => {
                return open_terminal(root, owner, *size, reporter)
                    .map(Some)
                    .context("open a terminal");
            }
            Self::Pipes { stdin: Some(_), .. } => {}
            // An app may have no /dev/null, or have replaced it. The input then stays the empty pipe that it is now.
            Self::Pipes { stdin: None, .. } => {
                if let Ok(null) = devices::open_null(root) {
                    dup2_stdin(null)?;
                }
            }
        }

        Ok(None)
    }
}

pub fn set_terminal_size(terminal: impl AsFd, size: TerminalSize) -> io::Result<()> {
    let clamp = |cells| u16::try_from(cells).unwrap_or(u16::MAX);
    let size = Winsize {
        ws_row: clamp(size.rows),
        ws_col: clamp(size.columns),
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    Ok(tcsetwinsize(terminal, size)?)
}

fn open_terminal(
    root: &OwnedFd,
    owner: Option<Uid>,
    size: TerminalSize,
    reporter: &Reporter,
) -> Result<OwnedFd> {
    let master = devices::open_ptmx(root)?;
    unlockpt(&master)?;
    set_terminal_size(&master, size)?;
    let terminal = ioctl_tiocgptpeer(
        &master,
        OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC,
    )?;
    fchown(&terminal, owner, None)?;
    rustix::process::ioctl_tiocsctty(&terminal)?;
    replace_all(&terminal)?;
    reporter.terminal(master.as_fd())?;
    Ok(terminal)
}

/// Fills the three with a pipe that leads nowhere. Closing them would let other descriptors take their numbers.
pub(super) fn disconnect() -> io::Result<()> {
    replace_all(&pipe_with(PipeFlags::CLOEXEC)?.0)
}

fn replace_all(fd: &OwnedFd) -> io::Result<()> {
    Ok(dup2_stdin(fd)
        .and_then(|()| dup2_stdout(fd))
        .and_then(|()| dup2_stderr(fd))?)
}
