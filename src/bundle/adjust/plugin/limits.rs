//! Applies a plugin's changes to an app's limits.

use anyhow::Result;
use oci_spec::runtime::{LinuxIntelRdt, LinuxPids, Spec};
use protocol::oci;

use super::{devices, field};
use crate::bundle::Draft;
use crate::bundle::base::resources;
use crate::nri::{self, Plugin, api};

/// Changes the limits of the app's cgroup.
pub fn set(draft: &mut Draft<'_>, asked: &api::LinuxResources, plugin: &Plugin) -> Result<()> {
    nri::resources::refuse_unsupported(asked)?;
    let patch = nri::resources::to_patch(asked, plugin)?;
    draft.resources = draft.resources.patched(&patch);
    field("linux.resources", write_limits(draft, asked.pids))?;
    field(
        "linux.resources.devices",
        devices::add_rules(&mut draft.spec, &asked.devices),
    )?;

    // The name of a class is that of its group in resctrl. An empty one removes the class.
    let as_rdt = asked.rdt_class.as_ref().map(|class| api::LinuxRdt {
        remove: true,
        clos_id: Some(class.clone()).filter(|class| !class.value.is_empty()),
        ..Default::default()
    });
    field(
        "linux.resources.rdt_class",
        set_rdt(&mut draft.spec, &as_rdt),
    )
}

/// Writes the draft's limits to its spec, together with those that only a spec has.
fn write_limits(draft: &mut Draft<'_>, asked_pids: Option<api::LinuxPids>) -> Result<()> {
    let mut limits = draft.builder.limits(&draft.resources)?;
    if let Some(old) = oci::resources(&draft.spec) {
        limits.set_devices(old.devices().clone());
        limits.set_pids(*old.pids());
    }
    if let Some(api::LinuxPids { limit }) = asked_pids {
        let mut pids = LinuxPids::default();
        // As in runc, a limit of zero leaves room for the app's first process.
        pids.set_limit(if limit == 0 { 1 } else { limit });
        limits.set_pids(Some(pids).filter(|_| limit >= 0));
    }

    let linux = draft.spec.linux_mut().get_or_insert_default();
    linux.set_resources(Some(limits));
    Ok(())
}

/// Sets how readily the OOM killer takes the app.
pub fn set_oom_score(draft: &mut Draft<'_>, asked: Option<api::OptionalInt>) -> Result<()> {
    if let Some(score) = asked {
        draft.resources.oom_score_adj = score.value;
        let process = draft.spec.process_mut().get_or_insert_default();
        process.set_oom_score_adj(Some(resources::oom_score(&draft.resources)?));
    }
    Ok(())
}

/// Changes the app's share of the processors' caches and memory bandwidth.
pub fn set_rdt(spec: &mut Spec, asked: &Option<api::LinuxRdt>) -> Result<()> {
    let Some(asked) = asked else {
        return Ok(());
    };
    let linux = spec.linux_mut().get_or_insert_default();
    let mut rdt = match linux.intel_rdt() {
        Some(earlier) if !asked.remove => earlier.clone(),
        _ => LinuxIntelRdt::default(),
    };
    if let Some(name) = &asked.clos_id {
        rdt.set_clos_id(Some(name.value.clone()).filter(|name| !name.is_empty()));
    }
    if let Some(lines) = &asked.schemata {
        rdt.set_schemata(Some(lines.value.clone()));
    }
    if let Some(is_enabled) = asked.enable_monitoring {
        rdt.set_enable_monitoring(Some(is_enabled.value));
    }

    if rdt == LinuxIntelRdt::default() {
        linux.set_intel_rdt(None);
        return Ok(());
    }
    linux::resctrl::expect_mounted()?;
    linux.set_intel_rdt(Some(rdt));
    Ok(())
}
