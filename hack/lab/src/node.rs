//! Running a test in a node of its own.

use std::ops::Deref;
use std::path::PathBuf;
use std::process::{Child, Command};

use crate::image::Image;
use crate::registry::Registry;
use crate::runtime::{SOCKET, prepare_node};
use crate::shell::repository;
use crate::{Cri, Status, leftovers, request};

#[derive(Clone, Copy, PartialEq)]
pub enum Init {
    Systemd,
    /// PID 1 only reaps, so the daemon launches supervisors itself.
    None,
}

/// A node with the daemon running and busybox pulled. It is also the daemon's client.
pub struct Node {
    pub registry: Registry,
    /// For the daemons that are started from now on.
    pub environment: Vec<(&'static str, String)>,
    cri: Cri,
    daemon: Option<Child>,
}

/// Runs the calling test again, inside a fresh node, and there runs `test`. Afterwards every pod is removed, and nothing
/// of any of them may be left.
pub fn in_node(init: Init, test: impl FnOnce(&mut Node)) {
    if std::env::var_os("NACELLE_NODE").is_none() {
        return rerun_inside(init);
    }
    let mut node = Node::start();
    test(&mut node);
    node.pods().iter().for_each(|pod| node.remove_pod(&pod.id));
    leftovers::assert_none();
}

fn rerun_inside(init: Init) {
    let test = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new(repository().join("hack/node"));
    command
        .arg("run")
        .args((init == Init::None).then_some("--no-systemd"));
    let output = command
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", &test, "--nocapture"])
        .output()
        .unwrap();
    let (stdout, stderr) = (
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr),
    );
    // Indented, so that the inner run's summary is not taken for one of ours.
    let transcript = format!("{stdout}{stderr}")
        .replace("\ntest result:", "\n")
        .replace('\n', "\n    ");
    assert!(
        output.status.success() && stdout.contains(" 1 passed"),
        "in the node:\n{transcript}"
    );
}

/// Beside this program, or above it: Cargo puts tests in `deps/`.
pub fn nacelle() -> PathBuf {
    std::env::current_exe()
        .unwrap()
        .ancestors()
        .map(|dir| dir.join("nacelle"))
        .find(|path| path.is_file())
        .unwrap()
}

impl Node {
    /// The caller is in a node already.
    pub fn start() -> Self {
        let mut node = Self {
            registry: prepare_node(),
            environment: Vec::new(),
            cri: Cri::new(SOCKET),
            daemon: None,
        };
        node.start_daemon(&[]);
        node.publish("library/busybox:latest", &Image::busybox());
        node
    }

    pub fn start_daemon(&mut self, flags: &[&str]) {
        assert!(self.daemon.is_none(), "the daemon is running");
        self.daemon = Some(
            Command::new(nacelle())
                .arg("daemon")
                .args(flags)
                .envs(self.environment.clone())
                .spawn()
                .unwrap(),
        );
        self.wait_until_serving();
    }

    /// With SIGKILL.
    pub fn kill_daemon(&mut self) {
        let mut daemon = self.daemon.take().unwrap();
        daemon.kill().unwrap();
        daemon.wait().unwrap();
    }

    pub fn restart_daemon(&mut self, flags: &[&str]) {
        self.kill_daemon();
        self.start_daemon(flags);
    }

    pub fn daemon_pid(&self) -> u32 {
        self.daemon.as_ref().unwrap().id()
    }

    /// Pushes the image as `repository:tag`, pulls it, and returns its ID.
    #[track_caller]
    pub fn publish(&self, name: &str, image: &Image) -> String {
        self.registry.push(name, image);
        self.pull(name)
    }

    /// For a test that has no use for a network.
    pub fn quick_pod(&self) -> crate::client::Pod {
        self.run_pod(request::pod("quick").on_host_network())
    }
}

impl Deref for Node {
    type Target = Cri;

    fn deref(&self) -> &Cri {
        &self.cri
    }
}

/// The call must have failed with this code, and said each of these things exactly once.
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

/// Whether this is the test VM, where everything takes some thirty times as long.
pub fn is_emulated() -> bool {
    std::env::var_os("NACELLE_VM").is_some()
}

/// With the controllers, that is.
pub fn has_cgroup_v2() -> bool {
    std::fs::exists("/sys/fs/cgroup/cgroup.controllers").unwrap()
}

/// A fresh ext4 filesystem.
pub fn mount_small_disk(dir: &str, mib: u32) {
    crate::sh(&format!(
        "disk=$(mktemp /var/disk.XXXX); truncate --size {mib}M $disk; mkfs.ext4 -q -b 4096 $disk; mount -o loop $disk {dir}"
    ));
}

/// To its last block, with files named `filler*`.
pub fn fill_disk(dir: &str) {
    crate::sh(&format!(
        "cd {dir}; fallocate --length 1T filler 2>&1 || cat /dev/zero 2>&1 >filler2 || true"
    ));
}
