//! Checks the fields that follow from the app's pod and its ID.
//!
//! A stage1 takes these settings from the pod, and not from the spec. So the fields are true only
//! while no adjuster has changed them.

use anyhow::{Context, Result};
use oci_spec::runtime::{Linux, Root, Spec};
use protocol::{bail_with_code, oci};

use crate::bundle::Request;
use crate::bundle::base::{self, namespaces};

/// Fails, and names the field, if the spec disagrees with what the app will get from its pod.
pub fn check(spec: &Spec, request: &Request<'_>) -> Result<()> {
    let root_path = spec.root().as_ref().map(Root::path);
    expect("root.path", root_path == Some(&base::root_path(request)))?;
    expect("hostname", *spec.hostname() == base::hostname(request))?;

    let linux = spec.linux().as_ref();
    let linux = linux.context("its spec has no linux section")?;
    expect(
        "linux.cgroupsPath",
        *linux.cgroups_path() == Some(base::cgroups_path(request)),
    )?;
    check_namespaces(spec, request)
}

fn check_namespaces(spec: &Spec, request: &Request<'_>) -> Result<()> {
    let mut list = namespaces::build(request);
    let mut uid_mappings = Vec::new();
    let mut gid_mappings = Vec::new();
    if let Some(users) = request.pod.namespaces.users {
        list.push(namespaces::user(request));
        uid_mappings = namespaces::id_mappings(users.uids)?;
        gid_mappings = namespaces::id_mappings(users.gids)?;
    }

    expect(
        "linux.namespaces",
        oci::list(spec, Linux::namespaces) == list,
    )?;
    expect(
        "linux.uidMappings",
        oci::list(spec, Linux::uid_mappings) == uid_mappings,
    )?;
    expect(
        "linux.gidMappings",
        oci::list(spec, Linux::gid_mappings) == gid_mappings,
    )
}

fn expect(field: &str, is_unchanged: bool) -> Result<()> {
    if !is_unchanged {
        bail_with_code!(
            Unimplemented,
            "its spec changes {field}, which only its pod can decide"
        );
    }
    Ok(())
}
