//! Sets up the namespaces of a daemon that runs as an ordinary user.
//!
//! A holder process keeps a user, a mount and a network namespace alive across restarts of the
//! daemon, and slirp4netns connects that network to the host's. To pods, those namespaces are "the
//! host". The daemon joins the first two. It stays on the real network, where registries and
//! clients are, and enters the pods' network only to run CNI plugins and to listen for streams.

mod background;
mod delegation;
mod ids;
mod mounts;

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
pub use delegation::Delegation;
use nix::sched::{CloneFlags, setns};

use self::background::BackgroundProcess;
use crate::support::disk;

/// A `resolv.conf` that names the address at which slirp4netns answers DNS queries.
pub const RESOLV_CONF: &str = "nameserver 10.0.2.3\n";
/// The programs that are needed, each with the Debian package that has it.
const PROGRAMS: [(&str, &str); 4] = [
    ("newuidmap", "uidmap"),
    ("newgidmap", "uidmap"),
    ("slirp4netns", "slirp4netns"),
    ("nsenter", "util-linux"),
];

/// The namespaces and the cgroup of a daemon that runs without root.
pub struct Rootless {
    /// The daemon's user ID, as the host knows it.
    pub uid: u32,
    pub delegation: Delegation,
    /// The socket of slirp4netns's API.
    pub slirp_socket: PathBuf,
    /// The PID of the process that keeps the namespaces alive.
    holder: u32,
    nsenter: PathBuf,
    /// The pods' network namespace.
    network: File,
}

impl Rootless {
    /// Makes this process root of the namespaces, which are created if they do not exist. The
    /// process must not have a second thread yet.
    pub fn enter(root: &Path, state: &Path, may_use_systemd: bool) -> Result<Self> {
        let uid = rustix::process::geteuid().as_raw();
        let ranges = ids::Ranges::of_this_user();
        let programs = PROGRAMS.map(|(program, package)| find_program(program, package));
        let delegation = Delegation::find(may_use_systemd);

        // Report everything that is missing at once, so that the admin is asked only once.
        let problems: Vec<_> = programs
            .iter()
            .filter_map(|program| program.as_ref().err())
            .chain(ranges.as_ref().err())
            .chain(delegation.as_ref().err())
            .map(|error| format!("{error:#}"))
            .collect();
        ensure!(
            problems.is_empty(),
            "cannot run without root: {}",
            problems.join("; ")
        );
        let ranges = ranges?;
        let delegation = delegation?;
        let [.., nsenter] = programs;

        let holder = BackgroundProcess::new(state, "namespaces", delegation.by_systemd);
        let slirp = BackgroundProcess::new(state, "slirp4netns", delegation.by_systemd);
        let slirp_socket = state.join("slirp4netns.sock");
        let pid = match holder.pid()? {
            Some(pid) if has_id_maps(pid)? => pid,
            _ => {
                holder.kill()?;
                slirp.kill()?;
                start_holder(&holder, &ranges).context("create the user namespace")?
            }
        };
        if slirp.pid()?.is_none() {
            start_slirp(&slirp, pid, &slirp_socket).context("start slirp4netns")?;
        }

        let network = join_namespaces(pid)
            .with_context(|| format!("join the namespaces of process {pid}"))?;
        mounts::prepare(root).context("set up the mount namespace")?;
        Ok(Self {
            uid,
            delegation,
            slirp_socket,
            holder: pid,
            nsenter: nsenter?,
            network,
        })
    }

    /// Kills the processes that keep the namespaces and their network alive, and removes their files.
    pub fn end(&self, state: &Path) -> Result<()> {
        for name in ["slirp4netns", "namespaces"] {
            BackgroundProcess::new(state, name, self.delegation.by_systemd).kill()?;
            disk::remove_file(&state.join(format!("{name}.log")))?;
        }
        disk::remove_file(&self.slirp_socket)
    }

    /// Returns the `nsenter` command that goes in front of a supervisor's command line.
    pub fn command_prefix(&self) -> Vec<String> {
        let mut prefix = vec![
            disk::to_text(&self.nsenter),
            "--preserve-credentials".into(),
            format!("--target={}", self.holder),
        ];
        // A supervisor that systemd starts is in none of the namespaces yet.
        if self.delegation.by_systemd {
            prefix.push("--user".into());
            prefix.push("--mount".into());
        }
        prefix.push("--net".into());
        prefix
    }

    /// Runs `work` in the pods' network namespace. It uses a thread of its own, because a thread
    /// cannot return to the real network.
    pub fn in_network<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let runtime = tokio::runtime::Handle::current();
        crate::support::on_own_thread(|| {
            let _context = runtime.enter();
            setns(&self.network, CloneFlags::CLONE_NEWNET)
                .context("enter the pods' network namespace")?;
            work()
        })
    }
}

/// Returns false for a holder whose daemon was killed before it had mapped the IDs.
fn has_id_maps(holder: u32) -> Result<bool> {
    for name in ["uid_map", "gid_map"] {
        let path = format!("/proc/{holder}/{name}");
        let map = std::fs::read(&path).with_context(|| format!("read {path}"))?;
        if map.is_empty() {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Joins the user and mount namespaces of process `pid`, and returns its network namespace.
fn join_namespaces(pid: u32) -> Result<File> {
    let open = |kind: &str| File::open(format!("/proc/{pid}/ns/{kind}"));
    let users = open("user")?;
    let mounts = open("mnt")?;
    let network = open("net")?;

    setns(users, CloneFlags::CLONE_NEWUSER)?;
    setns(mounts, CloneFlags::CLONE_NEWNS)?;
    Ok(network)
}

/// Sets up namespaces and their network as a daemon without root does, and ends them again.
pub fn try_programs() -> Result<()> {
    for (program, package) in PROGRAMS {
        find_program(program, package)?;
    }
    let ranges = ids::Ranges::of_this_user()?;
    let state = tempfile::tempdir().context("create a temporary directory")?;
    let holder = BackgroundProcess::new(state.path(), "namespaces", false);
    let slirp = BackgroundProcess::new(state.path(), "slirp4netns", false);

    let pid = start_holder(&holder, &ranges).context("create the user namespace")?;
    let started = start_slirp(&slirp, pid, &state.path().join("slirp4netns.sock"));
    holder.kill()?;
    started.context("start slirp4netns")?;
    slirp.kill()
}

fn find_program(program: &str, package: &str) -> Result<PathBuf> {
    let dirs = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&dirs)
        .map(|dir| dir.join(program))
        .find(|path| path.is_absolute() && path.is_file());
    found.ok_or_else(|| anyhow!("{program} is missing (install the package {package})"))
}

fn start_holder(holder: &BackgroundProcess, ranges: &ids::Ranges) -> Result<u32> {
    let command = [
        "unshare",
        "--user",
        "--mount",
        "--net",
        "--propagation=unchanged",
        "sh",
        "-c",
        "echo; exec sleep infinity",
    ];
    let pid = holder
        .start(&command)
        .context("this machine may forbid unprivileged user namespaces")?;
    if let Err(error) = ranges.apply(pid) {
        let _ = holder.kill();
        return Err(error);
    }
    Ok(pid)
}

fn start_slirp(slirp: &BackgroundProcess, holder: u32, socket: &Path) -> Result<u32> {
    disk::remove_file(socket)?;
    let api = format!("--api-socket={}", socket.display());
    let holder = holder.to_string();

    // Standard output must carry only the signal that slirp4netns is ready. Its other output is
    // discarded, since that would be mistaken for the signal.
    let redirect = ["sh", "-c", "exec \"$@\" 3>&1 >/dev/null", "-"];
    let command = [
        "slirp4netns",
        "--configure",
        "--mtu=65520",
        "--disable-host-loopback",
        "--enable-seccomp",
        "--ready-fd=3",
        &api,
        &holder,
        "tap0",
    ];
    slirp.start(&[&redirect[..], &command].concat())
}
