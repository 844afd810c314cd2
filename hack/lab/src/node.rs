//! Runs a test in a node of its own, and controls the daemon there.
//!
//! A node is a throw-away set of namespaces with its own init, which `hack/node` makes.

use std::ops::Deref;
use std::path::PathBuf;
use std::process::{Child, Command};

use crate::image::Image;
use crate::registry::Registry;
use crate::runtime::{SOCKET, prepare_node};
use crate::shell::repository;
use crate::{Cri, Status, leftovers, request};

/// What a node runs as its PID 1.
#[derive(Clone, Copy, PartialEq)]
pub enum Init {
    /// PID 1 is systemd, so each pod is a unit.
    Systemd,
    /// PID 1 only reaps orphans, so the daemon launches supervisors itself.
    None,
}

/// A node with the daemon running and busybox pulled. It dereferences to a client of that daemon.
pub struct Node {
    /// The registry that mirrors all others on this node.
    pub registry: Registry,
    /// Extra environment variables for each daemon that is started from now on.
    pub environment: Vec<(&'static str, String)>,
    /// The `nacelle` that those daemons run. At first it is the one built from this checkout.
    pub program: PathBuf,
    cri: Cri,
    daemon: Option<Child>,
}

/// Runs `test` in a fresh node. Afterwards it removes every pod, and asserts that nothing of them
/// is left.
///
/// Outside a node, this boots one and runs the calling test again inside it. So whatever the test
/// does before this call is done twice.
pub fn in_node(init: Init, test: impl FnOnce(&mut Node)) {
    if std::env::var_os("NACELLE_NODE").is_none() {
        return rerun_inside(init);
    }
    let mut node = Node::start();
    test(&mut node);
    for pod in node.pods() {
        node.remove_pod(&pod.id);
    }
    leftovers::assert_none();
}

/// Runs the current test again in a fresh node, and asserts that it passes there.
fn rerun_inside(init: Init) {
    // The test harness names each test's thread after the test.
    let test = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new(repository().join("hack/node"));
    command.arg("run");
    if init == Init::None {
        command.arg("--no-systemd");
    }
    let output = command
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", &test, "--nocapture", "--include-ignored"])
        .output()
        .unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    // Indent the inner run's output and disguise its summary, so that neither is taken for the
    // outer run's.
    let transcript = format!("{stdout}{stderr}")
        .replace("\ntest result:", "\n")
        .replace('\n', "\n    ");
    assert!(
        output.status.success() && stdout.contains(" 1 passed"),
        "in the node:\n{transcript}"
    );
}

/// Returns whether this runs on a test host, and not in one of its nodes. The host is thrown away
/// like a node, and has nacelle's package installed.
pub fn is_on_test_host() -> bool {
    has_package() && std::env::var_os("NACELLE_NODE").is_none()
}

/// Returns whether this runs on a test host or in one of its nodes.
fn has_package() -> bool {
    std::env::var_os("NACELLE_HOST").is_some_and(|name| !name.is_empty())
}

/// Returns the path of the nacelle under test. On a test host that is the package's.
pub fn nacelle() -> PathBuf {
    if has_package() {
        return "/usr/bin/nacelle".into();
    }
    built("nacelle")
}

/// Returns the path of a program that was built along with this one. It is in this program's
/// directory, or in one above it, because Cargo puts tests in `deps/`.
pub fn built(name: &str) -> PathBuf {
    std::env::current_exe()
        .unwrap()
        .ancestors()
        .map(|dir| dir.join(name))
        .find(|path| path.is_file())
        .unwrap()
}

impl Node {
    /// Configures the node that the caller runs in, starts the daemon, and pulls busybox.
    pub fn start() -> Self {
        let mut node = Self {
            registry: prepare_node(),
            environment: Vec::new(),
            program: nacelle(),
            cri: Cri::new(SOCKET),
            daemon: None,
        };
        node.start_daemon(&[]);
        node.publish("library/busybox:latest", &Image::busybox());
        node
    }

    /// Starts the daemon with these flags, and waits until it serves.
    pub fn start_daemon(&mut self, flags: &[&str]) {
        assert!(self.daemon.is_none(), "the daemon is running");
        let mut command = Command::new(&self.program);
        command.arg("daemon").args(flags);
        command.envs(self.environment.clone());
        self.daemon = Some(command.spawn().unwrap());
        self.wait_until_serving();
    }

    /// Kills the daemon with SIGKILL, and waits until it has ended.
    pub fn kill_daemon(&mut self) {
        let mut daemon = self.daemon.take().unwrap();
        daemon.kill().unwrap();
        daemon.wait().unwrap();
    }

    /// Kills the daemon, and starts another with these flags.
    pub fn restart_daemon(&mut self, flags: &[&str]) {
        self.kill_daemon();
        self.start_daemon(flags);
    }

    /// Returns the PID of the daemon, which must be running.
    pub fn daemon_pid(&self) -> u32 {
        self.daemon.as_ref().unwrap().id()
    }

    /// Pushes the image as `repository:tag`, pulls it, and returns its ID.
    #[track_caller]
    pub fn publish(&self, name: &str, image: &Image) -> String {
        self.registry.push(name, image);
        self.pull(name)
    }

    /// Runs a pod on the node's own network. It starts sooner than another, since it needs no CNI.
    pub fn run_host_network_pod(&self) -> crate::client::Pod {
        self.run_pod(request::pod("quick").on_host_network())
    }
}

impl Deref for Node {
    type Target = Cri;

    fn deref(&self) -> &Cri {
        &self.cri
    }
}

/// Asserts that a call has failed with `code`, and that its message has each phrase exactly once.
#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(
    outcome: Result<T, Status>,
    code: tonic::Code,
    phrases: &[&str],
) {
    let status = outcome.unwrap_err();
    assert_eq!(status.code(), code, "{}", status.message());
    for phrase in phrases {
        assert_eq!(
            status.message().matches(phrase).count(),
            1,
            "{phrase:?} in: {}",
            status.message()
        );
    }
}

/// Returns whether this is the test VM or a test host, where everything takes some thirty times as long.
pub fn is_emulated() -> bool {
    std::env::var_os("NACELLE_VM").is_some()
}

/// Returns whether the node's cgroup controllers are on cgroup v2.
pub fn has_cgroup_v2() -> bool {
    std::fs::exists("/sys/fs/cgroup/cgroup.controllers").unwrap()
}

/// Mounts a fresh ext4 filesystem of `mib` MiB on `dir`.
pub fn mount_small_disk(dir: &str, mib: u32) {
    crate::sh(&format!(
        "disk=$(mktemp /var/disk.XXXX)
         truncate --size {mib}M $disk
         mkfs.ext4 -q -b 4096 $disk
         mount -o loop $disk {dir}"
    ));
}

/// Fills the filesystem at `dir` to its last block, with files named `filler*`.
pub fn fill_disk(dir: &str) {
    crate::sh(&format!(
        "cd {dir}; fallocate --length 1T filler 2>&1 || cat /dev/zero 2>&1 >filler2 || true"
    ));
}
