//! Reading an OCI runtime spec, where nearly everything is optional.

use std::path::Path;

use anyhow::{Context, Result};
use oci_spec::runtime::{
    Linux, LinuxDevice, LinuxDeviceCgroup, LinuxNamespace, LinuxNamespaceType, LinuxResources,
    Process, Spec,
};

use crate::{App, bundle};

pub fn load(app: &App) -> Result<Spec> {
    let path = Path::new(&app.bundle).join(bundle::CONFIG);
    let parse = || Ok::<_, anyhow::Error>(serde_json::from_slice(&std::fs::read(&path)?)?);
    parse().with_context(|| format!("read {}", path.display()))
}

pub fn process(spec: &Spec) -> Result<&Process> {
    spec.process()
        .as_ref()
        .context("the app's spec has no process")
}

pub fn mount_label(spec: &Spec) -> Option<&str> {
    spec.linux().as_ref()?.mount_label().as_deref()
}

/// The daemon asks for one when an app has a bidirectional volume.
pub fn has_shared_root(spec: &Spec) -> bool {
    spec.linux()
        .as_ref()
        .is_some_and(|linux| linux.rootfs_propagation().as_deref() == Some("rshared"))
}

pub fn resources(spec: &Spec) -> Option<&LinuxResources> {
    spec.linux().as_ref()?.resources().as_ref()
}

pub fn device_rules(spec: &Spec) -> &[LinuxDeviceCgroup] {
    resources(spec)
        .and_then(|resources| resources.devices().as_deref())
        .unwrap_or_default()
}

pub fn devices(spec: &Spec) -> &[LinuxDevice] {
    list(spec, Linux::devices)
}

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

/// Whether the app gets a new namespace of this kind.
pub fn makes(spec: &Spec, kind: LinuxNamespaceType) -> bool {
    namespace(spec, kind).is_some_and(|namespace| namespace.path().is_none())
}

/// Whether the app joins one that exists.
pub fn joins(spec: &Spec, kind: LinuxNamespaceType) -> bool {
    namespace(spec, kind).is_some_and(|namespace| namespace.path().is_some())
}
