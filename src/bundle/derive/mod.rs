//! The last stage of building a bundle, which derives the start message and the reported identity
//! from the final spec.

mod disks;
mod needs;
mod settings;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use oci_spec::runtime::{LinuxNamespaceType, Mount, Process, Spec};
use protocol::{App, Source, oci};

use super::base::{Extras, cgroup, user};
use super::seccomp::{Compiled, Filter};
use super::{Builder, Identity, Quirk, Request, layer_names, sysctl};
use crate::support::disk;

/// Returns the message that tells a stage1 to start the app. Of `extras`, it has only what the
/// adjusters have left in the spec.
pub fn start_message(
    builder: &Builder,
    request: &Request<'_>,
    spec: &Spec,
    extras: Extras,
) -> Result<App> {
    let Request { app, pod, .. } = *request;
    let policy = &builder.policy;
    let process = oci::process(spec)?;

    let mut start = App {
        id: request.id.into(),
        bundle: disk::to_text(request.bundle),
        layer_store: disk::to_text(request.layer_store),
        layers: layer_names(request.image),
        sources: remaining_sources(spec, extras.sources),
        implied_mounts: remaining_destinations(spec, &extras.implied_mounts),
        remounts_volumes: policy.has(Quirk::RemountReadOnlyVolumes),
        raw_env: remaining_raw_env(process, extras.raw_env),
        finds_home: extras
            .default_home_entry
            .is_some_and(|entry| has_env_entry(process, &entry)),
        terminal: process.terminal() == Some(true),
        has_hooks: spec.hooks().is_some(),
        emulate_mknod: policy.emulate_mknod && oci::joins(spec, LinuxNamespaceType::User),
        log: settings::log(pod, app, policy.log_limits)?,
        stdin: app.stdin,
        stdin_once: app.stdin_once,
        stop_signal: settings::stop_signal(request),
        grace_seconds: settings::grace_seconds(app),
        pid_target: settings::pid_target(app),
        delegates_cgroup: cgroup::is_delegated(request),
        sysctls: sysctl::for_app(spec, pod)?,
        ..App::default()
    };
    // A guest has cgroups and device numbers of its own.
    if request.uses_host_kernel() {
        start.cgroup = request.cgroup.into();
    } else {
        start.disks = disks::list(app, spec)?;
    }
    if let Some(filter) = seccomp_filter(builder, spec, extras.seccomp.as_deref())? {
        start.seccomp = filter.program;
        start.seccomp_flags = filter.flags;
    }
    start.needs = needs::list(spec, &start);
    Ok(start)
}

/// Returns the user and the groups that the spec gives the app.
pub fn identity(request: &Request<'_>, spec: &Spec) -> Result<Identity> {
    let user = oci::process(spec)?.user();
    let groups: BTreeSet<u32> = user.additional_gids().iter().flatten().copied().collect();
    Ok(Identity {
        uid: user.uid(),
        gid: user.gid(),
        groups: groups.into_iter().collect(),
        home: user::home_of(user.uid(), &*request.image.accounts()?),
    })
}

/// Returns the filter for the spec's seccomp profile. It is that of the base spec, unless an
/// adjuster has changed the profile.
fn seccomp_filter(
    builder: &Builder,
    spec: &Spec,
    of_base_spec: Option<&Compiled>,
) -> Result<Option<Filter>> {
    let Some(linux) = spec.linux() else {
        return Ok(None);
    };
    let Some(profile) = linux.seccomp() else {
        return Ok(None);
    };
    let filter = match of_base_spec {
        Some(compiled) if compiled.profile == *profile => compiled.filter.clone(),
        _ => builder.seccomp.compile_adjusted(profile)?,
    };
    Ok(Some(filter))
}

/// Returns the entries that are not UTF-8, and whose readable copies are still in the spec. A
/// stage1 lets each replace its namesake, which would undo an adjuster's change.
fn remaining_raw_env(process: &Process, mut entries: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
    entries.retain(|entry| has_env_entry(process, &String::from_utf8_lossy(entry)));
    entries
}

fn has_env_entry(process: &Process, wanted: &str) -> bool {
    process.env().iter().flatten().any(|entry| entry == wanted)
}

/// Returns the sources that a mount of the spec uses.
fn remaining_sources(
    spec: &Spec,
    mut sources: BTreeMap<String, Source>,
) -> BTreeMap<String, Source> {
    sources.retain(|path, _| {
        let mut mounts = oci::mounts(spec).iter();
        mounts.any(|mount| mount.source().as_deref() == Some(path.as_ref()))
    });
    sources
}

/// Returns the destinations of those of `mounts` that no other mount has replaced.
fn remaining_destinations(spec: &Spec, mounts: &[Mount]) -> Vec<String> {
    let mut destinations = Vec::new();
    for mount in mounts {
        let remains = oci::mounts(spec).iter().any(|other| {
            other.destination() == mount.destination() && other.source() == mount.source()
        });
        if remains {
            destinations.push(disk::to_text(mount.destination()));
        }
    }
    destinations
}
