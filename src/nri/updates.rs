//! Gathers the changes to existing apps' limits that plugins ask for during one event.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::{Owners, Plugin, api, resources};
use crate::request::Resources;
use crate::support::go::warn_once;

/// The updates of all plugins so far.
#[derive(Default)]
pub struct Updates {
    pub owners: Owners,
    /// The updates by the IDs of their apps.
    pub by_app: BTreeMap<String, Update>,
    /// The updates as the plugins have sent them.
    pub as_sent: Vec<api::ContainerUpdate>,
}

/// All that the plugins change in one app.
#[derive(Default)]
pub struct Update {
    pub patch: Resources,
    /// Whether any of the plugins minds if the update fails.
    pub must_succeed: bool,
    /// The names of the plugins.
    pub sources: Vec<String>,
}

impl Updates {
    /// Adds a plugin's updates. One that is invalid, or conflicts with another plugin's, is an
    /// error, unless it says that its failure is to be ignored.
    pub fn add(&mut self, plugin: &Plugin, updates: Vec<api::ContainerUpdate>) -> Result<()> {
        for update in updates {
            match self.add_one(plugin, &update) {
                Ok(()) => self.as_sent.push(update),
                Err(_) if update.ignore_failure => {}
                Err(error) => {
                    let action = format!("{plugin}: update app {:.64}", update.container_id);
                    return Err(error).context(action);
                }
            }
        }
        Ok(())
    }

    fn add_one(&mut self, plugin: &Plugin, update: &api::ContainerUpdate) -> Result<()> {
        let Some(api::LinuxContainerUpdate {
            resources: Some(asked),
        }) = &update.linux
        else {
            return Ok(());
        };
        let patch = resources::to_patch(asked, plugin)?;
        // containerd ignores these in an update, so plugins send them.
        if asked.pids.is_some()
            || asked.rdt_class.is_some()
            || !asked.devices.is_empty()
            || resources::refuse_unsupported(asked).is_err()
        {
            warn_once(&format!(
                "{plugin} updates pids, devices, a class or a real-time budget, which is ignored"
            ));
        }

        // The claims are tried on a copy, so that an update that is ignored owns nothing.
        let app_id = &update.container_id;
        let mut claims = Owners::default();
        if let Some(fields) = self.owners.0.owners.get(app_id) {
            claims.0.owners.insert(app_id.clone(), fields.clone());
        }
        claims.claim_resources(app_id, &plugin.full_name(), asked)?;
        self.owners.0.owners.extend(claims.0.owners);

        let merged = self.by_app.entry(app_id.clone()).or_default();
        merged.patch = merged.patch.patched(&patch);
        merged.must_succeed |= !update.ignore_failure;
        merged.sources.push(plugin.full_name());
        Ok(())
    }
}

/// Warns that evictions are ignored. NRI's own library does not pass them on either.
pub fn warn_of_evictions(plugin: &Plugin, evictions: &[api::ContainerEviction]) {
    if !evictions.is_empty() {
        warn_once(&format!("{plugin} asks to evict apps, which is ignored"));
    }
}
