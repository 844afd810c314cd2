//! Gives a case one runtime in its node, and takes the case's notes.

use std::cell::RefCell;
use std::ops::Deref;

use super::Notes;
use crate::api::PodSandboxConfig;
use crate::client::Pod;
use crate::image::Image;
use crate::registry::Registry;
use crate::runtime::{Runtime, prepare_node};
use crate::shell::{sh, try_sh, write};
use crate::{Cri, Status, leftovers, node, request, standins};

/// The cgroup parent of a pod that names none. containerd's systemd driver needs every pod to name
/// a slice, as kubelet's pods do.
const SLICE: &str = "/twin.slice";

/// One side of the comparison: a node whose runtime runs as `runtime.service`, and has pulled
/// busybox. It dereferences to a client of that runtime.
pub struct Side {
    /// The runtime that this node runs.
    pub runtime: Runtime,
    /// The node's registry, which mirrors all others.
    pub registry: Registry,
    cri: Cri,
    notes: RefCell<Notes>,
}

impl Side {
    pub(super) fn start(runtime: Runtime) -> Self {
        let registry = prepare_node();
        let cri = runtime.start(&node::nacelle());
        let side = Self {
            runtime,
            registry,
            cri,
            notes: RefCell::default(),
        };
        side.publish("library/busybox:latest", &Image::busybox());
        if !side.is_nacelle() {
            standins::push_pause(&side.registry);
            // Pull the pause image now, so that no case finds that pull among the registry's
            // requests.
            side.pull(&side.pause_image());
        }
        side.registry.take_requests();
        side
    }

    /// Returns whether this side runs nacelle. Use it only to set both sides up alike. What a case
    /// notes must not depend on it.
    pub fn is_nacelle(&self) -> bool {
        self.runtime == Runtime::Nacelle
    }

    /// Records something that must be the same under both runtimes.
    #[track_caller]
    pub fn note(&self, key: impl Into<String>, value: impl ToString) {
        self.notes.borrow_mut().add(key, value);
    }

    /// Records a note like [`Self::note`]. Under nacelle, its value must also equal `expected`.
    #[track_caller]
    pub fn expect(&self, key: impl Into<String>, value: impl ToString, expected: impl ToString) {
        let key = key.into();
        self.notes
            .borrow_mut()
            .expected
            .insert(key.clone(), expected.to_string());
        self.note(key, value);
    }

    /// States a fact about the case's input, which a rule in the list of differences can require.
    pub fn fact(&self, fact: impl Into<String>) {
        self.notes.borrow_mut().facts.insert(fact.into());
    }

    /// Keeps an error's message, to be shown if only one of the runtimes has an error.
    pub fn remark(&self, message: &str) {
        self.notes.borrow_mut().remarks += message;
    }

    /// Pushes the image as `repository:tag`, pulls it, and returns its ID.
    #[track_caller]
    pub fn publish(&self, name: &str, image: &Image) -> String {
        self.registry.push(name, image);
        self.pull(name)
    }

    /// Tries to start a pod. Like kubelet, it first gives the pod a slice and creates its log
    /// directory.
    pub fn try_run_pod(&self, mut config: PodSandboxConfig) -> Result<Pod, Status> {
        if config.linux().cgroup_parent.is_empty() {
            config.linux().cgroup_parent = SLICE.into();
        }
        if config.log_directory.starts_with('/') {
            std::fs::create_dir_all(&config.log_directory).unwrap();
        }
        self.cri.try_run_pod(config)
    }

    /// Starts a pod as [`Self::try_run_pod`] does, and panics if that fails.
    #[track_caller]
    pub fn run_pod(&self, config: PodSandboxConfig) -> Pod {
        self.try_run_pod(config).unwrap()
    }

    /// Starts a pod on the node's network, which saves time if a case needs no other network.
    #[track_caller]
    pub fn run_host_network_pod(&self) -> Pod {
        self.run_pod(request::pod("quick").on_host_network())
    }

    /// Restarts the runtime with more settings, in TOML. `nacelle` has keys of nacelle's
    /// configuration file, and `containerd` has keys of containerd's CRI runtime plugin.
    pub fn configure(&self, nacelle: &str, containerd: &str) {
        if self.is_nacelle() {
            write("/etc/nacelle/config.toml", nacelle);
        } else {
            let path = "/etc/containerd/config.toml";
            let section = "[plugins.'io.containerd.cri.v1.runtime']\n";
            let config = std::fs::read_to_string(path).unwrap();
            write(
                path,
                config.replacen(section, &format!("{section}{containerd}\n"), 1),
            );
        }
        self.restart();
    }

    /// Restarts the runtime with more lines in the `[Service]` section of its unit.
    pub fn extend_unit(&self, lines: &str) {
        write(
            "/run/systemd/system/runtime.service.d/twin.conf",
            format!("[Service]\n{lines}\n"),
        );
        sh("systemctl daemon-reload");
        self.restart();
    }

    /// Restarts the runtime, and waits until it serves.
    pub fn restart(&self) {
        sh("systemctl reset-failed runtime; systemctl restart runtime");
        self.wait_until_serving();
    }

    /// Returns all that the runtime's daemon has logged.
    pub fn journal(&self) -> String {
        sh("journalctl --sync; journalctl --unit runtime --output cat --no-pager")
    }

    /// Returns the notes that have been made since the last call, with facts about the kernel
    /// added.
    pub(super) fn take_notes(&self) -> Notes {
        if node::has_cgroup_v2() {
            self.fact("cgroup v2");
        } else {
            self.fact("cgroup v1");
        }
        let kernel = rustix::system::uname();
        self.fact(format!("Linux {}", kernel.release().to_string_lossy()));
        self.notes.take()
    }

    /// Under nacelle, removes all pods and asserts that nothing of them is left.
    pub(super) fn finish(self) {
        if self.is_nacelle() {
            for pod in self.pods() {
                self.remove_pod(&pod.id);
            }
            leftovers::assert_none();
        }
    }

    /// Returns the name of the pause image that containerd uses.
    fn pause_image(&self) -> String {
        sh("containerd config dump | sed -n \"s/^ *sandbox = '\\(.*\\)'$/\\1/p\"")
    }
}

impl Deref for Side {
    type Target = Cri;

    fn deref(&self) -> &Cri {
        &self.cri
    }
}

/// Prints the end of the runtime's log if the case is panicking.
impl Drop for Side {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "{}",
                try_sh("journalctl --unit runtime --output cat --lines 15").unwrap_or_default()
            );
        }
    }
}
