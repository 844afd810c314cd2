//! Takes a pod off its network.
//!
//! DEL goes to the plugins that got ADD, with the input that they got then, because those are the
//! ones that hold something for the pod. The current configuration matters only when that fails,
//! since a plugin may have been reconfigured or uninstalled.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::Value;

use super::config::{NetworkList, Plugin};
use super::plugin::{Invocation, PluginError};
use super::result::AddResult;
use super::version::Version;
use super::{Attachment, Cni, leases};
use crate::network::namespace;
use crate::support::{blocking, disk, text};

/// The state of one pod's DEL, across all of its plugins.
struct Removal<'a> {
    cni: &'a Cni,
    attachment: &'a Attachment,
    invocation: Invocation<'a>,
    has_namespace: bool,
}

impl Cni {
    /// Runs DEL for a pod. Every plugin is run, even after one has failed.
    ///
    /// If ADD never succeeded, a plugin's failure is only logged. A plugin that cannot add often cannot
    /// delete either, and the pod could then never be removed.
    pub async fn detach(&self, attachment: &Attachment) -> Result<()> {
        let network = &attachment.network;
        let pin = attachment.namespace();
        let has_namespace = namespace::exists(&pin);
        let add_succeeded = attachment.result.is_some();

        if !add_succeeded || !has_namespace {
            let network = network.clone();
            if let Err(error) = blocking(move || leases::release_unowned(&network)).await {
                warn(&error);
            }
        }

        let pin = if has_namespace { pin } else { PathBuf::new() };
        let removal = Removal {
            cni: self,
            attachment,
            invocation: self.invocation_for_pod("DEL", attachment, &pin, super::TIMEOUT),
            has_namespace,
        };
        match removal.delete_all().await {
            Err(error) if !add_succeeded && !disk::may_pass(&error) => {
                warn(&error.context("undo a failed ADD"));
                Ok(())
            }
            outcome => outcome.with_context(|| format!("leave the network {}", network.name)),
        }
    }
}

impl Removal<'_> {
    /// Runs DEL for every recorded plugin, in reverse order, and returns the first error.
    async fn delete_all(&self) -> Result<()> {
        let mut outcome = Ok(());
        for plugin in self.attachment.network.plugins.iter().rev() {
            let deleted = self.delete_recorded(plugin).await;
            if outcome.is_ok() {
                outcome = deleted;
            }
        }
        outcome
    }

    /// Runs DEL for one plugin as it was recorded. If that fails, a plugin that is no longer in use
    /// is skipped, and one that has been reconfigured is tried with its current configuration.
    async fn delete_recorded(&self, plugin: &Plugin) -> Result<()> {
        let recorded = &self.attachment.network;
        let Err(error) = self.delete(recorded, plugin).await else {
            return Ok(());
        };
        if self.attachment.result.is_none() {
            return Err(error);
        }

        let program = plugin.program();
        let current = match self.cni.current_network_for(recorded).await {
            Ok(current) => Some(current),
            Err(cause) if disk::may_pass(&cause) => {
                warn(&cause);
                return Err(error);
            }
            Err(_absent_or_invalid) => None,
        };
        let is_uninstalled = match &current {
            // Only the list counts, since a program may be missing for a moment during an upgrade.
            Some(current) => current.find(&program).is_none(),
            None => self.invocation.find(plugin).await.is_err(),
        };
        if is_uninstalled {
            warn(&error.context(format!(
                "pod {}: skip the plugin {program}, which is no longer in use",
                self.pod_id()
            )));
            return Ok(());
        }

        if let Some(current) = &current
            && let Some(current_plugin) = current.find(&program)
            && self.input(current, current_plugin) != self.input(recorded, plugin)
        {
            warn(&error.context(format!(
                "pod {}: try again with the current configuration",
                self.pod_id()
            )));
            return self.delete(current, current_plugin).await;
        }
        Err(error)
    }

    async fn delete(&self, network: &NetworkList, plugin: &Plugin) -> Result<()> {
        let input_file = self.cni.input_file(self.attachment);
        let input = self.input(network, plugin);
        match self.invocation.run(&input, Some(&input_file)).await {
            Ok(_) => Ok(()),
            Err(error) if self.means_already_deleted(&error) => {
                warn(&error.context(format!("pod {}: nothing is left to delete", self.pod_id())));
                Ok(())
            }
            Err(error) => Err(error),
        }
    }

    fn input(&self, network: &NetworkList, plugin: &Plugin) -> Plugin {
        let previous = self.previous_result(network);
        network.input_for(plugin, &self.attachment.capability_args, previous.as_ref())
    }

    /// Returns what ADD returned, converted to the network's version. A result that cannot be read
    /// is left out, because DEL can do without it.
    fn previous_result(&self, network: &NetworkList) -> Option<Value> {
        let recorded = self.attachment.result.as_ref()?;
        if !network.is_at_least(Version::RESULT_FOR_DEL) {
            return None;
        }
        let result = AddResult::from_record(recorded).ok()?;
        Some(result.to_version(&network.cni_version))
    }

    /// Returns whether a plugin failed only because there was nothing to delete. The specification
    /// wants DEL to succeed then, but some plugins fail, and go-cni has always forgiven these
    /// words.
    fn means_already_deleted(&self, error: &anyhow::Error) -> bool {
        let Some(plugin_error) = error.downcast_ref::<PluginError>() else {
            return false;
        };
        plugin_error.mentions("not found")
            || (!self.has_namespace && plugin_error.mentions("no such file or directory"))
    }

    fn pod_id(&self) -> &str {
        &self.attachment.pod_id
    }
}

fn warn(error: &anyhow::Error) {
    tracing::warn!("{}", text::printable(&format!("{error:#}")));
}
