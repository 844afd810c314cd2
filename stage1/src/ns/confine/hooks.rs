//! OCI hooks, which come from the operator's CDI specs. All but `startContainer` are programs of the host and run
//! unconfined, so an app that has hooks is finished in a copy of the host's mount namespace, at its bundle's `rootfs`.
//!
//! The helper and the app's first process take turns over a socket: the process mounts, the helper runs the hooks of the
//! runtime's namespaces, the process runs its own and executes, and the helper runs `poststart`.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use linux::sys::process::open_pidfd;
use linux::{mounts, paths};
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::Pid;
use oci_spec::runtime::{Hook, Hooks, Spec};
use protocol::{App, bundle};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mount::{MountPropagationFlags, mount_change};

use super::report::Reporter;
use crate::assemble::Tree;

const READY: u8 = 1;

type Stage = fn(&Hooks) -> &Option<Vec<Hook>>;

pub struct Runner<'a> {
    app: &'a App,
    spec: &'a Spec,
    reporter: &'a Reporter,
}

/// The namespaces that the helper was born in, and the host's network.
pub struct Host<'a> {
    mounts: File,
    pids: File,
    network: &'a File,
}

impl<'a> Host<'a> {
    pub fn open(network: &'a File) -> Result<Self> {
        let open = |kind| {
            File::open(format!("/proc/self/ns/{kind}")).context("open the host's namespaces")
        };
        Ok(Self {
            mounts: open("mnt")?,
            pids: open("pid")?,
            network,
        })
    }

    /// Moves the root into a new copy of the host's mount namespace.
    pub fn show(&self, tree: &mut Tree, app: &App) -> Result<()> {
        let mut show = || -> Result<()> {
            tree.root = mounts::copy_tree(&tree.root)?;
            setns(&self.mounts, CloneFlags::CLONE_NEWNS)?;
            unshare(CloneFlags::CLONE_NEWNS)?;
            mount_change(
                "/",
                MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
            )?;
            Ok(mounts::attach(
                &tree.root,
                paths::open_dir(Path::new(&app.bundle).join(bundle::ROOTFS))?,
            )?)
        };
        show().context("mount the root filesystem for hooks")
    }

    pub fn enter(&self) -> Result<()> {
        let all = [
            (&self.mounts, CloneFlags::CLONE_NEWNS),
            (&self.pids, CloneFlags::CLONE_NEWPID),
            (self.network, CloneFlags::CLONE_NEWNET),
        ];
        all.into_iter()
            .try_for_each(|(namespace, kind)| setns(namespace, kind))
            .context("enter the host's namespaces")
    }
}

/// The app's first process's end of the socket.
pub struct Turn(UnixStream);

impl AsFd for Turn {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub fn turns() -> Result<(UnixStream, Turn)> {
    UnixStream::pair()
        .map(|(helpers, apps)| (helpers, Turn(apps)))
        .context("create a socket pair")
}

impl<'a> Runner<'a> {
    pub fn new(app: &'a App, spec: &'a Spec, reporter: &'a Reporter) -> Self {
        Self {
            app,
            spec,
            reporter,
        }
    }

    /// The helper's part. If the process fails, it says so itself.
    #[allow(deprecated, reason = "vendors still use prestart")]
    pub fn accompany(&self, host: &Host<'_>, mut socket: &UnixStream, pid: Pid) -> Result<()> {
        host.enter()?;
        if socket.read(&mut [0])? == 0 {
            return Ok(());
        }
        self.run("prestart", Hooks::prestart, "creating", pid.as_raw())?;
        self.run(
            "createRuntime",
            Hooks::create_runtime,
            "creating",
            pid.as_raw(),
        )?;
        socket.write_all(&pid.as_raw().to_ne_bytes())?;
        // It closes with the exec.
        socket.read_to_end(&mut Vec::new())?;
        self.run("poststart", Hooks::poststart, "running", pid.as_raw())
    }

    /// The process's part, between its mounts and its pivot. Returns its PID on the host.
    pub fn before_pivot(&self, Turn(socket): &Turn) -> Result<i32> {
        let (mut socket, mut pid) = (socket, [0; 4]);
        socket
            .write_all(&[READY])
            .and_then(|()| socket.read_exact(&mut pid))
            .context("wait for the runtime's hooks")?;
        let pid = i32::from_ne_bytes(pid);
        self.run("createContainer", Hooks::create_container, "creating", pid)
            .map(|()| pid)
    }

    /// These are the app's own programs, so the caller has given up everything by now.
    pub fn before_exec(&self, pid: i32) -> Result<()> {
        self.run("startContainer", Hooks::start_container, "created", pid)
    }

    pub fn after_exit(&self) -> Result<()> {
        self.run("poststop", Hooks::poststop, "stopped", 0)
    }

    fn run(&self, name: &str, stage: Stage, status: &str, pid: i32) -> Result<()> {
        let state = serde_json::json!({
            "ociVersion": self.spec.version(), "id": self.app.id, "status": status, "pid": pid,
            "bundle": self.app.bundle, "annotations": self.spec.annotations(),
        });
        self.spec
            .hooks()
            .iter()
            .flat_map(|hooks| stage(hooks).iter().flatten())
            .try_for_each(|hook| {
                let action = format!("run the {name} hook {}", hook.path().display());
                self.reporter.step(&action);
                execute(hook, &state.to_string()).context(action)
            })
    }
}

fn execute(hook: &Hook, state: &str) -> Result<()> {
    let scratch = || memfd_create("hook", MemfdFlags::CLOEXEC).map(File::from);
    let (mut input, mut output) = (scratch()?, scratch()?);
    input
        .write_all(state.as_bytes())
        .and_then(|()| input.rewind())?;
    let mut command = Command::new(hook.path());
    if let Some((name, args)) = hook.args().as_deref().and_then(<[_]>::split_first) {
        command.arg0(name).args(args);
    }
    command.env_clear().envs(
        hook.env()
            .iter()
            .flatten()
            .filter_map(|entry| entry.split_once('=')),
    );
    let mut child = command
        .stdin(input)
        .stdout(output.try_clone()?)
        .stderr(output.try_clone()?)
        .spawn()?;

    if let Some(seconds) = hook.timeout().filter(|seconds| *seconds > 0) {
        let process = open_pidfd(Pid::from_raw(child.id().cast_signed()))?;
        if poll(
            &mut [PollFd::new(&process, PollFlags::IN)],
            Some(&Timespec {
                tv_sec: seconds,
                tv_nsec: 0,
            }),
        )? == 0
        {
            child.kill().and_then(|()| child.wait())?;
            bail!("it timed out after {seconds}s");
        }
    }
    let (status, mut said) = (child.wait()?, Vec::new());
    output
        .rewind()
        .and_then(|()| output.take(2048).read_to_end(&mut said))?;
    ensure!(
        status.success(),
        "{status}: {}",
        String::from_utf8_lossy(&said).trim()
    );
    Ok(())
}
