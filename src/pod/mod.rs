//! The node's pods and their apps.
//!
//! Lists and statuses come from memory and never wait. Each change holds only the locks of its own
//! pod or app, and is recorded before it has an effect. Its undo can be repeated, and rollback,
//! removal and recovery all use that same undo. Callers must run a change to its end, even if their
//! own client has gone.
//!
//! Where to start reading:
//!
//! - `pod` and `app` are what the daemon knows of each. `state` and `status` say how that changes.
//! - `index` finds them, and `events` tells listeners of their changes.
//! - `pod_lifecycle` starts, watches, stops and removes pods.
//! - `app_lifecycle` creates, starts, stops and removes apps.
//! - `exec` runs a command and collects its output. `session` streams one instead.
//! - `plugins` tells NRI plugins of all that, and does what they ask for.
//! - `cgroups` says where their cgroups are, and `quota` limits the disk space of apps.
//! - `files` copies an app's files, `disk_use` measures a pod's, and `setbacks` says why a pod waits.
//! - `client` is how requests reach a pod's supervisor.
//! - `record` is what is kept on disk, and `recovery` reads it when the daemon starts. `unread`
//!   remembers what it has not been able to read yet.

mod app;
mod app_lifecycle;
mod cgroups;
mod client;
mod disk_use;
mod events;
mod exec;
mod files;
mod freezer;
mod index;
mod inspect;
mod journal;
pub mod metrics;
pub mod offline;
mod paths;
mod plugins;
#[allow(
    clippy::module_inception,
    reason = "it is the type that the module is about"
)]
mod pod;
mod pod_lifecycle;
mod quota;
mod record;
mod recovery;
mod session;
mod setbacks;
mod state;
mod stats;
mod status;
mod traffic;
mod unread;

pub use app::{App, StopRequest};
pub use app_lifecycle::AppLifecycle;
pub use cgroups::CgroupLayout;
pub use disk_use::DiskUse;
pub use events::{Change, Event, EventBus};
pub use index::Index;
pub use paths::Directories;
pub use plugins::serve_plugin;
pub use pod::{Pod, PodLimits};
pub use pod_lifecycle::{PodDependencies, PodLifecycle, SubPath, probe_user_namespaces};
pub use quota::Quotas;
pub use recovery::recover;
pub use session::{Chunk, Command, CommandHandle, Input, Output, Session, TerminalSize};
pub use setbacks::{Setback, Setbacks, Step};
pub use stats::{AppUsage, Counters, usage_of};
pub use traffic::Interface;
