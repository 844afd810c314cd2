//! The runtime's side of the Node Resource Interface (NRI), through which plugins follow pods and
//! change their apps. `docs/nri.md` has the behaviour.
//!
//! - `wire` frames messages, and `connection` pairs calls with their answers.
//! - `plugin` is one registered plugin, and `plugins` has them all take turns.
//! - `owners` finds conflicts between plugins, and `updates` gathers their changes to limits.
//! - `resources` and `spec` convert to NRI's messages.
//!
//! This module knows no pod or app. `pod::plugins` sends the events, and `bundle::adjust::plugin`
//! applies an adjustment to a spec.

mod connection;
mod owners;
mod plugin;
mod plugins;
pub mod resources;
pub mod spec;
mod split;
mod updates;
mod wire;

#[allow(clippy::all, clippy::pedantic, dead_code, reason = "generated")]
pub mod api {
    tonic::include_proto!("nri.pkg.api.v1alpha1");
}

#[allow(clippy::all, clippy::pedantic, reason = "generated")]
mod ttrpc {
    tonic::include_proto!("ttrpc");
}

pub use connection::Requests;
pub use owners::Owners;
pub use plugin::Plugin;
pub use plugins::{Plugins, Turn};
pub use updates::{Update, Updates, warn_of_evictions};

/// Returns the key that an entry asks to remove, if it begins with NRI's mark for that.
pub fn removed_key(key: &str) -> Option<&str> {
    key.strip_prefix('-')
}
