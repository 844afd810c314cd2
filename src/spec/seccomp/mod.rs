//! Seccomp profiles, compiled once. A stage1 only ever sees the resulting bytes.

mod compile;
mod default;
mod profile;
mod shrink;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
pub use compile::Filter;
use oci_spec::runtime::Capabilities;
use parking_lot::Mutex;
use stage1::error::{Blame, Code};

use super::Profile;
use crate::support::text;

/// Far more than a node has profiles and sets of capabilities.
const MAX_CACHED: usize = 256;

/// By the profile's text, or none for the default, and by the app's capabilities, on which rules may depend.
type Key = (Option<String>, Vec<String>);

#[derive(Default)]
pub struct Cache(Mutex<HashMap<Key, Arc<Filter>>>);

impl Cache {
    /// A local profile is read each time, so an edit applies to the next app.
    pub fn filter(&self, profile: &Profile, capabilities: &Capabilities) -> Result<Option<Arc<Filter>>> {
        match profile {
            Profile::Unconfined => Ok(None),
            Profile::Default => self.compiled(None, capabilities).map(Some),
            Profile::Local(path) => {
                let load = || {
                    anyhow::ensure!(path.starts_with('/'), "its path is not absolute");
                    self.compiled(Some(text::read(Path::new(path))?), capabilities)
                };
                load().map(Some).blame(Code::InvalidArgument, || format!("load the seccomp profile {path}"))
            }
        }
    }

    fn compiled(&self, text: Option<String>, capabilities: &Capabilities) -> Result<Arc<Filter>> {
        let mut names: Vec<_> = capabilities.iter().map(|capability| format!("CAP_{capability}")).collect();
        names.sort();
        let key = (text, names);
        // Held while compiling: libseccomp has global state, and a burst of apps then compiles once.
        let mut cache = self.0.lock();
        if let Some(filter) = cache.get(&key) {
            return Ok(filter.clone());
        }
        let profile = key.0.as_deref().map_or_else(|| Ok(default::profile()), serde_json::from_str)?;
        let filter = Arc::new(compile::compile(&profile, &key.1)?);
        if cache.len() == MAX_CACHED {
            cache.clear();
        }
        cache.insert(key, filter.clone());
        Ok(filter)
    }
}
