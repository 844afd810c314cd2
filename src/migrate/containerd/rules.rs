//! What to say of each of containerd's settings that has no equivalent.

use crate::migrate::plan::Effect::{LessStrict, Lost, Unneeded};
use crate::migrate::rules::Rule;

/// The keys are those that [`super::files`] has shortened.
#[rustfmt::skip]
pub const RULES: &[Rule] = &[
    Rule::new(LessStrict, "cri.containerd.runtimes.*.privileged_without_host_devices",
        "A privileged app gets the host's devices."),
    Rule::new(LessStrict, "cri.unset_seccomp_profile",
        "An app that names no seccomp profile has no filter. Turn on kubelet's seccompDefault.")
        .unless(&["''", "'unconfined'"]),
    Rule::new(LessStrict, "cri.enable_unprivileged_ports",
        "Any user in a pod can listen on ports below 1024.").unless(&["true"]),
    Rule::new(LessStrict, "cri.enable_unprivileged_icmp",
        "Any user in a pod can send pings.").unless(&["true"]),
    Rule::new(LessStrict, "cri.enable_cdi",
        "Pods can have CDI devices.").unless(&["true"]),
    Rule::new(LessStrict, "cri.disable_proc_mount",
        "A pod's procMount is honoured."),
    Rule::new(LessStrict,
        "cri.containerd.default_runtime cri.containerd.untrusted_workload_runtime",
        "Pods that name no handler are plain containers."),
    Rule::new(LessStrict, "cri.containerd.runtimes.*.base_runtime_spec",
        "Only the default handler's rlimits carry over, and all apps get those."),

    Rule::new(Lost, "root",
        "nacelle keeps its images in /var/lib/nacelle. To use the same disk, set root.")
        .unless(&["'/var/lib/containerd'"]),
    Rule::new(Lost, "cri.registry.configs.*.auth cri.registry.auths",
        "Put the logins in a file like Docker's config.json, and set registry-auth-file to it."),
    Rule::new(Lost, "cri.registry.configs.*.tls",
        "If this is in effect, put it in the host's hosts.toml. containerd 2 ignores it."),
    Rule::new(Lost, "cri.discard_unpacked_layers cri.containerd.discard_unpacked_layers",
        "nacelle does the same, but --images cannot copy an image whose layers are discarded."),
    Rule::new(Lost, "cri.registry.headers",
        "Put the headers in each registry's hosts.toml."),
    Rule::new(Lost, "service.*.blockio_config_file service.*.rdt_config_file",
        "Pods have no classes for block I/O or RDT."),
    Rule::new(Lost, "cri.containerd.runtimes.*.cgroup_writable",
        "An app can write to its cgroups only if it is privileged, or if its pod asks for that."),
    Rule::new(Lost, "cri.containerd.runtimes.*.cni_conf_dir",
        "All handlers use the same network."),
    Rule::new(Lost, "cri.cni.max_conf_num",
        "Only the first CNI configuration is used.").unless(&["1"]),
    Rule::new(Lost, "cri.cni.conf_template",
        "There is no template. Keep the CNI configuration that containerd has written from it."),
    Rule::new(Lost, "cri.disable_apparmor",
        "AppArmor is used wherever the kernel has it."),
    Rule::new(Lost, "cri.ignore_image_defined_volumes",
        "An image's VOLUME directories are always created."),
    Rule::new(Lost, "cri.disable_hugetlb_controller",
        "Limits on huge pages are enforced, unless containerd-quirk has ignore-hugepage-limits.")
        .unless(&["false"]),
    Rule::new(Lost, "cri.max_container_log_line_size",
        "A log's lines are split at 16 KiB.").unless(&["16384"]),
    Rule::new(Lost, "cri.selinux_category_range",
        "SELinux levels are chosen from 1024 categories.").unless(&["1024"]),
    Rule::new(Lost, "cri.stream_idle_timeout",
        "An idle stream is never closed.").unless(&["'4h0m0s'"]),
    Rule::new(Lost, "cri.enable_tls_streaming",
        "Streams are served without TLS, so keep stream-address on loopback."),
    Rule::new(Lost, "cri.disable_tcp_service",
        "CRI is served only on a Unix socket.").unless(&["true"]),
    Rule::new(Lost, "nri.nri.plugin_registration_timeout",
        "A plugin has 5 seconds to register.").unless(&["'5s'"]),
    Rule::new(Lost, "grpc.uid grpc.gid server.grpc.uid server.grpc.gid",
        "Only root can use nacelle's sockets."),
    Rule::new(Lost,
        "cri.snapshotter cri.containerd.snapshotter cri.containerd.runtimes.*.snapshotter",
        "Layers are always pulled whole, and stacked with overlayfs, which needs ext4 or XFS.")
        .unless(&["''", "'overlayfs'"]),
    Rule::new(Lost, "stream_processors cri.image_decryption",
        "Encrypted layers cannot be pulled.").unless(&["''", "'node'"]),
    Rule::new(Lost, "cri.enable_criu",
        "nacelle makes no checkpoints."),
    Rule::new(Lost, "tracing.*",
        "Set tracing-endpoint to the collector's port for gRPC. kubelet decides what is sampled."),

    Rule::new(Unneeded, "cri.sandbox_image cri.pinned_images.sandbox",
        "Pods need no pause image."),
    Rule::new(Lost, "cri.pinned_images",
        "Pin these images with `nacelle image pin`."),
    Rule::new(Unneeded, "cri.containerd.runtimes.*.options.SystemdCgroup cri.systemd_cgroup",
        "kubelet asks nacelle which cgroup driver to use."),
    Rule::new(Unneeded, "snapshotter.* differ.* proxy_plugins",
        "Layers are always pulled whole, and stacked with overlayfs."),
    Rule::new(Unneeded,
        "cri.disable_snapshot_annotations cri.containerd.disable_snapshot_annotations \
         cri.max_concurrent_downloads cri.concurrent_layer_fetch_buffer cri.use_local_image_pull \
         cri.image_pull_with_sync_fs cri.stats_collect_period cri.stats_retention_period \
         cri.restrict_oom_score_adj cri.tolerate_missing_hugetlb_controller \
         cri.netns_mounts_under_state_dir cri.drain_exec_sync_io_timeout \
         cri.ignore_deprecation_warnings cri.cni.setup_serially cri.cni.use_internal_loopback \
         cri.containerd.runtimes.*.sandboxer cri.containerd.runtimes.*.sandbox_mode \
         state temp oom_score cgroup debug grpc ttrpc timeouts disabled_plugins required_plugins \
         gc.* internal.* metadata.* metrics.* monitor.* runtime.* server.* service.* shim.* \
         transfer.* image-verifier.* nri.nri.plugin_config_path",
        "It concerns only containerd's own workings."),
];
