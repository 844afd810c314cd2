//! Translates containerd's settings.

mod files;
mod registries;
mod rules;
mod runtimes;

use anyhow::Result;

pub use self::files::read;
use super::nri;
use super::plan::{Effect, Plan};
use super::rules::explain_rest;
use super::source::Source;

const DEFAULT_SOCKET: &str = "/run/containerd/containerd.sock";
/// k3s and RKE2 give this to containerd as a flag, so their files may not have it.
const RANCHER_SOCKET: &str = "/run/k3s/containerd/containerd.sock";
const DEFAULT_VERIFIERS: &str = "/opt/containerd/image-verifier/bin";
const NRI_PLUGIN: &str = "io.containerd.nri.v1.nri";
const NRI_KEYS: nri::Keys = nri::Keys {
    table: ["nri", "nri"],
    socket: "socket_path",
    plugin_dir: "plugin_path",
    request_timeout: "plugin_request_timeout",
    disable_connections: "disable_connections",
    enable_validator: "enable",
};

/// Adds the equivalents of containerd's settings to `plan`, and remarks on the rest.
pub fn translate(mut source: Source, plan: &mut Plan) -> Result<()> {
    copy_plain_settings(&mut source, plan)?;
    translate_addresses(&mut source, plan)?;
    runtimes::translate(&mut source, plan)?;
    registries::translate(&mut source, plan)?;
    let has_nri = take_nri_switch(&mut source)?;
    nri::translate(&mut source, &NRI_KEYS, has_nri, plan)?;
    remark_on_defaults(&mut source, plan)?;
    explain_rest(source, rules::RULES, plan);
    Ok(())
}

/// Returns whether containerd 1 can read the settings, and so may be what runs.
fn may_be_containerd_1(source: &Source) -> bool {
    source.version.is_some_and(|version| version <= 2)
}

/// Returns whether containerd serves NRI. There are two ways to turn that off.
fn take_nri_switch(source: &mut Source) -> Result<bool> {
    let mut is_listed = false;
    if let Some(setting) = source.take("disabled_plugins") {
        let disabled: Vec<String> = setting.parse()?;
        is_listed = disabled.iter().any(|name| name == NRI_PLUGIN);
        // The other plugins in the list still need a remark.
        if disabled != [NRI_PLUGIN] {
            source.settings.push(setting);
        }
    }
    Ok(source.take_value("nri.nri.disable")? != Some(true) && !is_listed)
}

/// Remarks on what differs even where the files say nothing.
fn remark_on_defaults(source: &mut Source, plan: &mut Plan) -> Result<()> {
    for (key, freedom) in [
        ("enable_unprivileged_ports", "listen on ports below 1024"),
        ("enable_unprivileged_icmp", "send pings"),
    ] {
        let is_set = source.settings.iter().any(|it| it.is_under(&["cri", key]));
        if may_be_containerd_1(source) && !is_set {
            let explanation =
                format!("Any user in a pod can {freedom}, as with containerd 2 but not 1.");
            plan.remark(key.into(), Effect::LessStrict, &explanation);
        }
    }

    let verifiers = source.take_value::<String>("image-verifier.bindir.bin_dir")?;
    let verifiers = verifiers.unwrap_or(DEFAULT_VERIFIERS.into());
    if std::fs::read_dir(&verifiers).is_ok_and(|mut programs| programs.next().is_some()) {
        let explanation = "These programs no longer check an image before it is pulled.";
        plan.remark(verifiers, Effect::LessStrict, explanation);
    }
    Ok(())
}

fn copy_plain_settings(source: &mut Source, plan: &mut Plan) -> Result<()> {
    plan.copy::<String>(source, "cri.cni.conf_dir", "cni-conf-dir")?;
    if let Some(dir) = source.take_value::<String>("cri.cni.bin_dir")? {
        plan.set("cni-bin-dir", vec![dir]);
    }
    plan.copy::<Vec<String>>(source, "cri.cni.bin_dirs", "cni-bin-dir")?;
    plan.copy::<Vec<String>>(source, "cri.cdi_spec_dirs", "cdi-spec-dir")?;
    plan.copy::<bool>(source, "cri.enable_selinux", "selinux")?;
    plan.copy::<bool>(
        source,
        "cri.device_ownership_from_security_context",
        "device-ownership-from-security-context",
    )?;

    if let Some(level) = source.take("debug.level") {
        plan.set_log_level(&level)?;
    }
    // A value that is containerd's default was not the operator's choice.
    if let Some(timeout) = source.take("cri.image_pull_progress_timeout")
        && timeout.value.as_str() != Some("5m0s")
    {
        plan.set_pull_stall(&timeout)?;
    }
    Ok(())
}

fn translate_socket(source: &mut Source, plan: &mut Plan) -> Result<()> {
    let mut files = source.files.iter();
    let mut socket = String::from(DEFAULT_SOCKET);
    if files.any(|file| file.starts_with("/var/lib/rancher")) {
        socket = RANCHER_SOCKET.into();
    }
    let old_setting = source.take("grpc.address");
    if let Some(setting) = source.take("server.grpc.address").or(old_setting) {
        socket = setting.parse()?;
    }

    if socket.trim_start_matches("/var") != DEFAULT_SOCKET {
        let explanation = "Nothing is served at this socket. Point its clients at nacelle's.";
        plan.remark(socket.clone(), Effect::Lost, explanation);
    }
    plan.containerd_socket = Some(socket.into());
    Ok(())
}

fn translate_addresses(source: &mut Source, plan: &mut Plan) -> Result<()> {
    translate_socket(source, plan)?;

    let host = source.take_value::<String>("cri.stream_server_address")?;
    let port = source.take_value::<String>("cri.stream_server_port")?;
    let address = (
        host.as_deref().unwrap_or("127.0.0.1"),
        port.as_deref().unwrap_or("0"),
    );
    if address != ("127.0.0.1", "0") {
        let name = "stream_server_address".into();
        plan.set_address("stream-address", address.0, address.1, name);
    }

    let old_metrics = source.take("metrics.address");
    if let Some(metrics) = source.take("server.metrics.address").or(old_metrics) {
        let address: String = metrics.parse()?;
        let (host, port) = address.rsplit_once(':').unwrap_or_default();
        plan.set_address("metrics-address", host, port, metrics.name());
        plan.remark(
            metrics.name(),
            Effect::Lost,
            "The metrics are at /metrics, and have other names.",
        );
    }
    Ok(())
}
