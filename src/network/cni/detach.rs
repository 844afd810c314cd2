//! Taking a pod off its network.
//!
//! DEL goes to the plugins that got ADD, with the input that they got then, since those are the ones that hold something
//! for the pod. Today's configuration matters only when that fails: a plugin may have been reconfigured or uninstalled.

use anyhow::{Context, Result};
use serde_json::Value;

use super::config::{NetworkList, Plugin};
use super::plugin::{self, Complaint, Invocation};
use super::result::AddResult;
use super::version::Version;
use super::{Attachment, Cni, leases};
use crate::network::namespace;
use crate::support::{blocking, text};

/// One pod's DEL.
struct Removal<'a> {
    cni: &'a Cni,
    attachment: &'a Attachment,
    invocation: Invocation<'a>,
    has_namespace: bool,
}

impl Cni {
    /// Every plugin gets its turn, even after one has failed. If ADD never succeeded, failures are only logged: a
    /// plugin that cannot add often cannot delete either, and the pod could then never be removed.
    pub async fn detach(&self, attachment: &Attachment) -> Result<()> {
        let network = &attachment.network;
        let pin = Some(attachment.namespace()).filter(|pin| namespace::exists(pin));
        let has_namespace = pin.is_some();
        if attachment.result.is_none() || !has_namespace {
            let network = network.clone();
            blocking(move || leases::release_unowned(&network))
                .await
                .unwrap_or_else(|error| warn(&error));
        }
        let invocation = self.for_pod("DEL", attachment, &pin.unwrap_or_default(), super::TIMEOUT);
        let removal = Removal {
            cni: self,
            attachment,
            invocation,
            has_namespace,
        };
        let mut outcome = Ok(());
        for plugin in network.plugins.iter().rev() {
            outcome = outcome.and(removal.delete_recorded(plugin).await);
        }
        match outcome {
            Err(error) if attachment.result.is_none() => warn(&error.context("undo a failed ADD")),
            outcome => outcome.with_context(|| format!("leave the network {}", network.name))?,
        }
        Ok(())
    }
}

impl Removal<'_> {
    async fn delete_recorded(&self, plugin: &Plugin) -> Result<()> {
        let recorded = &self.attachment.network;
        let Err(error) = self.delete(recorded, plugin).await else {
            return Ok(());
        };
        if self.attachment.result.is_none() {
            return Err(error);
        }
        let program = plugin.program();
        let today = self.cni.list_in_place_of(recorded).ok();
        let todays_plugin = today.as_ref().and_then(|today| today.find(&program));

        let is_uninstalled = match (&today, todays_plugin) {
            // Its program may be missing for a moment, during an upgrade.
            (Some(_), Some(_)) => false,
            (Some(_), None) => true,
            (None, _) => plugin::find(&self.cni.bin_dirs, plugin).is_err(),
        };
        if is_uninstalled {
            warn(&error.context(format!(
                "pod {}: skip the plugin {program}, which is no longer in use",
                self.pod()
            )));
            return Ok(());
        }
        match today.as_ref().zip(todays_plugin) {
            Some((today, todays_plugin))
                if self.input(today, todays_plugin) != self.input(recorded, plugin) =>
            {
                warn(&error.context(format!(
                    "pod {}: try again with today's configuration",
                    self.pod()
                )));
                self.delete(today, todays_plugin).await
            }
            _ => Err(error),
        }
    }

    async fn delete(&self, network: &NetworkList, plugin: &Plugin) -> Result<()> {
        let input_file = self.cni.input_file(self.attachment);
        match self
            .invocation
            .run(&self.input(network, plugin), Some(&input_file))
            .await
        {
            Err(error) if self.means_already_deleted(&error) => {
                warn(&error.context(format!("pod {}: nothing is left to delete", self.pod())));
                Ok(())
            }
            outcome => outcome.map(drop),
        }
    }

    fn input(&self, network: &NetworkList, plugin: &Plugin) -> Plugin {
        network.input_for(
            plugin,
            &self.attachment.capability_args,
            self.previous_result(network).as_ref(),
        )
    }

    /// What ADD returned, in the version of the network. DEL can do without a result that cannot be read.
    fn previous_result(&self, network: &NetworkList) -> Option<Value> {
        let recorded = self
            .attachment
            .result
            .as_ref()
            .filter(|_| network.is_at_least(Version::RESULT_FOR_DEL))?;
        Some(
            AddResult::from_record(recorded)
                .ok()?
                .to_version(&network.cni_version),
        )
    }

    /// The specification wants DEL to succeed if there is nothing to delete. Some plugins fail instead, and go-cni has
    /// always forgiven these words.
    fn means_already_deleted(&self, error: &anyhow::Error) -> bool {
        let Some(complaint) = error.downcast_ref::<Complaint>() else {
            return false;
        };
        complaint.mentions("not found")
            || (!self.has_namespace && complaint.mentions("no such file or directory"))
    }

    fn pod(&self) -> &str {
        &self.attachment.pod_id
    }
}

fn warn(error: &anyhow::Error) {
    tracing::warn!("{}", text::printable(&format!("{error:#}")));
}
