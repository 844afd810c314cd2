//! Flavours, the kinds of stage1 that a pod can ask for by its RuntimeClass's handler.
//! `docs/stage1.md` has the contract.
//!
//! Manifests are read whenever they are needed, so a new one takes effect at once. The daemon knows
//! a flavour by the features that it declares, never by its name.

pub mod kvm;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use protocol::bail_with_code;
use protocol::error::{Code, ContextWithCode};
use serde::{Deserialize, Serialize};

use crate::support::{disk, text};

/// The name of the built-in flavour, which needs no manifest.
pub const DEFAULT: &str = "ns";

/// Something that a flavour declares that it supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Feature {
    /// Apps run on the host's kernel, so they use its devices, security modules, capabilities and
    /// cgroups.
    HostKernel,
    /// A pod may ask for the host's network, PID and IPC namespaces.
    HostNamespaces,
    /// Apps get namespaces of their own. Without this feature, they have their own root and share
    /// all else with the host.
    OwnNamespaces,
    /// A pod may ask for a user namespace.
    UserNamespaces,
    /// A volume may ask for mount propagation.
    MountPropagation,
    /// A volume may be read-only together with the mounts below it.
    RecursiveReadOnly,
}

/// What a pod keeps of its flavour for its whole life, even if the manifest changes or goes.
#[derive(Clone, Debug)]
pub struct FlavourInfo {
    pub name: String,
    pub features: BTreeSet<Feature>,
    /// The manifest's `mounts`.
    pub mounts: BTreeMap<String, String>,
}

/// The content of a flavour's `NAME.toml`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Manifest {
    /// The stage1 program. Without one, nacelle's own is used.
    pub executable: Option<PathBuf>,
    pub features: BTreeSet<Feature>,
    /// Host paths that every app sees read-only, keyed by their paths in the app.
    pub mounts: BTreeMap<String, String>,
    /// Settings for the stage1, which gets them as JSON.
    pub options: toml::Table,
}

/// A flavour whose manifest has been read, with all that is needed to start its stage1.
pub struct Flavour {
    pub info: FlavourInfo,
    /// The stage1 program. Without one, nacelle's own is used.
    pub executable: Option<PathBuf>,
    /// The manifest's options as JSON. It is empty for the default flavour.
    pub options: String,
}

/// The directory of manifests, and the aliases of handlers.
pub struct Flavours {
    dir: PathBuf,
    aliases: BTreeMap<String, String>,
}

impl Default for FlavourInfo {
    fn default() -> Self {
        use Feature::*;
        let features = [
            HostKernel,
            HostNamespaces,
            OwnNamespaces,
            UserNamespaces,
            MountPropagation,
            RecursiveReadOnly,
        ];
        Self {
            name: DEFAULT.into(),
            features: features.into(),
            mounts: BTreeMap::new(),
        }
    }
}

impl FlavourInfo {
    /// Returns whether the flavour declares `feature`.
    pub fn has(&self, feature: Feature) -> bool {
        self.features.contains(&feature)
    }

    /// Fails if `is_asked` is true and the flavour lacks `feature`. `what` describes the request in
    /// the error.
    pub fn require(&self, feature: Feature, is_asked: bool, what: &str) -> Result<()> {
        if is_asked && !self.has(feature) {
            bail_with_code!(
                InvalidArgument,
                "the flavour {} cannot give it {what}",
                self.name
            );
        }
        Ok(())
    }
}

impl Flavour {
    /// Checks that the flavour can run here, as far as that can be told without starting a pod.
    pub fn check(&self) -> Result<()> {
        let mount_sources = self.info.mounts.values().map(Path::new);
        for path in mount_sources.chain(self.executable.as_deref()) {
            std::fs::metadata(path).with_context(|| format!("find {}", path.display()))?;
        }
        if self.executable.is_none() {
            stage1::builtin::check_options(&self.options)?;
        }
        Ok(())
    }

    /// Returns how much longer than usual the stage1 may take to set a pod up.
    pub fn boot_timeout(&self) -> Duration {
        stage1::builtin::boot_timeout(&self.options)
    }

    /// Starts the outside programs of a built-in engine, such as QEMU, with a pod's arguments.
    pub fn try_programs(&self) -> Result<()> {
        if self.executable.is_none() {
            stage1::builtin::try_programs(&self.options)?;
        }
        Ok(())
    }
}

impl Flavours {
    /// Returns the flavours whose manifests are in `dir`. Each alias is `ALIAS=HANDLER`.
    pub fn new(dir: PathBuf, aliases: &[String]) -> Result<Self> {
        // A pod that names no handler gets the default flavour.
        let mut handlers = BTreeMap::from([(String::new(), DEFAULT.to_owned())]);
        for text in aliases {
            let (alias, handler) = text.split_once('=').unwrap_or_default();
            ensure!(
                is_name(alias) && is_name(handler),
                "the handler alias {text:?} is not ALIAS=HANDLER"
            );
            ensure!(
                alias != DEFAULT && !handlers.contains_key(alias),
                "the handler alias {text} is a name that is taken"
            );
            handlers.insert(alias.into(), handler.into());
        }
        Ok(Self {
            dir,
            aliases: handlers,
        })
    }

    /// Returns the flavours' names, without aliases. A flavour whose manifest is broken is
    /// included.
    pub fn names(&self) -> BTreeSet<String> {
        let manifests = disk::list(&self.dir).unwrap_or_default();
        let names = manifests
            .iter()
            .filter_map(|path| disk::name(path).strip_suffix(".toml"))
            .filter(|name| is_name(name));
        names.chain([DEFAULT]).map(String::from).collect()
    }

    /// Returns every name that a pod can ask for, including aliases.
    pub fn handlers(&self) -> BTreeSet<String> {
        self.names()
            .into_iter()
            .chain(self.aliases.keys().cloned())
            .collect()
    }

    /// Returns where the manifest of `name` belongs, whether or not it exists.
    pub fn manifest_path(&self, name: &str) -> PathBuf {
        self.dir.join(format!("{name}.toml"))
    }

    /// Returns the flavour that a handler or an alias stands for, reading its manifest afresh.
    pub fn find(&self, handler: &str) -> Result<Flavour> {
        let name = self.aliases.get(handler).map_or(handler, String::as_str);
        if name == DEFAULT {
            return Ok(Flavour {
                info: FlavourInfo::default(),
                executable: None,
                options: String::new(),
            });
        }

        let path = self.manifest_path(name);
        if !is_name(name) || !path.exists() {
            bail_with_code!(InvalidArgument, "there is no runtime handler {name:?}");
        }
        load(name, &path).context_with_code(Code::FailedPrecondition, || {
            format!("read the flavour {name}")
        })
    }
}

fn load(name: &str, path: &Path) -> Result<Flavour> {
    let text = text::read(path)?;
    let manifest: Manifest = text::parse_toml(path, &text)?;
    match &manifest.executable {
        Some(executable) => ensure!(
            executable.is_absolute(),
            "its executable is not an absolute path"
        ),
        None => kvm::check_options(path, &text, &manifest.options)?,
    }

    Ok(Flavour {
        info: FlavourInfo {
            name: name.into(),
            features: manifest.features,
            mounts: manifest.mounts,
        },
        executable: manifest.executable,
        options: serde_json::to_string(&manifest.options)?,
    })
}

/// Returns whether `text` is lower-case letters, digits and dashes. Kubernetes allows no other
/// characters in a handler.
pub fn is_name(text: &str) -> bool {
    !text.is_empty()
        && text
            .bytes()
            .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
}
