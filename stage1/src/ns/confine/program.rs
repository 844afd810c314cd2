//! Takes the last steps of a start or an exec: the working directory, the credentials, the seccomp
//! filter and the execve.

use std::convert::Infallible;
use std::ffi::{CString, OsStr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use anyhow::{Context, Result};
use linux::paths::{self, Kind};
use linux::sys::process::{self, Forked};
use linux::sys::seccomp;
use oci_spec::runtime::{Process, Spec};
use protocol::error::{Code, ContextWithCode};
use protocol::{App, Exec, bail_with_code, error_with_code, oci};
use rustix::io::Errno;
use rustix::thread::CapabilitySet;

use super::report::Reporter;
use super::{credentials, exec_failure, home, inheritance, mknod, scheduling};

/// A program to execute with an app's environment and credentials.
pub struct Program<'a> {
    app: &'a App,
    spec: &'a Spec,
    process: &'a Process,
    args: &'a [String],
    /// Whether to override the app's own `TERM`, as an exec that has a terminal does.
    sets_term: bool,
}

impl<'a> Program<'a> {
    /// Returns the program of the app's first process.
    pub fn of_app(app: &'a App, spec: &'a Spec) -> Result<Self> {
        let process = oci::process(spec)?;
        Ok(Self {
            app,
            spec,
            process,
            args: process.args().as_deref().unwrap_or_default(),
            sets_term: false,
        })
    }

    /// Returns the program of an exec in the app.
    pub fn of_command(app: &'a App, spec: &'a Spec, command: &'a Exec) -> Result<Self> {
        Ok(Self {
            args: &command.args,
            sets_term: command.terminal,
            ..Self::of_app(app, spec)?
        })
    }

    /// Executes the program, and returns only on failure. The caller must be in the app's
    /// namespaces, with the app's root as its own.
    ///
    /// `keep` lists the sockets that stay open until the exec closes them. `last_step` runs with
    /// the app's credentials.
    pub fn run(
        &self,
        forked: &Forked,
        reporter: &Reporter,
        keep: &[BorrowedFd<'_>],
        last_step: impl FnOnce() -> Result<()>,
    ) -> Result<Infallible> {
        let Some(name) = self.args.first() else {
            bail_with_code!(InvalidArgument, "there is no command to run")
        };
        let action = || format!("run {name:?}");
        reporter.step(&action());
        let args = c_strings(self.args.iter().map(String::as_bytes)).with_context(action)?;

        // From here on no path, not even one through /proc/self/fd, can lead out of the root.
        forked.close_descriptors_except(keep)?;
        let root = paths::open_dir("/")?;
        let home = if self.app.finds_home {
            Some(home::variable(&root, self.process.user().uid()))
        } else {
            None
        };
        let environment = self.environment(home.as_deref());

        // The program would otherwise keep to the processors that systemd's units get. A cpuset
        // narrows this again.
        process::allow_every_processor();
        inheritance::set_rlimits(self.process)?;
        scheduling::apply(self.spec)?;
        self.become_user_in_working_directory(&root)?;
        drop(root);
        last_step()?;

        let path = find_executable(name, &environment).with_context(action)?;
        let path = CString::new(path.into_os_string().into_vec())?;
        let environment = c_strings(environment).with_context(action)?;

        forked.reset_signals().context("reset the signals")?;
        if self.app.emulate_mknod {
            reporter.listener(mknod::intercept()?.as_fd())?;
        }
        // The filter is loaded last, so that a profile need not allow any call of nacelle's.
        if self.has_seccomp_filter() {
            seccomp::load(&self.app.seccomp, self.app.seccomp_flags)
                .context("load the seccomp filter")?;
        }

        let Err(cause) = nix::unistd::execve(&path, &args, &environment);
        exec_failure::exit_if_executable(forked, &path, cause);
        Err(cause).context_with_code(Code::InvalidArgument, action)
    }

    fn has_seccomp_filter(&self) -> bool {
        !self.app.seccomp.is_empty()
    }

    /// Takes on the app's credentials, and enters its working directory.
    fn become_user_in_working_directory(&self, root: &OwnedFd) -> Result<()> {
        // Root tries first, since it can enter more directories than the user. The user tries
        // next, since a volume on NFS may admit the user alone.
        let entered_as_root = self.enter_working_directory(root);
        credentials::apply(self.process, self.capabilities_until_exec())?;
        let entered = match entered_as_root {
            Err(Errno::ACCESS | Errno::PERM) => self.enter_working_directory(root),
            entered => entered,
        };

        entered.context_with_code(Code::InvalidArgument, || {
            format!(
                "enter the working directory {}",
                self.process.cwd().display()
            )
        })
    }

    /// Returns the capabilities that the last steps need. Loading a seccomp filter takes either
    /// CAP_SYS_ADMIN or no_new_privs.
    fn capabilities_until_exec(&self) -> CapabilitySet {
        let loads_filter = self.has_seccomp_filter() || self.app.emulate_mknod;
        if loads_filter && self.process.no_new_privileges() != Some(true) {
            CapabilitySet::SYS_ADMIN
        } else {
            CapabilitySet::empty()
        }
    }

    fn enter_working_directory(&self, root: &OwnedFd) -> rustix::io::Result<()> {
        rustix::process::fchdir(paths::resolve(root, self.process.cwd())?)
    }

    fn environment<'b>(&'b self, home: Option<&'b [u8]>) -> Vec<&'b [u8]> {
        let mut entries: Vec<_> = self
            .process
            .env()
            .iter()
            .flatten()
            .map(String::as_bytes)
            .collect();
        for raw in &self.app.raw_env {
            set_variable(&mut entries, raw);
        }

        if self.sets_term {
            // A HOME that was looked up comes last, after TERM, so any other is removed here.
            if home.is_some() {
                entries.retain(|entry| !entry.starts_with(b"HOME="));
            }
            set_variable(&mut entries, b"TERM=xterm");
        }
        // A daemon of release 0.1.0 leaves it to the stage1 to set TERM.
        if self.app.terminal && !entries.iter().any(|entry| entry.starts_with(b"TERM=")) {
            entries.push(b"TERM=xterm");
        }
        if let Some(home) = home {
            set_variable(&mut entries, home);
        }
        entries
    }
}

/// Replaces the entry of the same name, or else adds `entry` at the end.
fn set_variable<'a>(entries: &mut Vec<&'a [u8]>, entry: &'a [u8]) {
    let name = |entry: &'a [u8]| entry.split(|byte| *byte == b'=').next();
    match entries
        .iter_mut()
        .find(|earlier| name(earlier) == name(entry))
    {
        Some(earlier) => *earlier = entry,
        None => entries.push(entry),
    }
}

/// Creates the process's working directory inside `root`, if it is missing.
pub fn create_working_directory(root: &OwnedFd, process: &Process) -> Result<()> {
    let made = match paths::ensure(root, process.cwd(), Kind::Directory) {
        Ok(_) => Ok(()),
        // The directory may exist on a volume that admits the app's user and not root. Entering it
        // later will tell.
        Err(Errno::ACCESS) => Ok(()),
        Err(error) => Err(error),
    };
    made.context_with_code(Code::InvalidArgument, || {
        format!("create the working directory {}", process.cwd().display())
    })
}

/// Looks `name` up as a shell would, in the PATH of the app's `environment`.
fn find_executable(name: &str, environment: &[&[u8]]) -> Result<PathBuf> {
    if name.contains('/') {
        return Ok(name.into());
    }

    let variable = environment
        .iter()
        .find_map(|entry| entry.strip_prefix(b"PATH="));
    let search_path = OsStr::from_bytes(variable.unwrap_or_default());
    for dir in std::env::split_paths(search_path) {
        let candidate = dir.join(name);
        if exec_failure::is_executable_file(&candidate) {
            return Ok(candidate);
        }
    }
    bail_with_code!(
        InvalidArgument,
        "executable file not found in $PATH ({})",
        search_path.display()
    )
}

fn c_strings<'a>(strings: impl IntoIterator<Item = &'a [u8]>) -> Result<Vec<CString>> {
    let converted: Result<_, _> = strings.into_iter().map(CString::new).collect();
    converted.map_err(|_| {
        error_with_code!(
            InvalidArgument,
            "an argument or environment variable contains a NUL byte"
        )
    })
}
