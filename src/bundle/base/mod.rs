//! The first stage of building a bundle, which translates a request and an image into a spec.

pub mod apparmor;
pub mod capabilities;
pub mod cgroup;
pub mod devices;
mod environment;
pub mod mounts;
pub mod namespaces;
mod real_time;
pub mod resources;
mod shared_paths;
mod tmpfs;
pub mod ulimits;
pub mod user;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use oci_spec::runtime::{
    Linux, LinuxBuilder, LinuxPidsBuilder, Mount, Process, ProcessBuilder, RootBuilder, Spec,
    SpecBuilder, UserBuilder,
};
use protocol::bundle::ROOTFS;
use protocol::{Source, bail_with_code};

use self::capabilities::{AvailableCapabilities, GrantedCapabilities};
use super::{Builder, Identity, Quirk, Request, seccomp};

/// The version of the OCI runtime specification that has every field which a spec may use.
const OCI_VERSION: &str = "1.3.0";

/// What a stage1 must know about some entries of the base spec, and OCI has no field for.
#[derive(Clone)]
pub struct Extras {
    /// The exact bytes of the variables that are not UTF-8.
    pub raw_env: Vec<Vec<u8>>,
    /// The entry for `HOME`, if neither the image nor the request has set it.
    pub default_home_entry: Option<String>,
    /// The mount sources that the stage1 provides, by their paths in the spec.
    pub sources: BTreeMap<String, Source>,
    /// The mounts that the request has not asked for.
    pub implied_mounts: Vec<Mount>,
    /// The spec's seccomp profile, which has been compiled already.
    pub seccomp: Option<Arc<seccomp::Compiled>>,
}

/// Returns the app's spec as it is before any adjuster has changed it.
pub fn build(builder: &Builder, request: &Request<'_>) -> Result<(Spec, Extras)> {
    let Request {
        app, pod, image, ..
    } = *request;
    let security = &app.security;
    if security.privileged && !pod.privileged && !app.pod_is_privileged {
        bail_with_code!(InvalidArgument, "a privileged app needs a privileged pod");
    }

    cgroup::check(request)?;

    let identity = user::resolve(security, &image.run.user, &*image.accounts()?)?;
    let capabilities = grant_capabilities(builder, request)?;
    let environment =
        environment::build(app, &image.run, &pod.effective_hostname(), &identity.home)?;
    let mounts = mounts::build(request, builder.is_rootless)?;

    let mut process = process_section(builder, request, identity, &capabilities)?;
    process.set_env(Some(environment.text));
    real_time::apply(builder.policy.max_real_time_priority, request, &mut process)?;
    let mut linux = linux_section(builder, request)?;
    let seccomp = if security.privileged {
        None
    } else {
        builder
            .seccomp
            .filter(&security.seccomp, &capabilities.bounding)?
    };
    if let Some(compiled) = &seccomp {
        linux.set_seccomp(Some(compiled.profile.clone()));
    }
    if request.uses_host_kernel() {
        set_labels(builder, request, &mut process, &mut linux)?;
    }

    let root = RootBuilder::default()
        .path(root_path(request))
        .readonly(security.readonly_root)
        .build()?;
    let mut spec = SpecBuilder::default()
        .version(OCI_VERSION)
        .annotations(annotations(request))
        .root(root)
        .process(process)
        .mounts(mounts.list)
        .linux(linux)
        .build()?;
    spec.set_hostname(hostname(request));

    let extras = Extras {
        raw_env: environment.raw,
        default_home_entry: environment.default_home_entry,
        sources: mounts.sources,
        implied_mounts: mounts.implied,
        seccomp,
    };
    Ok((spec, extras))
}

/// Returns the mount point of the app's root.
pub fn root_path(request: &Request<'_>) -> PathBuf {
    request.bundle.join(ROOTFS)
}

/// Returns the pod's hostname. A pod in the host's UTS namespace has none, because in a spec that
/// would ask to rename the host.
pub fn hostname(request: &Request<'_>) -> Option<String> {
    if request.pod.has_own_network() {
        Some(request.pod.effective_hostname())
    } else {
        None
    }
}

/// Returns the app's cgroup, relative to each hierarchy.
pub fn cgroups_path(request: &Request<'_>) -> PathBuf {
    request.cgroup.into()
}

/// Chooses the app's capabilities, and warns of each name that stands for none.
fn grant_capabilities(builder: &Builder, request: &Request<'_>) -> Result<GrantedCapabilities> {
    let available = if request.uses_host_kernel() {
        &builder.capabilities
    } else {
        &AvailableCapabilities::all()
    };
    let ignore_prefixed_drops = builder.policy.has(Quirk::IgnorePrefixedDrops);
    let granted = available.grant(&request.app.security, ignore_prefixed_drops)?;

    for name in &granted.unknown {
        request.warn(&format!(
            "there is no capability {name:?}, so it is ignored; names have no CAP_ in front"
        ));
    }
    Ok(granted)
}

fn process_section(
    builder: &Builder,
    request: &Request<'_>,
    identity: Identity,
    capabilities: &GrantedCapabilities,
) -> Result<Process> {
    let Request { app, image, .. } = request;
    let user = UserBuilder::default()
        .uid(identity.uid)
        .gid(identity.gid)
        .additional_gids(identity.groups);
    let process = ProcessBuilder::default()
        .args(environment::command(app, &image.run)?)
        .cwd(environment::working_directory(app, &image.run))
        .terminal(app.terminal)
        .user(user.build()?)
        .capabilities(capabilities.to_oci()?)
        .no_new_privileges(app.security.no_new_privileges)
        .oom_score_adj(resources::oom_score(&app.resources)?)
        .rlimits(ulimits::for_app(&builder.policy.ulimits, request)?)
        .build()?;
    Ok(process)
}

fn linux_section(builder: &Builder, request: &Request<'_>) -> Result<Linux> {
    let app = request.app;
    let (devices, device_rules) = devices::build(app, request.uses_host_kernel(), &builder.policy)?;
    let mut resources = builder.limits(&app.resources)?;
    resources.set_devices(Some(device_rules));
    if let Some(limit) = app.pids_limit {
        resources.set_pids(Some(LinuxPidsBuilder::default().limit(limit).build()?));
    }

    let mut masked_paths = Vec::new();
    let mut readonly_paths = Vec::new();
    if !app.security.privileged {
        masked_paths = absolute_paths(&app.security.masked_paths);
        readonly_paths = absolute_paths(&app.security.readonly_paths);
    }

    let mut linux = LinuxBuilder::default()
        .namespaces(namespaces::build(request))
        .cgroups_path(cgroups_path(request))
        .resources(resources)
        .devices(devices)
        .masked_paths(masked_paths)
        .readonly_paths(readonly_paths)
        .build()?;
    linux.set_rootfs_propagation(mounts::root_propagation(app));
    Ok(linux)
}

/// Returns paths in the app in the absolute form that a spec needs. An empty one names nothing.
fn absolute_paths(requested: &[String]) -> Vec<String> {
    let mut paths = Vec::new();
    for path in requested {
        if path.starts_with('/') {
            paths.push(path.clone());
        } else if !path.is_empty() {
            paths.push(format!("/{path}"));
        }
    }
    paths
}

/// Sets the app's SELinux labels and its AppArmor profile.
fn set_labels(
    builder: &Builder,
    request: &Request<'_>,
    process: &mut Process,
    linux: &mut Linux,
) -> Result<()> {
    let security = &request.app.security;
    let level = request.pod_selinux_level;
    if let Some(contexts) = builder.selinux.contexts_for(security, level)? {
        process.set_selinux_label(contexts.process);
        linux.set_mount_label(Some(contexts.files));
    }
    process.set_apparmor_profile(builder.apparmor.profile_for(security)?);
    Ok(())
}

/// Returns the annotations by which hooks identify an app, under containerd's keys. Neither a pod
/// nor an image can add to them.
fn annotations(request: &Request<'_>) -> HashMap<String, String> {
    let Request { app, pod, .. } = request;
    let annotations = [
        ("container-type", "container"),
        ("container-name", &app.name.name),
        ("image-name", &app.image.as_written),
        ("sandbox-id", request.pod_id),
        ("sandbox-name", &pod.name.name),
        ("sandbox-namespace", &pod.name.namespace),
        ("sandbox-uid", &pod.name.uid),
    ];
    annotations
        .map(|(key, value)| (format!("io.kubernetes.cri.{key}"), value.to_owned()))
        .into()
}
