//! A case is a list of choices, each of which varies a plain pod, app or image. Taking choices away shrinks it.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Case {
    pub pod: Vec<PodChoice>,
    pub app: Vec<AppChoice>,
    pub image: Vec<ImageChoice>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PodChoice {
    HostNetwork,
    HostPid,
    HostIpc,
    SharedPid,
    UserNamespace,
    /// A pod that had a privileged app from the start. Any other may still get one, from `kubectl debug`.
    PrivilegedPod,
    Dns {
        servers: Vec<String>,
        searches: Vec<String>,
        options: Vec<String>,
    },
    Sysctl(String, String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum AppChoice {
    Privileged,
    User(i64),
    Group(i64),
    SupplementalGroup(i64),
    StrictGroups,
    AddCapability(String),
    DropCapability(String),
    NoNewPrivileges,
    ReadOnlyRoot,
    DefaultSeccomp,
    UnmaskedProc,
    Terminal,
    Stdin,
    Command,
    Argument(String),
    Variable(String, String),
    WorkingDirectory(String),
    /// The files that kubelet mounts into most apps.
    KubeletsMounts,
    Volume {
        source: String,
        destination: String,
        access: Access,
        propagation: Propagation,
    },
    /// The app's own image, or a directory of it.
    ImageVolume {
        sub_path: String,
        destination: String,
    },
    Device {
        source: String,
        destination: String,
        permissions: String,
    },
    CpuShares(i64),
    CpuQuota(i64),
    Cpus(String),
    MemoryMib(i64),
    OomScore(i64),
    /// CRI's name for it, such as `SIGNAL_SIGUSR1`.
    StopSignal(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Access {
    Writable,
    ReadOnly,
    RecursivelyReadOnly,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Propagation {
    Private,
    FromHost,
    Bidirectional,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ImageChoice {
    ImageUser(String),
    ImageVariable(String),
    ImageWorkingDirectory(String),
    DeclaredVolume(String),
    ImageStopSignal(String),
    Cmd(String),
    /// The entries after it go in a new layer.
    NextLayer,
    Directory {
        path: String,
        mode: u32,
        owner: u64,
    },
    File {
        path: String,
        mode: u32,
        owner: u64,
        text: String,
    },
    Symlink {
        path: String,
        target: String,
    },
    /// A file and a second name for it.
    LinkedFiles(String, String),
    Fifo(String),
    /// A node for the device that `/dev/null` is.
    NullDevice(String),
}

impl Case {
    /// Each choice in words, for the list of differences to ask for.
    pub fn facts(&self) -> Vec<String> {
        let pod = self.pod.iter().map(|choice| format!("{choice:?}"));
        let app = self.app.iter().map(|choice| format!("{choice:?}"));
        let image = self.image.iter().map(|choice| format!("{choice:?}"));
        pod.chain(app).chain(image).collect()
    }

    /// The case without the choice that has this place in [`Self::facts`].
    pub fn without(&self, place: usize) -> Self {
        let mut smaller = self.clone();
        if place < self.pod.len() {
            smaller.pod.remove(place);
        } else if place < self.pod.len() + self.app.len() {
            smaller.app.remove(place - self.pod.len());
        } else {
            smaller
                .image
                .remove(place - self.pod.len() - self.app.len());
        }
        smaller
    }
}
