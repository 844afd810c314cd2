//! Builds the requests that kubelet would send, with short ways to vary them.

use crate::api::*;
use crate::client::Pod;

/// The ID on the host that the root of a pod's user namespace is mapped to.
pub const FIRST_HOST_ID: u32 = 1 << 20;
/// The name of the image that apps run by default.
pub const BUSYBOX: &str = "busybox";

/// The paths that kubelet masks in an ordinary app.
const MASKED_PATHS: [&str; 12] = [
    "/proc/asound",
    "/proc/acpi",
    "/proc/interrupts",
    "/proc/kcore",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/timer_list",
    "/proc/timer_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/sys/firmware",
    "/sys/devices/virtual/powercap",
];

/// The paths that kubelet makes read-only in an ordinary app.
const READ_ONLY_PATHS: [&str; 5] = [
    "/proc/bus",
    "/proc/fs",
    "/proc/irq",
    "/proc/sys",
    "/proc/sysrq-trigger",
];

/// Returns a pod with its own network and IPC namespaces, and a PID namespace for each app.
pub fn pod(name: &str) -> PodSandboxConfig {
    let mut config = PodSandboxConfig {
        metadata: Some(PodSandboxMetadata {
            name: name.into(),
            namespace: "lab".into(),
            uid: format!("uid-{name}"),
            attempt: 0,
        }),
        hostname: name.into(),
        log_directory: format!("/var/log/pods/{name}"),
        ..Default::default()
    };
    config.namespaces().pid = NamespaceMode::Container.into();
    config
}

/// Returns an app that runs a script in busybox. It has the default seccomp profile, and kubelet's
/// masked and read-only paths.
pub fn app(name: &str, script: &str) -> ContainerConfig {
    let strings = |texts: &[&str]| texts.iter().map(|text| (*text).to_owned()).collect();
    let mut config = ContainerConfig {
        metadata: Some(ContainerMetadata {
            name: name.into(),
            attempt: 0,
        }),
        command: strings(&["sh", "-c", script]),
        log_path: format!("{name}.log"),
        ..Default::default()
    };
    *config.security() = LinuxContainerSecurityContext {
        namespace_options: Some(NamespaceOption {
            pid: NamespaceMode::Container.into(),
            ..Default::default()
        }),
        seccomp: Some(SecurityProfile::default()),
        masked_paths: strings(&MASKED_PATHS),
        readonly_paths: strings(&READ_ONLY_PATHS),
        ..Default::default()
    };
    config.of_image(BUSYBOX)
}

/// Returns an app that only sleeps.
pub fn idle(name: &str) -> ContainerConfig {
    app(name, "exec sleep 1000000")
}

/// Returns the value for a request's `image` field.
pub fn image(name: &str) -> Option<ImageSpec> {
    Some(ImageSpec {
        image: name.into(),
        ..Default::default()
    })
}

/// Returns a writable mount of a path of the host.
pub fn volume(host_path: &str, destination: &str) -> Mount {
    Mount {
        host_path: host_path.into(),
        container_path: destination.into(),
        ..Default::default()
    }
}

/// Returns the value for an optional number, such as `run_as_user`.
pub fn number(value: i64) -> Option<Int64Value> {
    Some(Int64Value { value })
}

impl PodSandboxConfig {
    /// Returns the pod after `change` has edited it.
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// Returns the pod's Linux settings for editing.
    pub fn linux(&mut self) -> &mut LinuxPodSandboxConfig {
        self.linux.get_or_insert_default()
    }

    /// Returns the pod's security context for editing.
    pub fn security(&mut self) -> &mut LinuxSandboxSecurityContext {
        self.linux().security_context.get_or_insert_default()
    }

    /// Returns the pod's namespace options for editing.
    pub fn namespaces(&mut self) -> &mut NamespaceOption {
        self.security().namespace_options.get_or_insert_default()
    }

    /// Puts the pod on the node's network, where it has no host name of its own.
    pub fn on_host_network(mut self) -> Self {
        self.namespaces().network = NamespaceMode::Node.into();
        self.hostname.clear();
        self
    }

    /// Gives the pod a user namespace, whose 65,536 IDs begin at [`FIRST_HOST_ID`] on the host.
    pub fn in_user_namespace(self) -> Self {
        let range = vec![IdMapping {
            container_id: 0,
            host_id: FIRST_HOST_ID,
            length: 65536,
        }];
        let users = UserNamespace {
            mode: NamespaceMode::Pod.into(),
            uids: range.clone(),
            gids: range,
        };
        self.with(|pod| pod.namespaces().userns_options = Some(users))
    }

    /// Lets the pod have privileged apps.
    pub fn privileged(self) -> Self {
        self.with(|pod| pod.security().privileged = true)
    }
}

impl ContainerConfig {
    /// Returns the app after `change` has edited it.
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// Returns the app's security context for editing.
    pub fn security(&mut self) -> &mut LinuxContainerSecurityContext {
        self.linux
            .get_or_insert_default()
            .security_context
            .get_or_insert_default()
    }

    /// Returns the app's namespace options for editing.
    pub fn namespaces(&mut self) -> &mut NamespaceOption {
        self.security().namespace_options.get_or_insert_default()
    }

    /// Returns the app's resource limits for editing.
    pub fn resources(&mut self) -> &mut LinuxContainerResources {
        self.linux
            .get_or_insert_default()
            .resources
            .get_or_insert_default()
    }

    /// Sets the app's image.
    pub fn of_image(self, name: &str) -> Self {
        Self {
            image: image(name),
            ..self
        }
    }

    /// Adds a mount to the app.
    pub fn mounting(self, mount: Mount) -> Self {
        self.with(|app| app.mounts.push(mount))
    }

    /// Gives the app the namespaces of `pod`, and its volumes the pod's ID mappings, as kubelet does.
    pub fn inside(self, pod: &Pod) -> Self {
        let namespaces = pod.config.clone().namespaces().clone();
        let users = namespaces.userns_options.clone().unwrap_or_default();
        self.with(|app| {
            *app.namespaces() = namespaces;
            for mount in &mut app.mounts {
                mount.uid_mappings = users.uids.clone();
                mount.gid_mappings = users.gids.clone();
            }
        })
    }

    /// Makes the app privileged.
    pub fn privileged(self) -> Self {
        self.with(|app| app.security().privileged = true)
    }

    /// Sets whose PID namespace the app runs in.
    pub fn in_pid_namespace(self, mode: NamespaceMode) -> Self {
        self.with(|app| app.namespaces().pid = mode.into())
    }

    /// Sets the app's memory limit.
    pub fn limited_to_mib(self, mib: i64) -> Self {
        self.with(|app| app.resources().memory_limit_in_bytes = mib << 20)
    }
}
