//! Starts a network's plugins without a pod, to find out whether they would work for one.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::config::{NetworkList, Plugin};
use super::version::Version;
use super::{Cni, TIMEOUT};
use crate::support::go;

/// A plugin's answer to VERSION.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Versions {
    supported_versions: Vec<String>,
}

impl Cni {
    /// Tries the plugins of the network that kubelet's pods use, and returns their names.
    pub async fn try_node_plugins(&self) -> Result<BTreeSet<String>> {
        self.try_plugins(false).await
    }

    /// Tries the plugins of the network that `nacelle run` uses, and returns their names.
    pub async fn try_cli_plugins(&self) -> Result<BTreeSet<String>> {
        self.try_plugins(true).await
    }

    /// Asks each of a network's plugins whether it knows the version of the configuration.
    async fn try_plugins(&self, for_cli: bool) -> Result<BTreeSet<String>> {
        let network = self.load_network(for_cli)?;
        let mut names = BTreeSet::new();
        for plugin in with_address_plugins(&network) {
            self.check_version(&network, &plugin).await?;
            names.insert(plugin.program());
        }
        Ok(names)
    }

    async fn check_version(&self, network: &NetworkList, plugin: &Plugin) -> Result<()> {
        let input = network.input_for(plugin, &Map::new(), None);
        let answer = self
            .invocation("VERSION", TIMEOUT)
            .run(&input, None)
            .await?;
        let known = go::json::<Versions>("a plugin's versions", &answer)?.supported_versions;

        let wanted = Version::parse(&network.cni_version)?;
        ensure!(
            known
                .iter()
                .any(|text| Version::parse(text).ok() == Some(wanted)),
            "the network {} has version {}, and the CNI plugin {} knows only {}",
            network.name,
            network.cni_version,
            plugin.program(),
            known.join(", ")
        );
        Ok(())
    }
}

/// Returns the network's plugins, and the IPAM plugins that those start in turn.
fn with_address_plugins(network: &NetworkList) -> Vec<Plugin> {
    let mut plugins = network.plugins.clone();
    for plugin in &network.plugins {
        if let Some(Value::Object(settings)) = plugin.0.get("ipam") {
            let address_plugin = Plugin(settings.clone());
            if !address_plugin.program().is_empty() {
                plugins.push(address_plugin);
            }
        }
    }
    plugins
}
