//! The last steps, which a start and an exec share: working directory, credentials, seccomp, execve.

use std::convert::Infallible;
use std::ffi::{CString, OsStr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use anyhow::{Context, Result};
use oci_spec::runtime::{Process, Spec};
use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::thread::CapabilitySet;

use super::report::Reporter;
use super::{credentials, mknod};
use crate::error::{Blame, Code};
use crate::paths::{self, Kind};
use crate::protocol::{App, Exec};
use crate::sys::process::Forked;
use crate::sys::seccomp;
use crate::{failure, oci, refuse};

pub struct Program<'a> {
    app: &'a App,
    process: &'a Process,
    args: &'a [String],
    terminal: bool,
}

impl<'a> Program<'a> {
    pub fn of_app(app: &'a App, spec: &'a Spec) -> Result<Self> {
        let process = oci::process(spec)?;
        Ok(Self { app, process, args: process.args().as_deref().unwrap_or_default(), terminal: app.terminal })
    }

    pub fn of_command(app: &'a App, spec: &'a Spec, command: &'a Exec) -> Result<Self> {
        Ok(Self { args: &command.args, terminal: command.terminal, ..Self::of_app(app, spec)? })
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
        let Some(name) = self.args.first() else { refuse!(InvalidArgument, "there is no command to run") };
        let action = || format!("run {name:?}");
        reporter.step(&action());
        let args = c_strings(self.args.iter().map(String::as_bytes)).with_context(action)?;
        let environment = self.environment();

        // From here on no path, not even one through /proc/self/fd, can lead out of the root.
        forked.close_descriptors_except(keep)?;
        let cwd = self.process.cwd();
        let entered = paths::open_dir("/").and_then(|root| Ok(rustix::process::fchdir(paths::resolve(root, cwd)?)?));
        entered.blame(Code::InvalidArgument, || format!("enter the working directory {}", cwd.display()))?;

        // Loading the filter last means that a profile need not allow anything of ours.
        let filtered = !self.app.seccomp.is_empty();
        let needs_admin = (filtered || self.app.emulate_mknod) && self.process.no_new_privileges() != Some(true);
        credentials::assume(self.process, if needs_admin { CapabilitySet::SYS_ADMIN } else { CapabilitySet::empty() })?;
        last_step()?;
        let path = CString::new(find(name, &environment).with_context(action)?.into_os_string().into_vec())?;
        let environment = c_strings(environment).with_context(action)?;
        forked.reset_signals().context("reset the signals")?;
        if self.app.emulate_mknod {
            reporter.listener(mknod::intercept()?.as_fd())?;
        }
        if filtered {
            seccomp::load(&self.app.seccomp, self.app.seccomp_flags).context("load the seccomp filter")?;
        }

        let Err(cause) = nix::unistd::execve(&path, &args, &environment);
        super::unrunnable::exit_if_executable(forked, &path, cause);
        Err(cause).blame(Code::InvalidArgument, action)
    }

    fn environment(&self) -> Vec<&[u8]> {
        let name = |entry: &'a [u8]| entry.split(|byte| *byte == b'=').next();
        let raw = |entry: &'a [u8]| self.app.raw_env.iter().map(Vec::as_slice).find(|raw| name(raw) == name(entry));
        let entries = self.process.env().iter().flatten().map(String::as_bytes);
        let mut entries: Vec<_> = entries.map(|entry| raw(entry).unwrap_or(entry)).collect();
        if self.terminal && !entries.iter().any(|entry| entry.starts_with(b"TERM=")) {
            entries.push(b"TERM=xterm");
        }
        entries
    }
}

pub fn create_working_directory(root: &OwnedFd, process: &Process) -> Result<()> {
    let made = paths::ensure(root, process.cwd(), Kind::Directory);
    made.map(drop).blame(Code::InvalidArgument, || format!("create the working directory {}", process.cwd().display()))
}

/// As a shell would, but with the app's PATH.
fn find(name: &str, environment: &[&[u8]]) -> Result<PathBuf> {
    if name.contains('/') {
        return Ok(name.into());
    }
    let search =
        OsStr::from_bytes(environment.iter().find_map(|entry| entry.strip_prefix(b"PATH=")).unwrap_or_default());
    let runnable = |path: &PathBuf| path.is_file() && accessat(CWD, path, Access::EXEC_OK, AtFlags::EACCESS).is_ok();
    let found = std::env::split_paths(search).map(|dir| dir.join(name)).find(runnable);
    found.ok_or_else(|| failure!(InvalidArgument, "executable file not found in $PATH ({})", search.display()))
}

fn c_strings<'a>(strings: impl IntoIterator<Item = &'a [u8]>) -> Result<Vec<CString>> {
    let converted: Result<_, _> = strings.into_iter().map(CString::new).collect();
    converted.map_err(|_| failure!(InvalidArgument, "an argument or environment variable contains a NUL byte"))
}
