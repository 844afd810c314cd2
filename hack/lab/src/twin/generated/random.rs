//! From a seed to a case that the API server would admit and kubelet could send.

use fastrand::Rng;

use super::case::{Access, AppChoice, Case, ImageChoice, PodChoice, Propagation};
use super::{layers, scratch};

/// Neighbouring seeds get the same pod, which a node then starts once. That matters in the emulated test VM.
const SEEDS_PER_POD: u64 = 5;

/// Folders and files of the host, each with the places where charts put it. They are only ever mounted read-only.
const HOST_PATHS: [(&str, &[&str]); 13] = [
    ("/", &["/host", "/host", "/rootfs", "/"]),
    ("/dev", &["/dev", "/host/dev"]),
    ("/dev/shm", &["/dev/shm"]),
    ("/dev/null", &["/dev/zero", "/etc/hosts", "/proc/meminfo"]),
    ("/proc", &["/proc", "/host/proc"]),
    ("/proc/sys", &["/host/proc/sys", "/proc/sys"]),
    (
        "/proc/sys/kernel/ns_last_pid",
        &["/proc/sys/kernel/ns_last_pid"],
    ),
    ("/sys", &["/sys", "/host/sys"]),
    ("/sys/fs", &["/sys/fs"]),
    ("/sys/fs/cgroup", &["/sys/fs/cgroup", "/host/sys/fs/cgroup"]),
    ("/sys/kernel", &["/sys/kernel"]),
    ("/etc", &["/etc", "/host/etc"]),
    ("/run", &["/run", "/var/run", "/host/run"]),
];

const DIRECTORY_DESTINATIONS: [&str; 16] = [
    "/data",
    "/data",
    "/data/",
    "/data/a",
    "/data/a/b",
    "/data/b",
    "/data/b/../c",
    "/tmp",
    "/run",
    "/var/run/app",
    "/etc",
    "/dev",
    "/dev/shm",
    "/dev/extra",
    "/sys",
    "/sys/fs/cgroup",
];
const FILE_DESTINATIONS: [&str; 8] = [
    "/data/file",
    "/data/a/file",
    "/etc/hosts",
    "/etc/resolv.conf",
    "/etc/hostname",
    "/etc/passwd",
    "/proc/cpuinfo",
    "/proc/version",
];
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
const PASSWD_FILES: [&str; 5] = [
    "root:x:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\nalias:x:1000:7::/home/alias:/bin/sh\n",
    "root:x:0:0::/root:/bin/sh\r\napp:x:1000:1001::/home/app\r\n",
    "root:x:0:0:::\napp:x:1000\n",
    "root:x:0:0::/root:\n\n  app:x:1000:::/home/app:/bin/sh",
    "",
];
const GROUP_FILES: [&str; 4] = [
    "root:x:0:root\nstaff:x:50:app,root\napp:x:1001:app\nalias:x:60:alias\n",
    "# groups\nstaff:x:50:root,app\r\nwheel:x:10:root\r\n",
    "staff:x:50\nstaff:x:51:app\n",
    "",
];
const LAYER_PATHS: [&str; 6] = ["data", "data/a", "data/a/b", "data/b", "data/b/c", "data/c"];

struct Chooser(Rng);

/// The same seed always gives the same case.
pub fn case(seed: u64) -> Case {
    let pod = Chooser::new(!(seed / SEEDS_PER_POD)).pod();
    let mut chooser = Chooser::new(seed);
    Case {
        app: chooser.app(&pod),
        image: chooser.image(),
        pod,
    }
}

impl Chooser {
    fn new(seed: u64) -> Self {
        Self(Rng::with_seed(seed))
    }

    fn one_in(&mut self, count: u32) -> bool {
        self.0.u32(..count) == 0
    }

    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.0.usize(..items.len())]
    }

    fn text(&mut self, items: &[&str]) -> String {
        self.pick(items).into()
    }

    fn texts(&mut self, items: &[&str]) -> Vec<String> {
        (0..self.0.usize(..3)).map(|_| self.text(items)).collect()
    }

    /// Keeps each choice once in as many times as its number says.
    fn some_of<T>(&mut self, choices: impl IntoIterator<Item = (u32, T)>) -> Vec<T> {
        choices
            .into_iter()
            .filter(|(rarity, _)| self.one_in(*rarity))
            .map(|(_, choice)| choice)
            .collect()
    }

    fn pod(&mut self) -> Vec<PodChoice> {
        use PodChoice::*;

        let mut pod = if self.one_in(6) {
            self.some_of([(1, UserNamespace), (3, SharedPid)])
        } else {
            let pid = if self.one_in(2) { HostPid } else { SharedPid };
            self.some_of([(2, HostNetwork), (4, HostIpc), (3, pid)])
        };
        let dns = Dns {
            servers: self.texts(&["10.96.0.10", "fd00::a"]),
            searches: self.texts(&["svc.cluster.local", "example.", "."]),
            options: self.texts(&["ndots:5", "edns0", "ndots:2 timeout:1", "rotate "]),
        };
        pod.extend(self.some_of([(1, dns), (3, PrivilegedPod)]));
        let sysctl = |key: &str, value: &str| Sysctl(key.into(), value.into());
        if !pod.contains(&HostNetwork) {
            pod.extend(self.some_of([
                (5, sysctl("net.ipv4.ip_unprivileged_port_start", "80")),
                (5, sysctl("net.ipv4.ip_local_port_range", "2000 3000")),
                (8, sysctl("net.ipv4.ping_group_range", "0 1000")),
            ]));
        }
        if !pod.contains(&HostIpc) && self.one_in(6) {
            pod.push(sysctl("kernel.shm_rmid_forced", "1"));
        }
        pod
    }

    fn app(&mut self, pod: &[PodChoice]) -> Vec<AppChoice> {
        use AppChoice::*;

        let has_user_namespace = pod.contains(&PodChoice::UserNamespace);
        let is_privileged = self.one_in(if pod.contains(&PodChoice::PrivilegedPod) {
            2
        } else {
            12
        });
        let variables = ["HOME", "PATH", "TERM", "HOSTNAME", "A", "a.b-c"];
        let choices = [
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
            (8, Terminal),
            (6, Stdin),
            (4, Command),
            (4, Argument(self.text(&["", "two words", "ü"]))),
            (
                3,
                Variable(self.text(&variables), self.text(&["", "/x", "a=b\nc"])),
            ),
            (6, Variable(self.text(&variables), self.text(&["/y", "ü"]))),
            (
                5,
                WorkingDirectory(self.text(&[
                    "/data",
                    "/data/a/new",
                    "/new/deep/",
                    "/tmp/../etc",
                    "/proc",
                    "/dev/x",
                ])),
            ),
            (2, KubeletsMounts),
            (3, CpuShares(self.pick(&[2, 102, 1024, 262_144]))),
            (4, CpuQuota(self.pick(&[50_000, 100_000, 123_400, 250_000]))),
            (6, Cpus(self.text(&["0", "0-1"]))),
            (3, MemoryMib(self.pick(&[64, 129, 4096]))),
            (3, OomScore(self.pick(&[2, 500, 1000]))),
            (
                10,
                StopSignal(self.text(&["SIGNAL_SIGUSR1", "SIGNAL_SIGRTMINPLUS3", "SIGNAL_SIGHUP"])),
            ),
            (
                12,
                ImageVolume {
                    sub_path: self.text(&["", "etc"]),
                    destination: self.text(&["/data/image", "/mnt"]),
                },
            ),
        ];
        let mut app = self.some_of(choices);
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
        for _ in 0..self.pick(&[0, 1, 1, 2, 3, 4]) {
            // In a user namespace each volume is idmapped, which the host's kernel filesystems cannot be.
            let volume = self.volume(!has_user_namespace, is_privileged && !has_user_namespace);
            if !app
                .iter()
                .any(|earlier| share_what_spreads(earlier, &volume))
            {
                app.push(volume);
            }
        }
        keep_the_nodes_folders_uncovered(&mut app);
        app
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

    fn volume(&mut self, may_be_the_hosts: bool, may_be_bidirectional: bool) -> AppChoice {
        let (source, destination, is_the_hosts) = if may_be_the_hosts && self.one_in(2) {
            let (source, destinations) = self.pick(&HOST_PATHS);
            (source.into(), self.text(destinations), true)
        } else if self.one_in(4) {
            (
                self.text(&scratch::FILES),
                self.text(&FILE_DESTINATIONS),
                false,
            )
        } else {
            (
                self.text(&scratch::DIRECTORIES),
                self.text(&DIRECTORY_DESTINATIONS),
                false,
            )
        };
        let propagation = match self.0.u32(..6) {
            0 | 1 if may_be_bidirectional => Propagation::Bidirectional,
            2 => Propagation::FromHost,
            _ => Propagation::Private,
        };
        let access = match self.0.u32(..6) {
            0 if propagation == Propagation::Private => Access::RecursivelyReadOnly,
            2.. if !is_the_hosts => Access::Writable,
            _ => Access::ReadOnly,
        };
        AppChoice::Volume {
            source,
            destination,
            access,
            propagation,
        }
    }

    fn image(&mut self) -> Vec<ImageChoice> {
        use ImageChoice::*;

        // A pull is the slowest part of a case.
        if self.one_in(3) {
            return Vec::new();
        }
        let users = [
            "1000",
            "app",
            "alias",
            "1003:1004",
            "app:staff",
            "1000:50",
            "1003:nosuch",
            "nosuch",
            "root",
            "0:0",
        ];
        let variables = [
            "PATH=/bin",
            "HOME=/image",
            "HOME=",
            "A=1",
            "A=2",
            "TERM=vt100",
            "HOSTNAME",
            "NOVALUE",
        ];
        let file = |path: &str, text: String| File {
            path: path.into(),
            mode: 0o644,
            owner: 0,
            text,
        };
        let link = |path: &str, target: String| Symlink {
            path: path.into(),
            target,
        };
        let choices = [
            (3, ImageUser(self.text(&users))),
            (3, ImageVariable(self.text(&variables))),
            (4, ImageVariable(self.text(&variables))),
            (
                5,
                ImageWorkingDirectory(self.text(&["/data", "/data/b", "/srv/new"])),
            ),
            (
                4,
                DeclaredVolume(self.text(&[
                    "/data", "data", "/data/a/", "/tmp", "/run", "/etc", "/dev/shm", "/var/run",
                ])),
            ),
            (
                6,
                ImageStopSignal(self.text(&["SIGQUIT", "usr2", "3", "SIGRTMIN+3"])),
            ),
            (4, Cmd(self.text(&["from-image", ""]))),
            (4, file("etc/passwd", self.text(&PASSWD_FILES))),
            (4, file("etc/group", self.text(&GROUP_FILES))),
            (
                8,
                Directory {
                    path: "./".into(),
                    mode: self.pick(&[0o700, 0o555, 0o777]),
                    owner: self.pick(&[0, 1000]),
                },
            ),
            (
                8,
                link(
                    "etc/resolv.conf",
                    self.text(&["../run/resolve/stub", "/data/resolv"]),
                ),
            ),
            (5, link("var/run", self.text(&["/run", "../run"]))),
            (25, link("dev", self.text(&["/devices", "tmp"]))),
        ];
        let mut image = self.some_of(choices);
        let mut tree = layers::Tree::default();
        for _ in 0..self.0.usize(..14) {
            let entry = self.layer_entry();
            if tree.try_add(&entry) {
                image.push(entry);
            }
        }
        image
    }

    fn layer_entry(&mut self) -> ImageChoice {
        use ImageChoice::*;

        let (path, owner) = (self.text(&LAYER_PATHS), self.pick(&[0, 0, 1000]));
        let (parent, name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
        let marker = |path: String| File {
            path,
            mode: 0o644,
            owner: 0,
            text: String::new(),
        };
        match self.0.u32(..17) {
            0..3 | 14 => NextLayer,
            3..6 => Directory {
                path,
                mode: self.pick(&[0o755, 0o750, 0o2775, 0o1777]),
                owner,
            },
            6 | 7 => File {
                path,
                mode: self.pick(&[0o644, 0o600, 0o4755]),
                owner,
                text: self.text(&["one", "two"]),
            },
            8 => Symlink {
                path,
                target: self.text(&["/tmp", "../etc", "missing"]),
            },
            9 | 15 | 16 => marker(format!("{parent}.wh.{name}")),
            10 => marker(format!("{path}/.wh..wh..opq")),
            11 => LinkedFiles(format!("{path}/first"), format!("{path}/second")),
            12 => Fifo(format!("{path}/fifo")),
            _ => NullDevice(format!("{path}/null")),
        }
    }
}

/// A volume inside a bidirectional one is mounted on the node too, as it must be. Over the node's own `/run` or `/sys`
/// that would break the node, so such volumes are left out.
fn keep_the_nodes_folders_uncovered(app: &mut Vec<AppChoice>) {
    let mut shared = Vec::new();
    for choice in app.iter() {
        if let AppChoice::Volume {
            source,
            destination,
            propagation: Propagation::Bidirectional,
            ..
        } = choice
            && !source.starts_with("/var/twin")
        {
            shared.push((choice.clone(), destination.replace("/var/run", "/run")));
        }
    }
    for (volume, top) in shared {
        app.retain(|other| match other {
            AppChoice::Volume { destination, .. } if *other != volume => {
                !destination.replace("/var/run", "/run").starts_with(&top)
            }
            _ => true,
        });
    }
}

/// Whether both are volumes of one directory, and one is bidirectional. containerd then copies the mounts inside the first
/// once more for the second, in ways that no rule could follow.
fn share_what_spreads(first: &AppChoice, second: &AppChoice) -> bool {
    let describe = |choice: &AppChoice| match choice {
        AppChoice::Volume {
            source,
            propagation,
            ..
        } => Some((
            source.replace("/link", "/full"),
            *propagation == Propagation::Bidirectional,
        )),
        _ => None,
    };
    match (describe(first), describe(second)) {
        (Some(first), Some(second)) => first.0 == second.0 && (first.1 || second.1),
        _ => false,
    }
}
