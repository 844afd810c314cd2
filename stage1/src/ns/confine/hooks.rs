//! Runs OCI hooks, which come from CDI specs, the operator's hook files and NRI plugins.
//!
//! All hooks but `startContainer` are programs of the host, and run unconfined. So the root of an
//! app that has hooks is finished in a copy of the host's mount namespace, at its bundle's
//! `rootfs`.
//!
//! The helper and the app's first process take turns, and signal each other over a socket:
//!
//! 1. The process makes its mounts.
//! 2. The helper runs `prestart` and `createRuntime`, in the host's mount, PID and network
//!    namespaces.
//! 3. The process runs `createContainer` and `startContainer`, and executes the app's program.
//! 4. The helper runs `poststart`.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};

use anyhow::{Context, Result, bail, ensure};
use linux::sys::process::{self, Forked, SETUP_FAILED, Spawn, open_pidfd};
use linux::{mounts, paths};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::signal::SigSet;
use nix::unistd::Pid;
use oci_spec::runtime::{Hook, Hooks, Spec};
use protocol::error::warn;
use protocol::{App, bundle, oci};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mount::{MountPropagationFlags, mount_change};

use super::PodNamespaces;
use super::report::Reporter;
use crate::assemble::Tree;

/// The byte that the process sends when it has made its mounts.
const READY: u8 = 1;
/// How many bytes of a failed hook's output go into the error.
const MAX_OUTPUT: u64 = 2048;

/// Picks one kind of hook out of a spec's hooks.
type HookSelector = fn(&Hooks) -> &Option<Vec<Hook>>;

/// The mount and PID namespaces that the helper started in, and the host's network namespace.
pub struct HostNamespaces<'a> {
    mounts: File,
    pids: File,
    network: &'a File,
}

impl<'a> HostNamespaces<'a> {
    /// Opens the caller's mount and PID namespaces, which must still be the host's.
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

    /// Moves the caller and the app's root into a new copy of the host's mount namespace.
    pub fn mount_root(&self, tree: &mut Tree, app: &App) -> Result<()> {
        self.move_root(tree, app)
            .context("mount the root filesystem for hooks")
    }

    fn move_root(&self, tree: &mut Tree, app: &App) -> Result<()> {
        tree.root = mounts::copy_tree(&tree.root)?;

        setns(&self.mounts, CloneFlags::CLONE_NEWNS)?;
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount_change(
            "/",
            MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
        )?;

        let rootfs = Path::new(&app.bundle).join(bundle::ROOTFS);
        mounts::attach(&tree.root, paths::open_dir(rootfs)?)?;
        Ok(())
    }

    fn enter(&self) -> Result<()> {
        let namespaces = [
            (&self.mounts, CloneFlags::CLONE_NEWNS),
            (&self.pids, CloneFlags::CLONE_NEWPID),
            (self.network, CloneFlags::CLONE_NEWNET),
        ];
        for (namespace, kind) in namespaces {
            setns(namespace, kind).context("enter the host's namespaces")?;
        }
        Ok(())
    }
}

/// The first process's end of the socket over which it takes turns with the helper.
pub struct HookSyncSocket(UnixStream);

impl HookSyncSocket {
    /// Returns the helper's end and the process's end of a new socket.
    pub fn pair() -> Result<(UnixStream, Self)> {
        let (helper_end, process_end) = UnixStream::pair().context("create a socket pair")?;
        Ok((helper_end, Self(process_end)))
    }
}

impl AsFd for HookSyncSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Runs an app's hooks, and reports each one as a step before it runs.
pub struct Runner<'a> {
    app: &'a App,
    spec: &'a Spec,
    reporter: &'a Reporter,
}

impl<'a> Runner<'a> {
    /// Returns a runner for the hooks in an app's spec.
    pub fn new(app: &'a App, spec: &'a Spec, reporter: &'a Reporter) -> Self {
        Self {
            app,
            spec,
            reporter,
        }
    }

    /// Runs the helper's hooks for the process `pid`. If that process fails, it reports the error
    /// itself.
    #[allow(deprecated, reason = "vendors still use prestart")]
    pub fn run_runtime_hooks(
        &self,
        host: &HostNamespaces<'_>,
        mut socket: &UnixStream,
        pid: Pid,
    ) -> Result<()> {
        let pid = pid.as_raw();
        host.enter()?;
        if socket.read(&mut [0])? == 0 {
            return Ok(());
        }

        self.run("prestart", Hooks::prestart, "creating", pid)?;
        self.run("createRuntime", Hooks::create_runtime, "creating", pid)?;
        socket.write_all(&pid.to_ne_bytes())?;

        // The process's end of the socket closes when it executes the app's program.
        socket.read_to_end(&mut Vec::new())?;
        self.run("poststart", Hooks::poststart, "running", pid)
    }

    /// Waits for the helper's hooks, and then runs `createContainer`. The process calls this
    /// between its mounts and its pivot. Returns the process's PID on the host.
    pub fn before_pivot(&self, socket: &HookSyncSocket) -> Result<i32> {
        let mut socket = &socket.0;
        let mut reply = [0; 4];
        socket
            .write_all(&[READY])
            .and_then(|()| socket.read_exact(&mut reply))
            .context("wait for the runtime's hooks")?;

        let pid = i32::from_ne_bytes(reply);
        self.run("createContainer", Hooks::create_container, "creating", pid)?;
        Ok(pid)
    }

    /// Runs `startContainer`. These hooks are the app's own programs, so the caller must have
    /// dropped its privileges.
    pub fn before_exec(&self, pid: i32) -> Result<()> {
        self.run("startContainer", Hooks::start_container, "created", pid)
    }

    /// Runs the hooks of one kind in order, and stops at the first that fails.
    fn run(&self, name: &str, select: HookSelector, status: &str, pid: i32) -> Result<()> {
        let state = state_of(self.app, self.spec, status, pid);
        for hook in hooks_of(self.spec, select) {
            let action = describe(name, hook);
            self.reporter.step(&action);
            execute(hook, &state).context(action)?;
        }
        Ok(())
    }
}

fn hooks_of(spec: &Spec, select: HookSelector) -> &[Hook] {
    match spec.hooks() {
        Some(hooks) => select(hooks).as_deref().unwrap_or_default(),
        None => &[],
    }
}

/// Returns the OCI state that a hook gets as its input.
fn state_of(app: &App, spec: &Spec, status: &str, pid: i32) -> String {
    let state = serde_json::json!({
        "ociVersion": spec.version(),
        "id": app.id,
        "status": status,
        "pid": pid,
        "bundle": app.bundle,
        "annotations": spec.annotations(),
    });
    state.to_string()
}

/// Names the action of running `hook`, which is of the kind `name`.
fn describe(name: &str, hook: &Hook) -> String {
    format!("run the {name} hook {}", hook.path().display())
}

/// Forks a helper that runs the `poststop` hooks of an app that has ended. A hook that fails is only
/// a warning, and the others still run.
pub fn spawn_poststop_helper(app: &App, pod: &PodNamespaces) -> Result<Pid> {
    let helper = process::spawn(Spawn::default(), |forked| {
        match run_poststop_helper(forked, app, pod) {
            Ok(()) => 0,
            Err(error) => {
                warn(&error);
                SETUP_FAILED
            }
        }
    });
    helper.context("fork a helper")
}

fn run_poststop_helper(forked: &Forked, app: &App, pod: &PodNamespaces) -> Result<()> {
    forked.close_descriptors_except(&[pod.host_network.as_fd()])?;
    HostNamespaces::open(&pod.host_network)?.enter()?;

    let spec = oci::load(app)?;
    let state = state_of(app, &spec, "stopped", 0);
    for hook in hooks_of(&spec, Hooks::poststop) {
        if let Err(error) = execute(hook, &state) {
            warn(&error.context(describe("poststop", hook)));
        }
    }
    Ok(())
}

/// Runs one hook with `state` as its input, and waits for it.
fn execute(hook: &Hook, state: &str) -> Result<()> {
    // The hook would inherit the signals that the supervisor has blocked.
    SigSet::empty().thread_set_mask()?;

    let mut input = memory_file()?;
    let mut output = memory_file()?;
    input.write_all(state.as_bytes())?;
    input.rewind()?;

    let mut command = command_for(hook);
    command.stdin(input);
    command.stdout(output.try_clone()?);
    command.stderr(output.try_clone()?);
    let mut child = command.spawn()?;

    if let Some(seconds) = hook.timeout()
        && seconds > 0
    {
        enforce_timeout(&mut child, seconds)?;
    }
    let status = child.wait()?;

    let mut message = Vec::new();
    output.rewind()?;
    output.take(MAX_OUTPUT).read_to_end(&mut message)?;
    ensure!(
        status.success(),
        "{status}: {}",
        String::from_utf8_lossy(&message).trim()
    );
    Ok(())
}

fn memory_file() -> rustix::io::Result<File> {
    memfd_create("hook", MemfdFlags::CLOEXEC).map(File::from)
}

fn command_for(hook: &Hook) -> Command {
    let mut command = Command::new(hook.path());
    if let Some([name, args @ ..]) = hook.args().as_deref() {
        command.arg0(name).args(args);
    }

    command.env_clear();
    for entry in hook.env().iter().flatten() {
        if let Some((name, value)) = entry.split_once('=') {
            command.env(name, value);
        }
    }
    command
}

/// Waits for `child` to exit. If that takes longer than `seconds`, kills it and fails.
fn enforce_timeout(child: &mut Child, seconds: i64) -> Result<()> {
    let pidfd = open_pidfd(Pid::from_raw(child.id().cast_signed()))?;
    let timeout = Timespec {
        tv_sec: seconds,
        tv_nsec: 0,
    };
    let ready = poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(&timeout))?;
    if ready == 0 {
        child.kill()?;
        child.wait()?;
        bail!("it timed out after {seconds}s");
    }
    Ok(())
}
