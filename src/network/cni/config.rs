//! Loads the network's configuration by libcni's rules, from the directory's first file by name.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::version::Version;
use crate::support::{disk, go};

/// One plugin's entry in a list. All but a few keys are the plugin's own concern.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Plugin(pub Map<String, Value>);

/// The keys of an entry that a runtime reads.
#[derive(Default, Deserialize)]
struct PluginKeys {
    #[serde(rename = "type")]
    program: String,
    capabilities: Value,
}

/// The keys that make a file with one plugin into a list.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SinglePluginKeys {
    name: String,
    cni_version: String,
}

/// A network's configuration, with its plugins in the order of ADD. A pod's record keeps it in this
/// form too.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NetworkList {
    #[serde(default)]
    pub cni_version: String,
    pub name: String,
    #[serde(default)]
    pub plugins: Vec<Plugin>,
}

impl Plugin {
    /// Returns the name of the plugin's program, or an empty string if the entry has none.
    pub fn program(&self) -> String {
        self.keys().unwrap_or_default().program
    }

    /// Returns whether the entry declares this capability as true.
    pub fn has_capability(&self, name: &str) -> bool {
        self.keys()
            .is_ok_and(|keys| keys.capabilities[name] == true)
    }

    fn keys(&self) -> Result<PluginKeys> {
        go::Reader::new("a plugin's entry").json_value(&self.0)
    }

    fn check(&self) -> Result<()> {
        ensure!(!self.keys()?.program.is_empty(), "a plugin has no type");
        Ok(())
    }
}

impl NetworkList {
    /// Loads the first configuration file in `dir`. It is an error if that file is broken, because
    /// falling back on the second would put pods on the wrong network.
    pub fn load(dir: &Path) -> Result<Self> {
        let paths = files_in(dir, &[".conflist", ".conf", ".json"])?;
        let Some(path) = paths.first() else {
            bail!("there is no CNI configuration in {}", dir.display());
        };
        let file = read_object(path)?;
        Self::from_file(file, ends_with(path, ".conflist"), dir)
            .with_context(|| format!("read {}", path.display()))
    }

    /// Reads a file that is either a list or a single plugin. A file whose name has the wrong
    /// ending for its content is accepted too, although libcni would refuse it.
    fn from_file(file: Map<String, Value>, is_named_as_list: bool, dir: &Path) -> Result<Self> {
        let whole = Plugin(file);
        let has_type = !whole.program().is_empty();
        if has_type && !is_named_as_list {
            return Self::of_single(whole);
        }

        let list = Self::of_list(&whole.0, dir)?;
        if !list.plugins.is_empty() {
            return Ok(list);
        }
        ensure!(has_type, "it lists no plugin");
        Self::of_single(whole)
    }

    fn of_single(plugin: Plugin) -> Result<Self> {
        let SinglePluginKeys { name, cni_version } =
            go::Reader::new("the plugin's entry").json_value(&plugin.0)?;
        ensure!(!name.is_empty(), "the network has no name");
        Ok(Self {
            cni_version,
            name,
            plugins: vec![plugin],
        })
    }

    /// Reads a list. Unlike the keys of a plugin's entry, its own keys match only in their exact
    /// case.
    fn of_list(file: &Map<String, Value>, dir: &Path) -> Result<Self> {
        let name: Option<String> = value_of(file, "name")?;
        let name = name.context("the network has no name")?;
        let entries: Vec<Map<String, Value>> = value_of(file, "plugins")?;
        let mut plugins: Vec<_> = entries.into_iter().map(Plugin).collect();
        for plugin in &plugins {
            plugin.check()?;
        }

        // Add-ons put their plugins in a directory that is named after the network.
        let own_dir = dir.join(name.trim_start_matches('/'));
        if !is_set(file, "loadOnlyInlinedPlugins")? && !name.is_empty() && !own_dir.is_file() {
            for path in files_in(&own_dir, &[".conf"])? {
                let plugin = Plugin(read_object(&path)?);
                plugin
                    .check()
                    .with_context(|| format!("read {}", path.display()))?;
                plugins.push(plugin);
            }
        }

        Ok(Self {
            cni_version: choose_version(file)?,
            name,
            plugins,
        })
    }

    /// Returns whether the network uses this version or a later one. A malformed version never
    /// does.
    pub fn is_at_least(&self, version: Version) -> bool {
        Version::parse(&self.cni_version).is_ok_and(|ours| ours >= version)
    }

    /// Returns the first plugin that runs this program.
    pub fn find(&self, program: &str) -> Option<&Plugin> {
        self.plugins
            .iter()
            .find(|plugin| plugin.program() == program)
    }

    /// Returns what the plugin is to read on its standard input. `previous` becomes `prevResult`.
    pub fn input_for(
        &self,
        plugin: &Plugin,
        capability_args: &Map<String, Value>,
        previous: Option<&Value>,
    ) -> Plugin {
        let mut input = plugin.0.clone();
        input.insert("name".into(), self.name.clone().into());
        input.insert("cniVersion".into(), self.cni_version.clone().into());
        if let Some(result) = previous {
            input.insert("prevResult".into(), result.clone());
        }

        let mut granted = capability_args.clone();
        granted.retain(|name, _| plugin.has_capability(name));
        if !granted.is_empty() {
            input.insert("runtimeConfig".into(), granted.into());
        }
        Plugin(input)
    }
}

/// Returns the highest version that the list offers and that we know. If there is none, this
/// returns whatever `cniVersion` says.
fn choose_version(file: &Map<String, Value>) -> Result<String> {
    let single: String = value_of(file, "cniVersion")?;
    let mut offered: Vec<String> = value_of(file, "cniVersions")?;
    if offered.is_empty() {
        return Ok(single);
    }
    if !single.is_empty() {
        offered.push(single.clone());
    }

    let mut known = Vec::new();
    for text in offered {
        let version = Version::parse(&text).context("choose among its cniVersions")?;
        if version <= Version::NEWEST {
            known.push((version, text));
        }
    }
    match known.into_iter().max() {
        Some((_, highest)) => Ok(highest),
        None => Ok(single),
    }
}

fn value_of<T: DeserializeOwned>(file: &Map<String, Value>, key: &str) -> Result<T> {
    go::Reader::new(format!("the key {key}")).json_value(&file.get(key))
}

/// Reads a boolean key, which may also be written as a string.
fn is_set(file: &Map<String, Value>, key: &str) -> Result<bool> {
    match file.get(key) {
        None | Some(Value::Null) => Ok(false),
        Some(Value::Bool(value)) => Ok(*value),
        Some(Value::String(text)) if text.eq_ignore_ascii_case("true") => Ok(true),
        Some(Value::String(text)) if text.eq_ignore_ascii_case("false") => Ok(false),
        Some(_) => bail!("the key {key} must be true or false"),
    }
}

/// Returns the files in `dir` that have one of these endings, in the order of their names.
fn files_in(dir: &Path, endings: &[&str]) -> Result<Vec<PathBuf>> {
    let mut paths = disk::list(dir)?;
    paths.retain(|path| endings.iter().any(|ending| ends_with(path, ending)) && !path.is_dir());
    Ok(paths)
}

fn ends_with(path: &Path, ending: &str) -> bool {
    path.as_os_str().as_bytes().ends_with(ending.as_bytes())
}

fn read_object(path: &Path) -> Result<Map<String, Value>> {
    let mut object: Map<String, Value> = go::json_file(path)?;
    object.values_mut().for_each(respell_whole_numbers);
    Ok(object)
}

/// Rewrites numbers such as `1500.0` and `15e2` as `1500`. libcni does so too, and a plugin accepts
/// no other spelling for an integer.
fn respell_whole_numbers(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(respell_whole_numbers),
        Value::Object(entries) => entries.values_mut().for_each(respell_whole_numbers),
        Value::Number(number) if number.is_f64() => {
            let whole = number
                .as_f64()
                .and_then(|float| float.to_string().parse::<i64>().ok());
            if let Some(whole) = whole {
                *number = whole.into();
            }
        }
        _ => {}
    }
}
