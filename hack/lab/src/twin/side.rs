//! One runtime in its node, as a case sees it.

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

/// containerd's systemd driver needs every pod to name a slice, as kubelet's do.
const SLICE: &str = "/twin.slice";

/// A node with one runtime running as `runtime.service`, and busybox pulled. It is also that runtime's client.
pub struct Side {
    pub runtime: Runtime,
    /// It mirrors every registry.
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
            // Now, so that no case finds this pull among its registry's requests.
            side.pull(&side.pause_image());
        }
        side.registry.take_requests();
        side
    }

    /// Only for setting the two up alike. What a case notes must not depend on it.
    pub fn is_nacelle(&self) -> bool {
        self.runtime == Runtime::Nacelle
    }

    /// Records something that must be the same under both runtimes.
    #[track_caller]
    pub fn note(&self, key: impl Into<String>, value: impl ToString) {
        self.notes.borrow_mut().add(key, value);
    }

    /// A note that must also be `right` under nacelle.
    #[track_caller]
    pub fn expect(&self, key: impl Into<String>, value: impl ToString, right: impl ToString) {
        let key = key.into();
        self.notes
            .borrow_mut()
            .expected
            .insert(key.clone(), right.to_string());
        self.note(key, value);
    }

    /// Says something about the input, for the list of differences to ask for.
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

    /// Gives the pod a slice if it names none, and creates its log directory, as kubelet does.
    pub fn try_run_pod(&self, mut config: PodSandboxConfig) -> Result<Pod, Status> {
        if config.linux().cgroup_parent.is_empty() {
            config.linux().cgroup_parent = SLICE.into();
        }
        if config.log_directory.starts_with('/') {
            std::fs::create_dir_all(&config.log_directory).unwrap();
        }
        self.cri.try_run_pod(config)
    }

    #[track_caller]
    pub fn run_pod(&self, config: PodSandboxConfig) -> Pod {
        self.try_run_pod(config).unwrap()
    }

    /// For a case that has no use for a network.
    #[track_caller]
    pub fn quick_pod(&self) -> Pod {
        self.run_pod(request::pod("quick").on_host_network())
    }

    /// Restarts the runtime with more settings: keys of nacelle's file, or of containerd's CRI runtime plugin.
    pub fn configure(&self, nacelle: &str, containerd: &str) {
        if self.is_nacelle() {
            write("/etc/nacelle/config.toml", nacelle);
        } else {
            let (path, section) = (
                "/etc/containerd/config.toml",
                "[plugins.'io.containerd.cri.v1.runtime']\n",
            );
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

    pub fn restart(&self) {
        sh("systemctl reset-failed runtime; systemctl restart runtime");
        self.wait_until_serving();
    }

    /// All that the runtime's daemon has logged.
    pub fn journal(&self) -> String {
        sh("journalctl --sync; journalctl --unit runtime --output cat --no-pager")
    }

    pub(super) fn take_notes(&self) -> Notes {
        self.fact(if node::has_cgroup_v2() {
            "cgroup v2"
        } else {
            "cgroup v1"
        });
        self.fact(format!(
            "Linux {}",
            rustix::system::uname().release().to_string_lossy()
        ));
        self.notes.take()
    }

    /// nacelle must leave nothing of any pod.
    pub(super) fn finish(self) {
        if self.is_nacelle() {
            self.pods().iter().for_each(|pod| self.remove_pod(&pod.id));
            leftovers::assert_none();
        }
    }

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

/// A case that panics shows the end of its runtime's log.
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
