//! Draws the choices for an app.

use super::{Candidate, Chooser};
use crate::twin::generated::case::{AppChoice, PodChoice};

/// Names of capabilities. Some are misspelled on purpose, because the API server does not check
/// them.
const CAPABILITIES: [&str; 17] = [
    "ALL",
    "all",
    "NET_ADMIN",
    "NET_RAW",
    "net_bind_service",
    "SYS_ADMIN",
    "SYS_PTRACE",
    "SYS_NICE",
    "SYS_TIME",
    "SYS_CHROOT",
    "DAC_OVERRIDE",
    "DAC_READ_SEARCH",
    "BPF",
    "MKNOD",
    "CAP_SYS_ADMIN",
    "CAP_CHOWN",
    "NET_RWA",
];
const VARIABLES: [&str; 6] = ["HOME", "PATH", "TERM", "HOSTNAME", "A", "a.b-c"];
const WORKING_DIRECTORIES: [&str; 6] = [
    "/data",
    "/data/a/new",
    "/new/deep/",
    "/tmp/../etc",
    "/proc",
    "/dev/x",
];
const STOP_SIGNALS: [&str; 3] = ["SIGNAL_SIGUSR1", "SIGNAL_SIGRTMINPLUS3", "SIGNAL_SIGHUP"];

impl Chooser {
    /// Draws an app that may run in `pod`.
    pub(super) fn app(&mut self, pod: &[PodChoice]) -> Vec<AppChoice> {
        use AppChoice::*;

        let has_user_namespace = pod.contains(&PodChoice::UserNamespace);
        let is_privileged = if pod.contains(&PodChoice::PrivilegedPod) {
            self.one_in(2)
        } else {
            self.one_in(12)
        };

        let mut candidates = self.security_candidates();
        candidates.extend(self.process_candidates());
        candidates.push((2, KubeletsMounts));
        candidates.extend(self.resource_candidates());
        candidates.push((10, StopSignal(self.text(&STOP_SIGNALS))));
        candidates.push((12, self.image_volume()));
        let mut app = self.some_of(candidates);

        if is_privileged {
            app.push(Privileged);
        } else if self.one_in(3) {
            app.push(NoNewPrivileges);
        }
        if has_user_namespace && self.one_in(3) {
            app.push(UnmaskedProc);
        }
        if !has_user_namespace && self.one_in(8) {
            app.push(self.device());
        }
        self.add_volumes(&mut app, has_user_namespace, is_privileged);
        app
    }

    fn security_candidates(&mut self) -> Vec<Candidate<AppChoice>> {
        use AppChoice::*;

        vec![
            (3, User(self.pick(&[0, 1000, 1000, 1003, 65534]))),
            (4, Group(self.pick(&[0, 50, 2000]))),
            (4, SupplementalGroup(self.pick(&[0, 5, 2000]))),
            (6, SupplementalGroup(self.pick(&[50, 1001, 3000]))),
            (5, StrictGroups),
            (3, AddCapability(self.text(&CAPABILITIES))),
            (6, AddCapability(self.text(&CAPABILITIES))),
            (4, DropCapability("ALL".into())),
            (5, DropCapability(self.text(&CAPABILITIES))),
            (4, ReadOnlyRoot),
            (2, DefaultSeccomp),
        ]
    }

    fn process_candidates(&mut self) -> Vec<Candidate<AppChoice>> {
        use AppChoice::*;

        vec![
            (8, Terminal),
            (6, Stdin),
            (4, Command),
            (4, Argument(self.text(&["", "two words", "ü"]))),
            (
                3,
                Variable(self.text(&VARIABLES), self.text(&["", "/x", "a=b\nc"])),
            ),
            (6, Variable(self.text(&VARIABLES), self.text(&["/y", "ü"]))),
            (5, WorkingDirectory(self.text(&WORKING_DIRECTORIES))),
        ]
    }

    fn resource_candidates(&mut self) -> Vec<Candidate<AppChoice>> {
        use AppChoice::*;

        vec![
            (3, CpuShares(self.pick(&[2, 102, 1024, 262_144]))),
            (4, CpuQuota(self.pick(&[50_000, 100_000, 123_400, 250_000]))),
            (6, Cpus(self.text(&["0", "0-1"]))),
            (3, MemoryMib(self.pick(&[64, 129, 4096]))),
            (3, OomScore(self.pick(&[2, 500, 1000]))),
        ]
    }

    fn image_volume(&mut self) -> AppChoice {
        AppChoice::ImageVolume {
            sub_path: self.text(&["", "etc"]),
            destination: self.text(&["/data/image", "/mnt"]),
        }
    }

    fn device(&mut self) -> AppChoice {
        let source = self.text(&["/dev/fuse", "/dev/net/tun", "/dev/net"]);
        let destination = self.text(&[
            &source,
            "/dev/given",
            "/dev/deep/given",
            "/data/device",
            "/device",
        ]);
        AppChoice::Device {
            source,
            destination,
            permissions: self.text(&["rwm", "rw", "r", "mrw"]),
        }
    }
}
