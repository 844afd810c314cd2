//! Describes a case as a list of choices, each of which varies a plain pod, app or image. Removing
//! choices from a case gives a simpler one.

use serde::{Deserialize, Serialize};

/// A pod, one app in it, and that app's image.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Case {
    /// How the pod differs from a plain one.
    pub pod: Vec<PodChoice>,
    /// How the app differs from a plain one.
    pub app: Vec<AppChoice>,
    /// How the image differs from a plain one.
    pub image: Vec<ImageChoice>,
}

/// One way to vary a pod.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PodChoice {
    /// The pod uses the node's network namespace.
    HostNetwork,
    /// The pod uses the node's PID namespace.
    HostPid,
    /// The pod uses the node's IPC namespace.
    HostIpc,
    /// The pod's apps share one PID namespace.
    SharedPid,
    /// The pod has a user namespace of its own.
    UserNamespace,
    /// The pod is started as privileged, as it is if its manifest has a privileged app. Any other
    /// pod may still get such an app, from `kubectl debug`.
    PrivilegedPod,
    /// The pod has these settings in its `resolv.conf`.
    Dns {
        /// The addresses of the name servers.
        servers: Vec<String>,
        /// The search domains.
        searches: Vec<String>,
        /// The resolver's options.
        options: Vec<String>,
    },
    /// The pod sets a sysctl, given by its key and its value.
    Sysctl(String, String),
}

/// One way to vary an app.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum AppChoice {
    /// The app is privileged.
    Privileged,
    /// The app runs with this user ID.
    User(i64),
    /// The app runs with this group ID.
    Group(i64),
    /// The app is also in this group.
    SupplementalGroup(i64),
    /// The app does not get the groups that the image's `/etc/group` lists its user in.
    StrictGroups,
    /// The app adds the capability of this name.
    AddCapability(String),
    /// The app drops the capability of this name.
    DropCapability(String),
    /// The app runs with `no_new_privs`.
    NoNewPrivileges,
    /// The app's root filesystem is read-only.
    ReadOnlyRoot,
    /// The app has the runtime's default seccomp profile. A plain app has none.
    DefaultSeccomp,
    /// The app has no masked or read-only paths.
    UnmaskedProc,
    /// The app has a terminal.
    Terminal,
    /// The app's standard input is kept open.
    Stdin,
    /// The app has a command, which replaces the image's entrypoint.
    Command,
    /// The app has this argument.
    Argument(String),
    /// The app has an environment variable, given by its name and its value.
    Variable(String, String),
    /// The app starts in this directory.
    WorkingDirectory(String),
    /// The app has the files that kubelet mounts into most apps.
    KubeletsMounts,
    /// The app mounts a path of the node.
    Volume {
        /// The path on the node.
        source: String,
        /// The path in the app.
        destination: String,
        /// Whether the app may write to the volume.
        access: Access,
        /// Which way later mounts in the volume propagate.
        propagation: Propagation,
    },
    /// The app mounts its own image as a volume.
    ImageVolume {
        /// The directory of the image to mount. If it is empty, the whole image is mounted.
        sub_path: String,
        /// The path in the app.
        destination: String,
    },
    /// The app gets a device of the node.
    Device {
        /// The path of the device on the node, or of a directory of devices.
        source: String,
        /// The path in the app.
        destination: String,
        /// Some of the letters `r`, `w` and `m`, for read, write and mknod.
        permissions: String,
    },
    /// The app has this many CPU shares.
    CpuShares(i64),
    /// The app may use this many microseconds of CPU time in every 100 ms.
    CpuQuota(i64),
    /// The app may run only on these processors, such as `0-1`.
    Cpus(String),
    /// The app has this memory limit, and no swap.
    MemoryMib(i64),
    /// The app has this `oom_score_adj`.
    OomScore(i64),
    /// The app is stopped with the signal of this name in CRI, such as `SIGNAL_SIGUSR1`.
    StopSignal(String),
}

/// Whether an app may write to a volume.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Access {
    /// The volume is writable.
    Writable,
    /// The volume is read-only, but the mounts inside it stay as they are.
    ReadOnly,
    /// The volume and all mounts inside it are read-only.
    RecursivelyReadOnly,
}

/// Which way the mounts that are later made in a volume propagate.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Propagation {
    /// Mounts propagate in neither direction.
    Private,
    /// The node's mounts propagate to the app.
    FromHost,
    /// Mounts propagate in both directions.
    Bidirectional,
}

/// One way to vary an image: a setting in its configuration, or an entry in a layer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ImageChoice {
    /// The image has this `User`.
    ImageUser(String),
    /// The image has this entry in its `Env`.
    ImageVariable(String),
    /// The image has this `WorkingDir`.
    ImageWorkingDirectory(String),
    /// The image declares a VOLUME at this path.
    DeclaredVolume(String),
    /// The image has this `StopSignal`.
    ImageStopSignal(String),
    /// The image has a `Cmd` of this one word.
    Cmd(String),
    /// The entries after this choice go in a new layer.
    NextLayer,
    /// The layer has a directory.
    Directory {
        /// The directory's path in the archive.
        path: String,
        /// The directory's permission bits.
        mode: u32,
        /// The directory's user and group ID.
        owner: u64,
    },
    /// The layer has a regular file, or a whiteout if its name begins with `.wh.`.
    File {
        /// The file's path in the archive.
        path: String,
        /// The file's permission bits.
        mode: u32,
        /// The file's user and group ID.
        owner: u64,
        /// The file's content.
        text: String,
    },
    /// The layer has a symbolic link.
    Symlink {
        /// The link's path in the archive.
        path: String,
        /// The path that the link points to.
        target: String,
    },
    /// The layer has a file at the first path, and a hard link to it at the second.
    LinkedFiles(String, String),
    /// The layer has a named pipe at this path.
    Fifo(String),
    /// The layer has a device node at this path, with the numbers of `/dev/null`.
    NullDevice(String),
}

impl Case {
    /// Returns each choice as text. A rule in the list of differences can require these facts.
    pub fn facts(&self) -> Vec<String> {
        let pod = self.pod.iter().map(|choice| format!("{choice:?}"));
        let app = self.app.iter().map(|choice| format!("{choice:?}"));
        let image = self.image.iter().map(|choice| format!("{choice:?}"));
        pod.chain(app).chain(image).collect()
    }

    /// Returns the case without the choice that has this index in [`Self::facts`].
    pub fn without(&self, index: usize) -> Self {
        let first_of_app = self.pod.len();
        let first_of_image = first_of_app + self.app.len();
        let mut smaller = self.clone();
        if index < first_of_app {
            smaller.pod.remove(index);
        } else if index < first_of_image {
            smaller.app.remove(index - first_of_app);
        } else {
            smaller.image.remove(index - first_of_image);
        }
        smaller
    }
}
