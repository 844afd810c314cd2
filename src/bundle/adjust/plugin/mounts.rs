//! Applies a plugin's changes to an app's mounts.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use linux::mounts::Options;
use oci_spec::runtime::Mount;
use protocol::error::{Code, ContextWithCode};
use protocol::oci::is_bind;
use rustix::mount::MountPropagationFlags;

use super::cdi;
use crate::bundle::base::mounts::{clean, mount};
use crate::bundle::{Draft, Request};
use crate::flavour::Feature;
use crate::nri::{Plugin, api, removed_key};

/// Removes the mounts that `changes` marks, and then adds its others. Each replaces any mount that
/// has the same destination.
pub fn set(draft: &mut Draft<'_>, changes: &[api::Mount], plugin: &Plugin) -> Result<()> {
    if changes.is_empty() {
        return Ok(());
    }
    let mounts = draft.spec.mounts_mut().get_or_insert_default();
    for path in changes
        .iter()
        .filter_map(|asked| removed_key(&asked.destination))
    {
        mounts.retain(|mount| *mount.destination() != clean(path));
    }

    let mut mounts_for_host = false;
    for asked in changes
        .iter()
        .filter(|asked| removed_key(&asked.destination).is_none())
    {
        let mount = to_mount(asked, &draft.request)
            .with_context(|| format!("mount {:.200}", asked.destination))?;
        mounts_for_host |= Options::of(&mount).propagation == MountPropagationFlags::SHARED;
        mounts.retain(|earlier| earlier.destination() != mount.destination());
        if is_bind(&mount) {
            draft
                .plugins_mounts
                .push((plugin.to_string(), mount.clone()));
        }
        mounts.push(mount);
    }
    cdi::mounts::sort(mounts);

    if mounts_for_host {
        let linux = draft.spec.linux_mut().get_or_insert_default();
        linux.set_rootfs_propagation(Some("rshared".into()));
    }
    Ok(())
}

/// Fails if the source of a bind mount that a plugin has added is missing. It would be made as an
/// empty directory, as for a volume.
pub fn expect_sources(draft: &Draft<'_>) -> Result<()> {
    let mounts = draft.spec.mounts().as_deref().unwrap_or_default();
    for (plugin, mount) in &draft.plugins_mounts {
        if let Some(source) = mount.source()
            && mounts.contains(mount)
        {
            std::fs::metadata(source).context_with_code(Code::InvalidArgument, || {
                let (destination, source) = (mount.destination().display(), source.display());
                format!("{plugin}: mounts: mount {destination:.200}: find {source:.200}")
            })?;
        }
    }
    Ok(())
}

fn to_mount(asked: &api::Mount, request: &Request<'_>) -> Result<Mount> {
    let destination = clean(&asked.destination);
    ensure!(destination != Path::new("/"), "it has no destination");
    let options: Vec<_> = asked.options.iter().map(String::as_str).collect();
    let mount = mount(destination, &asked.r#type, &asked.source, &options);

    if is_bind(&mount) {
        ensure!(asked.source.starts_with('/'), "its source is not absolute");
    } else {
        ensure!(!asked.r#type.is_empty(), "it has no type");
    }

    let propagation = Options::of(&mount).propagation;
    request.flavour.require(
        Feature::MountPropagation,
        propagation != MountPropagationFlags::PRIVATE,
        "mount propagation",
    )?;
    ensure!(
        propagation != MountPropagationFlags::SHARED || request.pod.namespaces.users.is_none(),
        "nothing propagates out of a user namespace"
    );
    Ok(mount)
}
