//! Translates CRI-O's settings.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::handlers::{self, Handler};
use super::nri;
use super::plan::Effect::{LessStrict, Lost, Unneeded};
use super::plan::Plan;
use super::rules::{Rule, explain_rest};
use super::source::{Source, read_table};
use crate::bundle::count_hook_files;
use crate::image::SignaturePolicy;
use crate::image::docker_config::read_node_logins;
use crate::support::disk;

const RUNTIMES: [&str; 3] = ["crio", "runtime", "runtimes"];
const BUILT_IN: &str = "crun";
const DEFAULT_POLICY: &str = "/etc/containers/policy.json";
const DEFAULT_HOOKS_DIR: &str = "/usr/share/containers/oci/hooks.d";
const NRI_KEYS: nri::Keys = nri::Keys {
    table: ["crio", "nri"],
    socket: "nri_listen",
    plugin_dir: "nri_plugin_dir",
    request_timeout: "nri_plugin_request_timeout",
    disable_connections: "nri_disable_connections",
    enable_validator: "nri_enable_default_validator",
};

#[rustfmt::skip]
const RULES: &[Rule] = &[
    Rule::new(LessStrict, "crio.runtime.runtimes.*.privileged_without_host_devices",
        "A privileged app gets the host's devices."),
    Rule::new(LessStrict,
        "crio.runtime.seccomp_profile crio.runtime.privileged_seccomp_profile \
         crio.runtime.runtimes.*.seccomp_profile crio.runtime.apparmor_profile",
        "nacelle has its own default profile. A pod can name yours as a Localhost profile.")
        .unless(&["''", "'crio-default'"]),
    Rule::new(LessStrict, "crio.runtime.minimum_mappable_uid crio.runtime.minimum_mappable_gid",
        "A pod gets whichever IDs kubelet asks for.").unless(&["-1"]),
    Rule::new(LessStrict, "crio.runtime.absent_mount_sources_to_reject",
        "A volume's missing directory is created, whatever its path."),
    Rule::new(LessStrict, "crio.runtime.read_only",
        "An app's root is writable unless its pod sets readOnlyRootFilesystem."),
    Rule::new(LessStrict, "crio.runtime.uid_mappings crio.runtime.gid_mappings",
        "Only a pod with hostUsers: false gets a user namespace."),
    Rule::new(LessStrict, "crio.runtime.pids_limit",
        "Set kubelet's podPidsLimit.").unless(&["-1", "0"]),
    Rule::new(LessStrict, "crio.image.signature_policy_dir",
        "One signature policy applies to all namespaces."),

    Rule::new(Lost, "crio.root",
        "nacelle keeps its images in /var/lib/nacelle. To use the same disk, set root.")
        .unless(&["'/var/lib/containers/storage'"]),
    Rule::new(Lost, "crio.runtime.default_sysctls",
        "Set these sysctls in each pod."),
    Rule::new(Lost, "crio.runtime.log_size_max",
        "Set kubelet's containerLogMaxSize, and a larger log-size-limit for floods.").unless(&["-1"]),
    Rule::new(Lost, "crio.image.insecure_registries",
        "Give each a hosts.toml with skip_verify, or with an http:// server."),
    Rule::new(Lost, "crio.nri.nri_plugin_registration_timeout",
        "A plugin has 5 seconds to register.").unless(&["'5s'"]),
    Rule::new(Lost, "crio.image.pinned_images",
        "Pin these images with `nacelle image pin`."),
    Rule::new(Lost, "crio.network.cni_default_network",
        "The first CNI configuration, by its file's name, is used."),

    Rule::new(Unneeded,
        "crio.image.pause_image crio.image.pause_image_auth_file crio.image.pause_command \
         crio.runtime.drop_infra_ctr crio.runtime.infra_ctr_cpuset",
        "Pods need no pause image."),
    Rule::new(Unneeded, "crio.runtime.cgroup_manager",
        "kubelet asks nacelle which cgroup driver to use."),
    Rule::new(Unneeded,
        "crio.runroot crio.storage_driver crio.storage_option crio.log_dir crio.version_file \
         crio.version_file_persist crio.internal_wipe crio.internal_repair crio.clean_shutdown_file \
         crio.api.listen crio.api.grpc_max_send_msg_size crio.api.grpc_max_recv_msg_size \
         crio.runtime.conmon crio.runtime.conmon_cgroup crio.runtime.conmon_env \
         crio.runtime.pinns_path crio.runtime.namespaces_dir crio.runtime.container_exits_dir \
         crio.runtime.container_attach_socket_dir crio.runtime.runtimes.*.runtime_root \
         crio.runtime.runtimes.*.monitor_path crio.runtime.runtimes.*.monitor_cgroup \
         crio.runtime.runtimes.*.monitor_env crio.runtime.runtimes.*.monitor_exec_cgroup \
         crio.image.default_transport crio.metrics crio.stats crio.tracing \
         crio.nri.nri_plugin_config_dir",
        "It concerns only CRI-O's own workings."),
];

/// Returns the directory whose files CRI-O reads after `file`.
pub fn drop_in_dir(file: &Path) -> PathBuf {
    let mut dir = file.as_os_str().to_owned();
    dir.push(".d");
    dir.into()
}

/// Returns whether `file` is CRI-O's. Its packages leave the main file out, or empty.
pub fn is_its_file(file: &Path) -> Result<bool> {
    Ok(file.ends_with("crio.conf") || read_table(file)?.contains_key("crio"))
}

/// Reads `main_file`, and then all files below its drop-in directory, in the order of their names.
pub fn read(main_file: &Path) -> Result<Source> {
    let mut source = Source::default();
    let dir = drop_in_dir(main_file);
    if main_file.exists() || !dir.exists() {
        add(main_file, &mut source)?;
    }
    if dir.exists() {
        add(&dir, &mut source)?;
    }
    Ok(source)
}

fn add(path: &Path, source: &mut Source) -> Result<()> {
    if !path.is_dir() {
        source.add(path, read_table(path)?, <[_]>::to_vec);
        return Ok(());
    }
    let mut entries = disk::list(path)?;
    entries.sort();
    entries.iter().try_for_each(|entry| add(entry, source))
}

/// Adds the equivalents of CRI-O's settings to `plan`, and remarks on the rest.
pub fn translate(mut source: Source, plan: &mut Plan) -> Result<()> {
    copy_plain_settings(&mut source, plan)?;
    translate_addresses(&mut source, plan)?;
    translate_handlers(&mut source, plan)?;
    translate_hooks(&mut source, plan)?;
    translate_logins(&mut source, plan)?;
    translate_signature_policy(&mut source, plan)?;
    let has_nri = is_on_unless_disabled(&mut source, &["crio", "nri", "enable_nri"])?;
    nri::translate(&mut source, &NRI_KEYS, has_nri, plan)?;

    // These differ even where the files say nothing.
    source.take("crio.runtime.default_capabilities");
    plan.remark(
        "crio.runtime.default_capabilities".into(),
        LessStrict,
        "Apps get containerd's 14 capabilities, whatever this says. CRI-O's default lacks \
         AUDIT_WRITE, MKNOD, NET_RAW, SETFCAP and SYS_CHROOT.",
    );
    plan.remark(
        "crio.runtime.default_sysctls".into(),
        LessStrict,
        "Any user in a pod can send pings, and listen on ports below 1024.",
    );
    plan.remark(
        "/etc/containers/registries.conf".into(),
        Lost,
        "It is not read. Put its mirrors in hosts.toml files. Short names mean docker.io.",
    );
    explain_rest(source, RULES, plan);
    Ok(())
}

fn copy_plain_settings(source: &mut Source, plan: &mut Plan) -> Result<()> {
    plan.copy::<String>(source, "crio.network.network_dir", "cni-conf-dir")?;
    plan.copy::<Vec<String>>(source, "crio.network.plugin_dirs", "cni-bin-dir")?;
    plan.copy::<Vec<String>>(source, "crio.runtime.cdi_spec_dirs", "cdi-spec-dir")?;
    plan.copy::<bool>(
        source,
        "crio.runtime.device_ownership_from_security_context",
        "device-ownership-from-security-context",
    )?;

    // Unless it is told otherwise, CRI-O labels containers wherever SELinux is active.
    let wants_labels = is_on_unless_disabled(source, &["crio", "runtime", "selinux"])?;
    if wants_labels && linux::selinux::is_active() {
        plan.set("selinux", true);
    }

    if let Some(level) = source.take("crio.runtime.log_level") {
        plan.set_log_level(&level)?;
    }
    if let Some(timeout) = source.take("crio.image.pull_progress_timeout") {
        plan.set_pull_stall(&timeout)?;
    }
    if let Some(limits) = source.take("crio.runtime.default_ulimits") {
        plan.set_ulimits(limits.parse()?, &limits)?;
    }
    Ok(())
}

/// Takes a switch that is on by default.
fn is_on_unless_disabled(source: &mut Source, key: &[&str]) -> Result<bool> {
    match source.take_even_if_empty(key) {
        Some(setting) => setting.parse(),
        None => Ok(true),
    }
}

fn translate_hooks(source: &mut Source, plan: &mut Plan) -> Result<()> {
    let mut dirs = Vec::new();
    if let Some(setting) = source.take_even_if_empty(&["crio", "runtime", "hooks_dir"]) {
        dirs = setting.parse::<Vec<String>>()?;
    } else if Path::new(DEFAULT_HOOKS_DIR).is_dir() {
        dirs.push(DEFAULT_HOOKS_DIR.into());
    }
    if dirs.is_empty() {
        return Ok(());
    }

    let name = String::from("crio.runtime.hooks_dir");
    match count_hook_files(&Vec::from_iter(dirs.iter().map(PathBuf::from))) {
        Ok(0) => {}
        Ok(_) => plan.remark(
            name,
            Lost,
            "A pod with hostUsers: false is refused if a hook applies to it.",
        ),
        // With such a file, no app could be created.
        Err(error) => {
            let explanation =
                format!("No hook will run. Set hooks-dir after mending this: {error:#}");
            plan.remark(name, LessStrict, &explanation);
            return Ok(());
        }
    }
    plan.set("hooks-dir", dirs);
    Ok(())
}

/// Carries over the node's logins, unless their file would fail every pull.
fn translate_logins(source: &mut Source, plan: &mut Plan) -> Result<()> {
    let Some(setting) = source.take("crio.image.global_auth_file") else {
        return Ok(());
    };
    let file: String = setting.parse()?;
    match read_node_logins(Path::new(&file)) {
        Ok(_) => plan.set("registry-auth-file", file),
        Err(error) => {
            let explanation = format!("It cannot be the registry-auth-file: {error:#}");
            plan.remark(setting.name(), Lost, &explanation);
        }
    }
    Ok(())
}

/// Carries over the signature policy, even one that cannot be read. Pulls must fail rather than go
/// unchecked.
fn translate_signature_policy(source: &mut Source, plan: &mut Plan) -> Result<()> {
    let name = "crio.image.signature_policy";
    let file = match source.take_value::<String>(name)? {
        Some(file) if !file.is_empty() => file,
        _ if Path::new(DEFAULT_POLICY).exists() => DEFAULT_POLICY.into(),
        _ => return Ok(()),
    };
    match SignaturePolicy::check_file(Path::new(&file)) {
        Ok(uncheckable) if uncheckable.is_empty() => {}
        Ok(uncheckable) => {
            let parts = Vec::from_iter(uncheckable).join(", ");
            let explanation = format!("Images for which {file} asks for {parts} are refused.");
            plan.remark(name.into(), Lost, &explanation);
        }
        Err(error) => {
            let explanation = format!("Pulls will fail until this is mended: {error:#}");
            plan.remark(name.into(), Lost, &explanation);
        }
    }
    plan.set("signature-policy", file);
    Ok(())
}

fn translate_addresses(source: &mut Source, plan: &mut Plan) -> Result<()> {
    let host = source.take_value::<String>("crio.api.stream_address")?;
    let port = source.take_value::<String>("crio.api.stream_port")?;
    let host = host.as_deref().unwrap_or("127.0.0.1");
    let port = port.as_deref().unwrap_or("0");
    if (host, port) != ("127.0.0.1", "0") {
        plan.set_address(
            "stream-address",
            host,
            port,
            "crio.api.stream_address".into(),
        );
    }

    if source.take_value("crio.metrics.enable_metrics")? == Some(true) {
        let host = source.take_value::<String>("crio.metrics.metrics_host")?;
        let port = source.take_value::<u16>("crio.metrics.metrics_port")?;
        let name = String::from("crio.metrics");
        plan.set_address(
            "metrics-address",
            host.as_deref().unwrap_or("127.0.0.1"),
            &port.unwrap_or(9090).to_string(),
            name.clone(),
        );
        source.take_under(&["crio", "metrics"]);
        plan.remark(name, Lost, "The metrics have other names, and no TLS.");
    }

    if source.take_value("crio.tracing.enable_tracing")? == Some(true) {
        let collector = source.take_value::<String>("crio.tracing.tracing_endpoint")?;
        plan.set(
            "tracing-endpoint",
            collector.as_deref().unwrap_or("127.0.0.1:4317"),
        );
        source.take_under(&["crio", "tracing"]);
        let explanation = "Only the calls that kubelet has sampled are traced.";
        plan.remark("crio.tracing".into(), Lost, explanation);
    }
    Ok(())
}

fn translate_handlers(source: &mut Source, plan: &mut Plan) -> Result<()> {
    let chosen = source.take("crio.runtime.default_runtime");
    let (names, default) = handlers::list(source.names_under(&RUNTIMES), BUILT_IN, chosen)?;
    let default_program = take_program(source, &default)?;

    let mut handlers = Vec::new();
    for name in &names {
        let inherits = source.take_at(&key(name, &["inherit_default_runtime"]));
        let mut program = take_program(source, name)?;
        if *name == default || inherits.is_some() {
            program = default_program.clone();
        }
        let handler = Handler {
            name: name.clone(),
            setting: key(name, &[]).join("."),
            program,
        };
        if !handler.is_plain() {
            // The handler's one remark stands for all of its settings.
            source.take_under(&key(name, &[]));
        }
        handlers.push(handler);
    }
    handlers::translate(&handlers, &default, plan);
    Ok(())
}

fn key<'a>(handler: &'a str, rest: &[&'a str]) -> Vec<&'a str> {
    [&RUNTIMES[..], &[handler], rest].concat()
}

/// Returns the OCI runtime that a handler runs, or else the handler's type.
fn take_program(source: &mut Source, handler: &str) -> Result<String> {
    let mut take_text = |name| -> Result<Option<String>> {
        let setting = source.take_at(&key(handler, &[name]));
        setting.map(|setting| setting.parse()).transpose()
    };
    let path = take_text("runtime_path")?;
    match take_text("runtime_type")?.as_deref() {
        // Without a path, CRI-O looks for a program of the handler's name.
        None | Some("oci" | "pod") => Ok(path.unwrap_or(handler.into())),
        Some(other) => Ok(other.into()),
    }
}
