//! The network's configuration: the first file of the directory, by name.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::support::{disk, text};

pub type Plugin = Map<String, Value>;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NetworkList {
    #[serde(default)]
    cni_version: String,
    pub name: String,
    #[serde(default)]
    pub plugins: Vec<Plugin>,
}

impl NetworkList {
    /// A first file that is broken is an error. Falling back on the second would put pods on the wrong network.
    pub fn load(dir: &Path) -> Result<Self> {
        let is_config = |path: &std::path::PathBuf| {
            path.extension().is_some_and(|it| it == "conflist" || it == "conf" || it == "json")
        };
        let path = disk::list(dir)?.into_iter().find(is_config);
        let path = path.with_context(|| format!("there is no CNI configuration in {}", dir.display()))?;
        Self::from_file(text::read_json(&path)?).with_context(|| format!("read {}", path.display()))
    }

    fn from_file(file: Plugin) -> Result<Self> {
        let mut list: Self = serde_json::from_value(file.clone().into())?;
        if !file.contains_key("plugins") {
            list.plugins = vec![file];
        }
        ensure!(!list.plugins.is_empty(), "it lists no plugin");
        Ok(list)
    }

    pub fn is_at_least(&self, version: (u32, u32)) -> bool {
        let mut numbers = self.cni_version.split('.').map(|number| number.parse().unwrap_or(0));
        (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= version
    }

    /// What the plugin reads on its standard input.
    pub fn input_for(&self, plugin: &Plugin, capability_args: &Map<String, Value>, previous: Option<&Value>) -> Plugin {
        let mut input = plugin.clone();
        input.insert("name".into(), self.name.clone().into());
        input.insert("cniVersion".into(), self.cni_version.clone().into());
        input.extend(previous.map(|result| ("prevResult".into(), result.clone())));
        let mut granted = capability_args.clone();
        granted.retain(|name, _| has_capability(plugin, name));
        if !granted.is_empty() {
            input.insert("runtimeConfig".into(), granted.into());
        }
        input
    }
}

pub fn has_capability(plugin: &Plugin, name: &str) -> bool {
    plugin.get("capabilities").is_some_and(|capabilities| capabilities[name] == true)
}
