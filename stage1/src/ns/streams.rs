//! Reads and writes the supervisor's ends of a task's pipes, terminal or socket.

use std::os::fd::OwnedFd;

use anyhow::{Context as _, Result};
use linux::poller::{Interest, Poller};
use protocol::TerminalSize;
use protocol::error::warn;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer};

use super::buffers::BufferSize;
use super::{Context, Slot};
use crate::engine::{Event, Stream, Task};
use crate::ns::confine::{ChildStdio, set_terminal_size};

/// The most that a process can have left in a pipe. By default, it cannot make a pipe any larger.
const MAX_PIPE_CONTENTS: usize = 1 << 20;

const CTRL_D: u8 = 4;

/// A task's input and output. No operation on them blocks.
pub struct Streams {
    task: Task,
    input: Option<OwnedFd>,
    /// Input that the task has not taken yet.
    unwritten: Vec<u8>,
    close_when_written: bool,
    /// Standard output and standard error. Each is `None` once it has ended.
    outputs: [Option<Output>; 2],
    /// The master side of the terminal. It stays open even if the task closes its side for a while,
    /// because closing it would hang up on the task.
    terminal: Option<OwnedFd>,
    /// The task's side of the terminal, held until the task ends. A terminal reads as ended
    /// whenever nobody has that side open, and systemd opens its console anew for each line.
    terminal_peer: Option<OwnedFd>,
    /// The size of the input pipe of an exec, or of the socket of a dial.
    buffer_size: Option<BufferSize>,
}

struct Output {
    fd: OwnedFd,
    /// How many more bytes may be reported, once the output is cut off. Anything beyond that comes
    /// from processes left in the background, and is dropped.
    allowance: Option<usize>,
}

impl Streams {
    /// Returns streams that have no descriptors yet.
    pub fn none(task: Task) -> Self {
        Self {
            task,
            input: None,
            unwritten: Vec::new(),
            close_when_written: false,
            outputs: [None, None],
            terminal: None,
            terminal_peer: None,
            buffer_size: None,
        }
    }

    /// Creates a task's pipes, and returns both sides. A task with a terminal gets no pipes, and
    /// its terminal comes later, from inside the app.
    pub fn open(
        task: Task,
        has_stdin: bool,
        terminal: Option<TerminalSize>,
    ) -> Result<(Self, ChildStdio)> {
        let mut streams = Self::none(task);
        if let Some(size) = terminal {
            return Ok((streams, ChildStdio::Terminal(size)));
        }

        let mut stdin = None;
        if has_stdin {
            let (reader, writer) = create_pipe()?;
            stdin = Some(reader);
            streams.input = Some(writer);
        }
        let (our_stdout, stdout) = create_pipe()?;
        let (our_stderr, stderr) = create_pipe()?;

        for ours in streams.input.iter().chain([&our_stdout, &our_stderr]) {
            ioctl_fionbio(ours, true)?;
        }
        streams.outputs = [Some(Output::new(our_stdout)), Some(Output::new(our_stderr))];
        Ok((
            streams,
            ChildStdio::Pipes {
                stdin,
                stdout,
                stderr,
            },
        ))
    }

    /// Sizes the input pipe if there is one, and keeps `size` until the streams are dropped.
    pub fn set_buffer_size(&mut self, size: BufferSize) -> Result<()> {
        if let Some(pipe) = &self.input {
            size.apply_to_pipe(pipe).context("resize a pipe")?;
        }
        self.buffer_size = Some(size);
        Ok(())
    }

    /// Takes the master side of the task's terminal as its input and output.
    pub fn use_terminal(&mut self, master: OwnedFd) -> Result<()> {
        self.terminal = Some(master.try_clone()?);
        self.terminal_peer = Some(ioctl_tiocgptpeer(
            &master,
            OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC,
        )?);
        self.use_two_way(master)
    }

    /// Closes the supervisor's copy of the task's side of the terminal. The terminal then ends once
    /// the task's processes have closed it too.
    pub fn release_terminal(&mut self) {
        self.terminal_peer = None;
    }

    /// Uses one descriptor, a socket or a terminal, for both input and standard output.
    pub fn use_two_way(&mut self, fd: OwnedFd) -> Result<()> {
        ioctl_fionbio(&fd, true)?;
        self.input = Some(fd.try_clone()?);
        self.outputs[0] = Some(Output::new(fd));
        Ok(())
    }

    /// Stops watching the outputs if `held`, and otherwise starts to.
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

    /// Reads once from `stream` into `buffer`, and queues an `Output` event for the bytes.
    pub fn read(&mut self, stream: Stream, buffer: &mut [u8], context: &mut Context) {
        let slot = &mut self.outputs[stream as usize];
        let Some(output) = slot else { return };
        match rustix::io::read(&output.fd, buffer) {
            Err(Errno::AGAIN | Errno::INTR) => {}
            // A terminal ends with EIO, and a socket may end with ECONNRESET.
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

    /// Stops waiting for an end of file. Only what is in the pipes now will be reported.
    pub fn cut_off(&mut self) {
        for output in self.outputs.iter_mut().flatten() {
            output.allow(MAX_PIPE_CONTENTS);
        }
    }

    /// Returns whether there is no more output to report.
    pub fn is_delivered(&self) -> bool {
        self.outputs
            .iter()
            .flatten()
            .all(|output| output.allowance == Some(0))
    }

    /// Returns whether a process in the background still holds a pipe. Closing the pipe would give
    /// that process SIGPIPE.
    pub fn is_held_open(&self) -> bool {
        self.terminal.is_none() && self.outputs.iter().any(Option::is_some)
    }

    /// Queues `input` for the task, and writes as much of it as fits now.
    pub fn write(&mut self, input: &[u8], context: &mut Context) {
        self.unwritten.extend_from_slice(input);
        self.flush(context);
    }

    /// Writes queued input. Reports `InputTaken` once it is all written, or cannot be.
    pub fn flush(&mut self, context: &mut Context) {
        while let Some(input) = &self.input
            && !self.unwritten.is_empty()
        {
            match rustix::io::write(input, &self.unwritten) {
                Ok(written) => {
                    self.unwritten.drain(..written);
                }
                Err(Errno::AGAIN) => {
                    let token = Slot::Stdin.token(self.task);
                    if context
                        .poller
                        .watch(input, token, Interest::EPOLLOUT)
                        .is_ok()
                    {
                        return;
                    }
                    break;
                }
                Err(_) => break,
            }
        }

        self.unwritten = Vec::new();
        if let Some(input) = &self.input {
            context.poller.forget(input);
        }
        context.events.push_back(Event::InputTaken(self.task));
        if self.close_when_written {
            self.close_input(context);
        }
    }

    /// Tells the task that no more input will come. A terminal can only be told with Ctrl-D, which
    /// ends an idle shell.
    pub fn end_input(&mut self, context: &mut Context) {
        if let Some(terminal) = &self.terminal
            && !self.close_when_written
        {
            if self.unwritten.is_empty() {
                // A failure is ignored: if the terminal is full, nothing is reading it.
                let _ = rustix::io::write(terminal, &[CTRL_D]);
            } else {
                self.unwritten.push(CTRL_D);
            }
        }
        self.close_input(context);
    }

    /// Closes the input now, or else once the queued input is written.
    fn close_input(&mut self, context: &mut Context) {
        self.close_when_written = true;
        if self.unwritten.is_empty()
            && let Some(input) = self.input.take()
        {
            context.poller.forget(&input);
            // A socket has a second descriptor, so closing this one would not tell its peer. On a
            // pipe or a terminal, the call just fails.
            let _ = rustix::net::shutdown(input, rustix::net::Shutdown::Write);
        }
    }

    /// Drops input that nobody will read any more.
    pub fn abandon_input(&mut self, context: &mut Context) {
        self.unwritten = Vec::new();
        self.close_input(context);
    }

    /// Resizes the task's terminal, if it has one.
    pub fn resize(&self, size: TerminalSize) {
        if let Some(terminal) = &self.terminal
            && let Err(cause) = set_terminal_size(terminal, size)
        {
            warn(&anyhow::Error::new(cause).context("resize a terminal"));
        }
    }

    /// Closes the input and the outputs, and drops whatever is still in them.
    pub fn close(&mut self, context: &mut Context) {
        self.abandon_input(context);
        self.hold(true, &context.poller);
        self.outputs = [None, None];
        self.terminal = None;
    }
}

impl Output {
    fn new(fd: OwnedFd) -> Self {
        Self {
            fd,
            allowance: None,
        }
    }

    /// Sets the allowance to `at_most`, or to zero if there is nothing to read now.
    fn allow(&mut self, at_most: usize) {
        let mut polled = [PollFd::new(&self.fd, PollFlags::IN)];
        let is_empty = poll(&mut polled, Some(&Timespec::default())) == Ok(0);
        self.allowance = Some(if is_empty { 0 } else { at_most });
    }
}

fn create_pipe() -> Result<(OwnedFd, OwnedFd)> {
    pipe_with(PipeFlags::CLOEXEC).context("create a pipe")
}
