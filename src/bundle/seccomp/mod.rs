//! Compiles each seccomp profile once, and keeps the result. An app's spec has the profile, but a
//! stage1 loads the compiled bytes, so it needs no libseccomp.

mod architectures;
mod compile;
mod default;
mod describe;
mod dialect;
mod profile;
mod shrink;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
pub use compile::Filter;
pub use dialect::Dialect;
use oci_spec::runtime::{Capabilities, LinuxSeccomp};
use parking_lot::Mutex;
use protocol::error::{Code, ContextWithCode};

use crate::request::Profile;
use crate::support::go;

/// The cache is emptied at this size, which is far more than a node has profiles and sets of
/// capabilities.
const MAX_CACHED: usize = 256;

/// A profile in the form that a spec has, and the filter that it compiles to.
pub struct Compiled {
    pub profile: LinuxSeccomp,
    pub filter: Filter,
}

impl Compiled {
    /// Compiles a profile in the OCI form. `file` names it in warnings.
    fn new(profile: &profile::Profile, file: &str) -> Result<Self> {
        Ok(Self {
            filter: compile::compile(profile, file)?,
            profile: describe::describe(profile)?,
        })
    }
}

/// A local profile's path and content.
#[derive(PartialEq, Eq, Hash)]
struct File {
    path: String,
    content: Vec<u8>,
}

/// All that a filter depends on.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    /// The local profile, or `None` for the default one.
    file: Option<File>,
    /// The app's capabilities, sorted. A profile's rules may depend on them.
    capabilities: Vec<String>,
}

/// The filters that have been compiled so far.
pub struct Cache {
    dialect: Dialect,
    filters: Mutex<HashMap<Key, Option<Arc<Compiled>>>>,
}

impl Cache {
    /// Returns an empty cache, which reads local profiles in `dialect`.
    pub fn new(dialect: Dialect) -> Self {
        Self {
            dialect,
            filters: Mutex::default(),
        }
    }

    /// Returns an app's filter, if it gets one. A local profile is read each time, so an edit
    /// applies to the next app.
    pub fn filter(
        &self,
        profile: &Profile,
        capabilities: &Capabilities,
    ) -> Result<Option<Arc<Compiled>>> {
        match profile {
            Profile::Unconfined => Ok(None),
            Profile::Default => self.get_or_compile(None, capabilities),
            Profile::Local(path) => self
                .local_filter(path, capabilities)
                .context_with_code(Code::InvalidArgument, || {
                    format!("load the seccomp profile {path}")
                }),
        }
    }

    /// Compiles a profile that an adjuster has put in a spec. The result is not kept.
    pub fn compile_adjusted(&self, profile: &LinuxSeccomp) -> Result<Filter> {
        const NAME: &str = "linux.seccomp";
        let profile = go::Reader::new(NAME).json_value(profile)?;

        // The lock is needed because libseccomp has global state.
        let _lock = self.filters.lock();
        compile::compile(&profile, NAME)
            .context_with_code(Code::InvalidArgument, || format!("compile {NAME}"))
    }

    fn local_filter(
        &self,
        path: &str,
        capabilities: &Capabilities,
    ) -> Result<Option<Arc<Compiled>>> {
        anyhow::ensure!(path.starts_with('/'), "its path is not absolute");
        let file = File {
            path: path.to_owned(),
            content: std::fs::read(path)?,
        };
        self.get_or_compile(Some(file), capabilities)
    }

    fn get_or_compile(
        &self,
        file: Option<File>,
        capabilities: &Capabilities,
    ) -> Result<Option<Arc<Compiled>>> {
        let mut names: Vec<_> = capabilities
            .iter()
            .map(|capability| format!("CAP_{capability}"))
            .collect();
        names.sort();
        let key = Key {
            file,
            capabilities: names,
        };

        // The lock is held while compiling, because libseccomp has global state. It also makes a
        // burst of apps compile their filter only once.
        let mut cache = self.filters.lock();
        if let Some(filter) = cache.get(&key) {
            return Ok(filter.clone());
        }

        let filter = match &key.file {
            Some(file) => self.compile_file(file, &key.capabilities)?,
            None => {
                let profile = default::profile(&key.capabilities);
                Some(Compiled::new(&profile, "the default profile")?)
            }
        };
        let filter = filter.map(Arc::new);

        if cache.len() == MAX_CACHED {
            cache.clear();
        }
        cache.insert(key, filter.clone());
        Ok(filter)
    }

    /// Compiles a local profile. An empty profile gives no filter.
    fn compile_file(&self, file: &File, capabilities: &[String]) -> Result<Option<Compiled>> {
        let File { path, content } = file;
        let reader = go::Reader::new(path).warn_of_unknown_keys();
        let mut profile: profile::Profile = reader.json(content)?;

        if profile.default_action.is_empty() && profile.syscalls.is_empty() {
            if let Some(key) = reader.unknown_keys().first() {
                anyhow::bail!(
                    "it has neither defaultAction nor syscalls, and the key {key:?} is unknown"
                );
            }
            // runc takes an empty profile to mean that no filter is wanted.
            go::warn_once(&format!(
                "{path}: it has neither defaultAction nor syscalls, so its apps get no filter"
            ));
            return Ok(None);
        }

        dialect::reduce(&mut profile, self.dialect, capabilities, path);
        Compiled::new(&profile, path).map(Some)
    }
}
