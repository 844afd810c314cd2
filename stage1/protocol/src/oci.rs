//! Reads an OCI runtime spec, in which nearly every field is optional.

use std::path::Path;

use anyhow::{Context, Result};
use oci_spec::runtime::{
    Linux, LinuxDevice, LinuxDeviceCgroup, LinuxNamespace, LinuxNamespaceType, LinuxResources,
    Mount, Process, Spec,
};

use crate::{App, bundle, source, spec_parser};

/// Reads the spec from the app's bundle, but leaves out `linux.seccomp`. The filter to load is
/// [`App::seccomp`].
pub fn load(app: &App) -> Result<Spec> {
    read_spec(app, spec_parser::parse)
}

/// Reads only what an exec needs of the spec: `process`, and `namespaces`, `intelRdt` and
/// `memoryPolicy` of `linux`.
pub fn load_for_exec(app: &App) -> Result<Spec> {
    read_spec(app, spec_parser::parse_for_exec)
}

fn read_spec(app: &App, parse: fn(&[u8]) -> serde_json::Result<Spec>) -> Result<Spec> {
    let path = Path::new(&app.bundle).join(bundle::CONFIG);
    let action = || format!("read {}", path.display());
    let content = std::fs::read(&path).with_context(action)?;
    parse(&content).with_context(action)
}

/// Returns the app's process. Fails if the spec has none.
pub fn process(spec: &Spec) -> Result<&Process> {
    spec.process()
        .as_ref()
        .context("the app's spec has no process")
}

/// Returns the app's mounts, in the order in which they are made.
pub fn mounts(spec: &Spec) -> &[Mount] {
    spec.mounts().as_deref().unwrap_or_default()
}

/// Returns whether the mount's type or its options make it a bind mount.
pub fn is_bind(mount: &Mount) -> bool {
    let mut options = mount.options().iter().flatten();
    mount.typ().as_deref() == Some("bind") || options.any(|word| word == "bind" || word == "rbind")
}

/// Returns what the stage1 must provide as the mount's source. There is nothing for a mount whose
/// source is simply opened on the host.
pub fn described_source<'a>(app: &'a App, mount: &Mount) -> Option<&'a source::Kind> {
    let path = mount.source().as_deref()?.to_str()?;
    app.sources.get(path)?.kind.as_ref()
}

/// Returns the SELinux label for the app's mounts.
pub fn mount_label(spec: &Spec) -> Option<&str> {
    spec.linux().as_ref()?.mount_label().as_deref()
}

/// Returns true if the app's root has shared propagation. The daemon asks for that when the app has
/// a bidirectional volume.
pub fn has_shared_root(spec: &Spec) -> bool {
    spec.linux()
        .as_ref()
        .is_some_and(|linux| linux.rootfs_propagation().as_deref() == Some("rshared"))
}

/// Returns the app's cgroup settings.
pub fn resources(spec: &Spec) -> Option<&LinuxResources> {
    spec.linux().as_ref()?.resources().as_ref()
}

/// Returns the cgroup rules that allow or deny access to devices.
pub fn device_rules(spec: &Spec) -> &[LinuxDeviceCgroup] {
    resources(spec)
        .and_then(|resources| resources.devices().as_deref())
        .unwrap_or_default()
}

/// Returns the device nodes that the app gets.
pub fn devices(spec: &Spec) -> &[LinuxDevice] {
    list(spec, Linux::devices)
}

/// Returns a list from the spec's `linux` section. An absent list is returned as empty.
pub fn list<T>(spec: &Spec, field: fn(&Linux) -> &Option<Vec<T>>) -> &[T] {
    spec.linux()
        .as_ref()
        .and_then(|linux| field(linux).as_deref())
        .unwrap_or_default()
}

fn namespace(spec: &Spec, kind: LinuxNamespaceType) -> Option<&LinuxNamespace> {
    list(spec, Linux::namespaces)
        .iter()
        .find(|namespace| namespace.typ() == kind)
}

/// Returns true if the app gets a new namespace of this kind.
pub fn makes(spec: &Spec, kind: LinuxNamespaceType) -> bool {
    namespace(spec, kind).is_some_and(|namespace| namespace.path().is_none())
}

/// Returns true if the app joins an existing namespace of this kind.
pub fn joins(spec: &Spec, kind: LinuxNamespaceType) -> bool {
    namespace(spec, kind).is_some_and(|namespace| namespace.path().is_some())
}

/// Returns true if the app stays in the host's namespace of this kind.
pub fn shares_with_host(spec: &Spec, kind: LinuxNamespaceType) -> bool {
    namespace(spec, kind).is_none()
}
