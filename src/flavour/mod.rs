//! Flavours: the kinds of stage1 that a pod can ask for by its RuntimeClass's handler. `docs/stage1.md` has the contract.
//!
//! Manifests are read whenever they are needed, so a new one takes effect at once. The daemon knows a flavour by the
//! features that it declares, never by its name.

pub mod kvm;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use protocol::bail_with_code;
use protocol::error::{Code, ContextWithCode};
use serde::{Deserialize, Serialize};

use crate::support::{disk, text};

pub const DEFAULT: &str = "ns";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Feature {
    /// Apps run on the host's kernel, so its devices, security modules, capabilities and cgroups are theirs.
    HostKernel,
    /// A pod may ask for the host's network, PID and IPC namespaces.
    HostNamespaces,
    /// Without it, apps have a root of their own and all else of the host's.
    OwnNamespaces,
    UserNamespaces,
    MountPropagation,
    RecursiveReadOnly,
}

/// What a pod needs to know of its flavour for all of its life, whatever becomes of the manifest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FlavourInfo {
    pub name: String,
    pub features: BTreeSet<Feature>,
    pub mounts: BTreeMap<String, String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Manifest {
    /// Without one, our own stage1.
    pub executable: Option<PathBuf>,
    pub features: BTreeSet<Feature>,
    /// Paths of the host that every app sees read-only, by where it sees them.
    pub mounts: BTreeMap<String, String>,
    /// The stage1 gets them as JSON.
    pub options: toml::Table,
}

pub struct Flavour {
    pub traits: FlavourInfo,
    pub executable: Option<PathBuf>,
    pub options: String,
}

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
    pub fn has(&self, feature: Feature) -> bool {
        self.features.contains(&feature)
    }

    /// `what` was asked for, if `is_asked`.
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
    /// Why it cannot run here, as far as can be told without starting a pod.
    pub fn check(&self) -> Result<()> {
        for path in self
            .traits
            .mounts
            .values()
            .map(Path::new)
            .chain(self.executable.as_deref())
        {
            std::fs::metadata(path).with_context(|| format!("find {}", path.display()))?;
        }
        if self.executable.is_some() {
            Ok(())
        } else {
            stage1::builtin::check_options(&self.options)
        }
    }
}

impl Flavours {
    /// Each alias is `ALIAS=HANDLER`.
    pub fn new(dir: PathBuf, aliases: &[String]) -> Result<Self> {
        let mut flavours = Self {
            dir,
            aliases: [(String::new(), DEFAULT.into())].into(),
        };
        for text in aliases {
            let (alias, handler) = text.split_once('=').unwrap_or_default();
            ensure!(
                is_name(alias) && is_name(handler),
                "the handler alias {text:?} is not ALIAS=HANDLER"
            );
            let is_new = alias != DEFAULT
                && flavours
                    .aliases
                    .insert(alias.into(), handler.into())
                    .is_none();
            ensure!(is_new, "the handler alias {text} is a name that is taken");
        }
        Ok(flavours)
    }

    /// Of the flavours themselves, including those whose manifest is broken.
    pub fn names(&self) -> BTreeSet<String> {
        let manifests = disk::list(&self.dir).unwrap_or_default();
        let names = manifests
            .iter()
            .filter_map(|path| disk::name(path).strip_suffix(".toml"))
            .filter(|name| is_name(name));
        names.chain([DEFAULT]).map(String::from).collect()
    }

    /// Every name that a pod can ask for.
    pub fn handlers(&self) -> BTreeSet<String> {
        self.names()
            .into_iter()
            .chain(self.aliases.keys().cloned())
            .collect()
    }

    pub fn manifest_path(&self, name: &str) -> PathBuf {
        self.dir.join(format!("{name}.toml"))
    }

    pub fn find(&self, handler: &str) -> Result<Flavour> {
        let name = self.aliases.get(handler).map_or(handler, String::as_str);
        if name == DEFAULT {
            return Ok(Flavour {
                traits: FlavourInfo::default(),
                executable: None,
                options: String::new(),
            });
        }
        let path = self.manifest_path(name);
        if !is_name(name) || !path.exists() {
            bail_with_code!(InvalidArgument, "there is no runtime handler {name:?}");
        }
        let load = || -> Result<Flavour> {
            let text = text::read(&path)?;
            let Manifest {
                executable,
                features,
                mounts,
                options,
            } = text::parse_toml(&path, &text)?;
            executable
                .is_none()
                .then(|| kvm::check_options(&path, &text, &options))
                .transpose()?;
            ensure!(
                executable.as_ref().is_none_or(|path| path.is_absolute()),
                "its executable is not an absolute path"
            );
            Ok(Flavour {
                traits: FlavourInfo {
                    name: name.into(),
                    features,
                    mounts,
                },
                executable,
                options: serde_json::to_string(&options)?,
            })
        };
        load().context_with_code(Code::FailedPrecondition, || {
            format!("read the flavour {name}")
        })
    }
}

/// Kubernetes allows a handler no other characters.
pub fn is_name(text: &str) -> bool {
    !text.is_empty()
        && text
            .bytes()
            .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
}
