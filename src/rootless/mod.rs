//! Running as an ordinary user.
//!
//! A holder process keeps a user, a mount and a network namespace alive across restarts of the daemon, and slirp4netns
//! connects that network to the host's. To pods, those namespaces are "the host". The daemon joins the first two. It
//! stays on the real network, where registries and clients are, and visits the other only to run CNI plugins.

mod delegation;
mod ids;
mod mounts;
mod resident;

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
pub use delegation::Delegation;
use nix::sched::{CloneFlags, setns};

use self::resident::Resident;
use crate::support::disk;

/// slirp4netns answers DNS queries here.
pub const RESOLV_CONF: &str = "nameserver 10.0.2.3\n";
/// Each with Debian's package for it.
const PROGRAMS: [(&str, &str); 4] = [
    ("newuidmap", "uidmap"),
    ("newgidmap", "uidmap"),
    ("slirp4netns", "slirp4netns"),
    ("nsenter", "util-linux"),
];

pub struct Rootless {
    /// Ours, as the host knows it.
    pub uid: u32,
    pub delegation: Delegation,
    pub slirp_socket: PathBuf,
    holder: u32,
    nsenter: PathBuf,
    network: File,
}

impl Rootless {
    /// Makes this process root of the namespaces. It must have no second thread yet.
    pub fn enter(root: &Path, state: &Path, may_use_systemd: bool) -> Result<Self> {
        let (uid, ranges, programs) = (
            nix::unistd::geteuid().as_raw(),
            ids::Ranges::of_this_user(),
            PROGRAMS.map(find),
        );
        let delegation = Delegation::find(may_use_systemd);
        // All at once, so that the admin is asked only once.
        let lacks = programs
            .iter()
            .filter_map(|it| it.as_ref().err())
            .chain(ranges.as_ref().err())
            .chain(delegation.as_ref().err());
        let lacks: Vec<_> = lacks.map(|error| format!("{error:#}")).collect();
        ensure!(
            lacks.is_empty(),
            "cannot run without root: {}",
            lacks.join("; ")
        );
        let (ranges, delegation, [.., nsenter]) = (ranges?, delegation?, programs);

        let resident = |name: &str| Resident::new(state, name, delegation.by_systemd);
        let (holder, slirp, slirp_socket) = (
            resident("namespaces"),
            resident("slirp4netns"),
            state.join("slirp4netns.sock"),
        );
        let pid = match holder.pid()? {
            Some(pid) => pid,
            None => {
                slirp.end()?;
                start_holder(&holder, &ranges).context("create the user namespace")?
            }
        };
        if slirp.pid()?.is_none() {
            start_slirp(&slirp, pid, &slirp_socket).context("start slirp4netns")?;
        }

        let open = |kind: &str| File::open(format!("/proc/{pid}/ns/{kind}"));
        let join = || -> Result<File> {
            let (users, mounts, network) = (open("user")?, open("mnt")?, open("net")?);
            setns(users, CloneFlags::CLONE_NEWUSER)
                .and_then(|()| setns(mounts, CloneFlags::CLONE_NEWNS))?;
            Ok(network)
        };
        let network = join().with_context(|| format!("join the namespaces of process {pid}"))?;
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

    /// What goes in front of a supervisor's command line. One that systemd starts is in none of the namespaces yet.
    pub fn command_prefix(&self) -> Vec<String> {
        let kinds: &[&str] = if self.delegation.by_systemd {
            &["--user", "--mount", "--net"]
        } else {
            &["--net"]
        };
        let target = [
            disk::to_text(&self.nsenter),
            "--preserve-credentials".into(),
            format!("--target={}", self.holder),
        ];
        target
            .into_iter()
            .chain(kinds.iter().map(|kind| (*kind).to_owned()))
            .collect()
    }

    /// Runs `work` in the pods' network namespace, on a thread of its own, since there is no way back.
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

fn find((program, package): (&str, &str)) -> Result<PathBuf> {
    let dirs = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&dirs)
        .map(|dir| dir.join(program))
        .find(|path| path.is_absolute() && path.is_file());
    found.ok_or_else(|| anyhow!("{program} is missing (install the package {package})"))
}

fn start_holder(holder: &Resident, ranges: &ids::Ranges) -> Result<u32> {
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
    ranges.apply(pid).inspect_err(|_| drop(holder.end()))?;
    Ok(pid)
}

fn start_slirp(slirp: &Resident, holder: u32, socket: &Path) -> Result<u32> {
    disk::remove_file(socket)?;
    let (api, holder) = (
        format!("--api-socket={}", socket.display()),
        holder.to_string(),
    );
    // It says on standard output when it is ready, and its chatter there would be taken for that.
    let quietly = ["sh", "-c", "exec \"$@\" 3>&1 >/dev/null", "-"];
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
    slirp.start(&[&quietly[..], &command].concat())
}
