//! The last steps, which a start and an exec share: working directory, credentials, seccomp, execve.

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
use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::io::Errno;
use rustix::thread::CapabilitySet;

use super::report::Reporter;
use super::{credentials, home, mknod};

pub struct Program<'a> {
    app: &'a App,
    process: &'a Process,
    args: &'a [String],
    /// An exec that has a terminal is told so, whatever the app's own `TERM` is.
    sets_term: bool,
}

impl<'a> Program<'a> {
    pub fn of_app(app: &'a App, spec: &'a Spec) -> Result<Self> {
        let process = oci::process(spec)?;
        Ok(Self {
            app,
            process,
            args: process.args().as_deref().unwrap_or_default(),
            sets_term: false,
        })
    }

    pub fn of_command(app: &'a App, spec: &'a Spec, command: &'a Exec) -> Result<Self> {
        Ok(Self {
            args: &command.args,
            sets_term: command.terminal,
            ..Self::of_app(app, spec)?
        })
    }

    /// The caller is in the app's namespaces, with the app's root as its own.
    /// `keep` are sockets that close with the exec, and `last_step` runs with the app's credentials.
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
        let home = self
            .app
            .finds_home
            .then(|| home::variable(&root, self.process.user().uid()));
        let environment = self.environment(home.as_deref());
        // A cpuset narrows this again. Without it, the program would keep to the processors that systemd's units get.
        process::allow_every_processor();
        // Root comes first, since it can enter more directories than the user. A volume on NFS may admit the user alone.
        let entered_as_root = self.enter_working_directory(&root);

        // Loading the filter last means that a profile need not allow anything of ours.
        let filtered = !self.app.seccomp.is_empty();
        let needs_admin =
            (filtered || self.app.emulate_mknod) && self.process.no_new_privileges() != Some(true);
        credentials::assume(
            self.process,
            if needs_admin {
                CapabilitySet::SYS_ADMIN
            } else {
                CapabilitySet::empty()
            },
        )?;
        let entered = match entered_as_root {
            Err(Errno::ACCESS | Errno::PERM) => self.enter_working_directory(&root),
            entered => entered,
        };
        entered.context_with_code(Code::InvalidArgument, || {
            format!(
                "enter the working directory {}",
                self.process.cwd().display()
            )
        })?;
        drop(root);
        last_step()?;
        let path = CString::new(
            find(name, &environment)
                .with_context(action)?
                .into_os_string()
                .into_vec(),
        )?;
        let environment = c_strings(environment).with_context(action)?;
        forked.reset_signals().context("reset the signals")?;
        if self.app.emulate_mknod {
            reporter.listener(mknod::intercept()?.as_fd())?;
        }
        if filtered {
            seccomp::load(&self.app.seccomp, self.app.seccomp_flags)
                .context("load the seccomp filter")?;
        }

        let Err(cause) = nix::unistd::execve(&path, &args, &environment);
        super::unrunnable::exit_if_executable(forked, &path, cause);
        Err(cause).context_with_code(Code::InvalidArgument, action)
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
            // Before HOME, which is last if we have looked it up.
            entries.retain(|entry| home.is_none() || !entry.starts_with(b"HOME="));
            set_variable(&mut entries, b"TERM=xterm");
        }
        // A daemon of the first release leaves this to us.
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

pub fn create_working_directory(root: &OwnedFd, process: &Process) -> Result<()> {
    let made = match paths::ensure(root, process.cwd(), Kind::Directory) {
        // It may be there, on a volume that admits the app's user and not root. Entering it will tell.
        Err(Errno::ACCESS) => Ok(()),
        made => made.map(drop),
    };
    made.context_with_code(Code::InvalidArgument, || {
        format!("create the working directory {}", process.cwd().display())
    })
}

/// As a shell would, but with the app's PATH.
fn find(name: &str, environment: &[&[u8]]) -> Result<PathBuf> {
    if name.contains('/') {
        return Ok(name.into());
    }
    let search = OsStr::from_bytes(
        environment
            .iter()
            .find_map(|entry| entry.strip_prefix(b"PATH="))
            .unwrap_or_default(),
    );
    let runnable = |path: &PathBuf| {
        path.is_file() && accessat(CWD, path, Access::EXEC_OK, AtFlags::EACCESS).is_ok()
    };
    let found = std::env::split_paths(search)
        .map(|dir| dir.join(name))
        .find(runnable);
    found.ok_or_else(|| {
        error_with_code!(
            InvalidArgument,
            "executable file not found in $PATH ({})",
            search.display()
        )
    })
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
