//! Our ends of a task's pipes, terminal or socket.

use std::os::fd::OwnedFd;

use anyhow::{Context as _, Result};
use linux::poller::{Interest, Poller};
use protocol::TerminalSize;
use protocol::error::warn;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer};

use super::{Context, Slot};
use crate::engine::{Event, Stream, Task};
use crate::ns::confine::{ChildStdio, set_terminal_size};

/// The most that a process can have left in a pipe, if it raised the pipe's size as far as it may by default.
const MAX_LEFT_BEHIND: usize = 1 << 20;

const CTRL_D: u8 = 4;

pub struct Streams {
    task: Task,
    input: Option<OwnedFd>,
    unwritten: Vec<u8>,
    close_when_written: bool,
    outputs: [Option<Output>; 2],
    /// Kept to the end, even if the task closes its side for a while: closing ours would hang up on it.
    terminal: Option<OwnedFd>,
    /// The task's side of the terminal, held until the task ends. A terminal reads as ended whenever nobody has that side
    /// open, and systemd opens its console anew for each line.
    terminal_peer: Option<OwnedFd>,
}

struct Output {
    fd: OwnedFd,
    /// Once set, how much more may be reported. The rest comes from processes left in the background, and is dropped.
    allowance: Option<usize>,
}

impl Streams {
    pub fn none(task: Task) -> Self {
        Self {
            task,
            input: None,
            unwritten: Vec::new(),
            close_when_written: false,
            outputs: [None, None],
            terminal: None,
            terminal_peer: None,
        }
    }

    /// A terminal comes later, from inside the app.
    pub fn open(
        task: Task,
        stdin: bool,
        terminal: Option<TerminalSize>,
    ) -> Result<(Self, ChildStdio)> {
        let mut streams = Self::none(task);
        if let Some(size) = terminal {
            return Ok((streams, ChildStdio::Terminal(size)));
        }
        let pipe = || pipe_with(PipeFlags::CLOEXEC).context("create a pipe");
        let (stdin, input) = stdin.then(pipe).transpose()?.unzip();
        let ((our_stdout, stdout), (our_stderr, stderr)) = (pipe()?, pipe()?);
        for ours in input.iter().chain([&our_stdout, &our_stderr]) {
            ioctl_fionbio(ours, true)?;
        }
        streams.input = input;
        streams.outputs = [our_stdout, our_stderr].map(|fd| {
            Some(Output {
                fd,
                allowance: None,
            })
        });
        Ok((
            streams,
            ChildStdio::Pipes {
                stdin,
                stdout,
                stderr,
            },
        ))
    }

    pub fn use_terminal(&mut self, master: OwnedFd) -> Result<()> {
        self.terminal = Some(master.try_clone()?);
        self.terminal_peer = Some(ioctl_tiocgptpeer(
            &master,
            OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC,
        )?);
        self.use_two_way(master)
    }

    /// Lets the terminal come to its end, once the task's processes have closed it too.
    pub fn release_terminal(&mut self) {
        self.terminal_peer = None;
    }

    pub fn use_two_way(&mut self, fd: OwnedFd) -> Result<()> {
        ioctl_fionbio(&fd, true)?;
        self.input = Some(fd.try_clone()?);
        self.outputs[0] = Some(Output {
            fd,
            allowance: None,
        });
        Ok(())
    }

    pub fn hold(&mut self, held: bool, poller: &Poller) {
        for (output, slot) in self.outputs.iter().zip([Slot::Stdout, Slot::Stderr]) {
            let Some(Output { fd, .. }) = output else {
                continue;
            };
            if held {
                poller.forget(fd);
            } else if let Err(error) = poller.watch(fd, slot.token(self.task), Interest::EPOLLIN) {
                warn(&error);
            }
        }
    }

    pub fn read(&mut self, stream: Stream, buffer: &mut [u8], context: &mut Context) {
        let slot = &mut self.outputs[stream as usize];
        let Some(output) = slot else { return };
        match rustix::io::read(&output.fd, buffer) {
            Err(Errno::AGAIN | Errno::INTR) => {}
            // A terminal ends with EIO, and a socket may with ECONNRESET.
            Ok(0) | Err(_) => {
                context.poller.forget(&output.fd);
                *slot = None;
            }
            Ok(_) if output.allowance == Some(0) => {}
            Ok(length) => {
                context.events.push_back(Event::Output {
                    task: self.task,
                    stream,
                    length,
                });
                if let Some(allowance) = output.allowance {
                    output.allow(allowance.saturating_sub(length));
                }
            }
        }
    }

    /// Stops waiting for an end of file: what is in the pipes now is all that will be reported.
    pub fn cut_off(&mut self) {
        self.outputs
            .iter_mut()
            .flatten()
            .for_each(|output| output.allow(MAX_LEFT_BEHIND));
    }

    pub fn is_delivered(&self) -> bool {
        self.outputs
            .iter()
            .flatten()
            .all(|output| output.allowance == Some(0))
    }

    /// Whether a process in the background still holds a pipe, and would get SIGPIPE if we closed it.
    pub fn is_held_open(&self) -> bool {
        self.terminal.is_none() && self.outputs.iter().any(Option::is_some)
    }

    pub fn write(&mut self, input: &[u8], context: &mut Context) {
        self.unwritten.extend_from_slice(input);
        self.flush(context);
    }

    pub fn flush(&mut self, context: &mut Context) {
        while let Some(input) = self.input.as_ref().filter(|_| !self.unwritten.is_empty()) {
            match rustix::io::write(input, &self.unwritten) {
                Ok(written) => drop(self.unwritten.drain(..written)),
                Err(Errno::AGAIN)
                    if context
                        .poller
                        .watch(input, Slot::Stdin.token(self.task), Interest::EPOLLOUT)
                        .is_ok() =>
                {
                    return;
                }
                Err(_) => break,
            }
        }
        self.unwritten = Vec::new();
        self.input
            .iter()
            .for_each(|input| context.poller.forget(input));
        context.events.push_back(Event::InputTaken(self.task));
        if self.close_when_written {
            self.close_input(context);
        }
    }

    /// Tells the task that no more input will come. A terminal can only be told by Ctrl-D, which ends an idle shell.
    pub fn end_input(&mut self, context: &mut Context) {
        if let Some(terminal) = self.terminal.as_ref().filter(|_| !self.close_when_written) {
            if self.unwritten.is_empty() {
                // If the terminal is full, nothing is reading it.
                let _ = rustix::io::write(terminal, &[CTRL_D]);
            } else {
                self.unwritten.push(CTRL_D);
            }
        }
        self.close_input(context);
    }

    fn close_input(&mut self, context: &mut Context) {
        self.close_when_written = true;
        if let Some(input) = self.input.take_if(|_| self.unwritten.is_empty()) {
            context.poller.forget(&input);
            // A socket has a second descriptor, so closing this one would tell it nothing. Others refuse the call.
            let _ = rustix::net::shutdown(input, rustix::net::Shutdown::Write);
        }
    }

    /// Drops input that nobody will read any more.
    pub fn abandon_input(&mut self, context: &mut Context) {
        self.unwritten = Vec::new();
        self.close_input(context);
    }

    pub fn resize(&self, size: TerminalSize) {
        if let Some(Err(cause)) = self
            .terminal
            .as_ref()
            .map(|terminal| set_terminal_size(terminal, size))
        {
            warn(&anyhow::Error::new(cause).context("resize a terminal"));
        }
    }

    pub fn close(&mut self, context: &mut Context) {
        self.abandon_input(context);
        self.hold(true, &context.poller);
        (self.outputs, self.terminal) = ([None, None], None);
    }
}

impl Output {
    fn allow(&mut self, at_most: usize) {
        let readable = poll(
            &mut [PollFd::new(&self.fd, PollFlags::IN)],
            Some(&Timespec::default()),
        ) != Ok(0);
        self.allowance = Some(if readable { at_most } else { 0 });
    }
}
