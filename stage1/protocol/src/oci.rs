//! Reads an OCI runtime spec, in which nearly every field is optional.

use std::path::Path;

use anyhow::{Context, Result};
use oci_spec::runtime::{
    Linux, LinuxDevice, LinuxDeviceCgroup, LinuxNamespace, LinuxNamespaceType, LinuxResources,
    Process, Spec,
};

use crate::{App, bundle};

/// Reads the spec from the app's bundle.
pub fn load(app: &App) -> Result<Spec> {
    let path = Path::new(&app.bundle).join(bundle::CONFIG);
    read_spec(&path).with_context(|| format!("read {}", path.display()))
}

fn read_spec(path: &Path) -> Result<Spec> {
    let content = std::fs::read(path)?;
    Ok(serde_json::from_slice(&content)?)
}

/// Returns the app's process. Fails if the spec has none.
pub fn process(spec: &Spec) -> Result<&Process> {
    spec.process()
        .as_ref()
        .context("the app's spec has no process")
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
