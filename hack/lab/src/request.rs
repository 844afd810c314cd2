//! The requests that kubelet would send, with short ways to vary them.

use crate::api::*;

pub const BUSYBOX: &str = "busybox";

/// Its own network and IPC namespaces, and a PID namespace for each app.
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

/// Runs a script in busybox, with the default seccomp profile and kubelet's kind of masks.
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
        masked_paths: strings(&[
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
        ]),
        readonly_paths: strings(&[
            "/proc/bus",
            "/proc/fs",
            "/proc/irq",
            "/proc/sys",
            "/proc/sysrq-trigger",
        ]),
        ..Default::default()
    };
    config.of_image(BUSYBOX)
}

/// An app that only waits.
pub fn idle(name: &str) -> ContainerConfig {
    app(name, "exec sleep 1000000")
}

pub fn image(name: &str) -> Option<ImageSpec> {
    Some(ImageSpec {
        image: name.into(),
        ..Default::default()
    })
}

pub fn volume(host_path: &str, destination: &str) -> Mount {
    Mount {
        host_path: host_path.into(),
        container_path: destination.into(),
        ..Default::default()
    }
}

pub fn number(value: i64) -> Option<Int64Value> {
    Some(Int64Value { value })
}

impl PodSandboxConfig {
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub fn linux(&mut self) -> &mut LinuxPodSandboxConfig {
        self.linux.get_or_insert_default()
    }

    pub fn security(&mut self) -> &mut LinuxSandboxSecurityContext {
        self.linux().security_context.get_or_insert_default()
    }

    pub fn namespaces(&mut self) -> &mut NamespaceOption {
        self.security().namespace_options.get_or_insert_default()
    }

    pub fn on_host_network(mut self) -> Self {
        self.namespaces().network = NamespaceMode::Node.into();
        self.hostname.clear();
        self
    }

    pub fn privileged(self) -> Self {
        self.with(|pod| pod.security().privileged = true)
    }
}

impl ContainerConfig {
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub fn security(&mut self) -> &mut LinuxContainerSecurityContext {
        self.linux
            .get_or_insert_default()
            .security_context
            .get_or_insert_default()
    }

    pub fn namespaces(&mut self) -> &mut NamespaceOption {
        self.security().namespace_options.get_or_insert_default()
    }

    pub fn resources(&mut self) -> &mut LinuxContainerResources {
        self.linux
            .get_or_insert_default()
            .resources
            .get_or_insert_default()
    }

    pub fn of_image(self, name: &str) -> Self {
        Self {
            image: image(name),
            ..self
        }
    }

    pub fn mounting(self, mount: Mount) -> Self {
        self.with(|app| app.mounts.push(mount))
    }

    pub fn privileged(self) -> Self {
        self.with(|app| app.security().privileged = true)
    }

    pub fn in_pid_namespace(self, mode: NamespaceMode) -> Self {
        self.with(|app| app.namespaces().pid = mode.into())
    }

    pub fn limited_to_mib(self, mib: i64) -> Self {
        self.with(|app| app.resources().memory_limit_in_bytes = mib << 20)
    }
}
