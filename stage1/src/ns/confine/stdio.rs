//! Sets up a confined process's standard input, output and error. They are either pipes to the
//! supervisor, or a terminal from the app's own `/dev/pts`.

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

/// The standard streams that a new process is to get.
pub enum ChildStdio {
    /// The process's ends of the pipes. `stdin` is absent if the process takes no input.
    Pipes {
        stdin: Option<OwnedFd>,
        stdout: OwnedFd,
        stderr: OwnedFd,
    },
    /// A terminal of this size, which the process opens inside the app.
    Terminal(TerminalSize),
}

impl ChildStdio {
    /// Replaces the streams that the helper has inherited from the supervisor.
    pub(super) fn install(&self) -> Result<()> {
        disconnect()?;
        if let Self::Pipes {
            stdin,
            stdout,
            stderr,
        } = self
        {
            if let Some(stdin) = stdin {
                dup2_stdin(stdin)?;
            }
            dup2_stdout(stdout)?;
            dup2_stderr(stderr)?;
        }
        Ok(())
    }

    /// Makes a user the owner of the pipes that the helper has installed. The IDs are the host's.
    ///
    /// Programs need this to open their own streams again, as with `/dev/stdout`. Other users may
    /// also open each pipe in its own direction, because a program may switch to another user
    /// first. That is safe: a pipe's only names are in `/proc/PID/fd`, which the kernel guards.
    pub(super) fn give_to_user(&self, uid: u32, gid: u32) -> Result<()> {
        if matches!(self, Self::Terminal(_)) {
            return Ok(());
        }

        let owner = Some(Uid::from_raw(uid));
        let group = Some(Gid::from_raw(gid));
        let action = || format!("give the pipes to user {uid}");
        for (pipe, mode) in [(stdin(), 0o644), (stdout(), 0o622), (stderr(), 0o622)] {
            fchmod(pipe, Mode::from_raw_mode(mode)).with_context(action)?;
            fchown(pipe, owner, group).with_context(action)?;
        }
        Ok(())
    }

    /// Starts a session, and opens any stream that comes from the app's `/dev`. The real process
    /// calls this once that exists. Returns the terminal, if there is one.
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
                let terminal =
                    open_terminal(root, owner, *size, reporter).context("open a terminal")?;
                return Ok(Some(terminal));
            }
            Self::Pipes { stdin: Some(_), .. } => {}
            // An app may have no /dev/null, or may have replaced it. The input then remains the
            // empty pipe that the helper installed.
            Self::Pipes { stdin: None, .. } => {
                if let Ok(null) = devices::open_null(root) {
                    dup2_stdin(null)?;
                }
            }
        }

        Ok(None)
    }
}

/// Resizes a terminal. A size that is too large for the kernel is clamped.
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

/// Opens a new terminal as the caller's controlling terminal and standard streams. Sends its master
/// side to the supervisor.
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
    replace_standard_streams(&terminal)?;

    reporter.terminal(master.as_fd())?;
    Ok(terminal)
}

/// Replaces the standard streams with a pipe that leads nowhere. Closing them instead would let
/// other descriptors take their numbers.
pub(super) fn disconnect() -> io::Result<()> {
    let pipe = pipe_with(PipeFlags::CLOEXEC)?;
    replace_standard_streams(&pipe.0)
}

fn replace_standard_streams(fd: &OwnedFd) -> io::Result<()> {
    dup2_stdin(fd)?;
    dup2_stdout(fd)?;
    dup2_stderr(fd)?;
    Ok(())
}
