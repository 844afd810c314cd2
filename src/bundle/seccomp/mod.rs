//! Seccomp profiles, compiled once. A stage1 only ever sees the resulting bytes.

mod architectures;
mod compile;
mod default;
mod dialect;
mod profile;
mod shrink;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
pub use compile::Filter;
pub use dialect::Dialect;
use oci_spec::runtime::Capabilities;
use parking_lot::Mutex;
use protocol::error::{Code, ContextWithCode};

use crate::request::Profile;
use crate::support::go;

/// Far more than a node has profiles and sets of capabilities.
const MAX_CACHED: usize = 256;

/// A local profile's path and content.
#[derive(PartialEq, Eq, Hash)]
struct File {
    path: String,
    content: Vec<u8>,
}

/// The profile, or none for the default, and the app's capabilities, on which rules may depend.
type Key = (Option<File>, Vec<String>);

pub struct Cache {
    dialect: Dialect,
    filters: Mutex<HashMap<Key, Option<Arc<Filter>>>>,
}

impl Cache {
    pub fn new(dialect: Dialect) -> Self {
        Self {
            dialect,
            filters: Mutex::default(),
        }
    }

    /// A local profile is read each time, so an edit applies to the next app.
    pub fn filter(
        &self,
        profile: &Profile,
        capabilities: &Capabilities,
    ) -> Result<Option<Arc<Filter>>> {
        match profile {
            Profile::Unconfined => Ok(None),
            Profile::Default => self.compiled(None, capabilities),
            Profile::Local(path) => {
                let load = || {
                    anyhow::ensure!(path.starts_with('/'), "its path is not absolute");
                    self.compiled(
                        Some(File {
                            path: path.clone(),
                            content: std::fs::read(path)?,
                        }),
                        capabilities,
                    )
                };
                load().context_with_code(Code::InvalidArgument, || {
                    format!("load the seccomp profile {path}")
                })
            }
        }
    }

    fn compiled(
        &self,
        file: Option<File>,
        capabilities: &Capabilities,
    ) -> Result<Option<Arc<Filter>>> {
        let mut names: Vec<_> = capabilities
            .iter()
            .map(|capability| format!("CAP_{capability}"))
            .collect();
        names.sort();
        let key = (file, names);
        // Held while compiling: libseccomp has global state, and a burst of apps then compiles once.
        let mut cache = self.filters.lock();
        if let Some(filter) = cache.get(&key) {
            return Ok(filter.clone());
        }
        let filter = match &key {
            (Some(file), capabilities) => self.compile_file(file, capabilities)?,
            (None, capabilities) => Some(compile::compile(
                &default::profile(capabilities),
                "the default profile",
            )?),
        };
        let filter = filter.map(Arc::new);
        if cache.len() == MAX_CACHED {
            cache.clear();
        }
        cache.insert(key, filter.clone());
        Ok(filter)
    }

    fn compile_file(
        &self,
        File { path, content }: &File,
        capabilities: &[String],
    ) -> Result<Option<Filter>> {
        let reader = go::Reader::new(path).warn_of_unknown_keys();
        let mut profile: profile::Profile = reader.json(content)?;
        if profile.default_action.is_empty() && profile.syscalls.is_empty() {
            if let Some(key) = reader.unknown_keys().first() {
                anyhow::bail!(
                    "it has neither defaultAction nor syscalls, and the key {key:?} is unknown"
                );
            }
            // runc takes this to mean that no filter is wanted.
            go::warn_once(&format!(
                "{path}: it has neither defaultAction nor syscalls, so its apps get no filter"
            ));
            return Ok(None);
        }
        dialect::reduce(&mut profile, self.dialect, capabilities, path);
        compile::compile(&profile, path).map(Some)
    }
}
