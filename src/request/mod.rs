//! Plain types that say what a caller asked of a pod or an app, through CRI or the admin API.
//!
//! These types are stored in records. So a field may be added, with a default, but never renamed.

mod app;
mod id_map;
mod pod;
mod resources;
mod selinux;

use std::collections::BTreeMap;

pub use app::{
    AppConfig, AppName, Device, EnvValue, ImageName, Profile, Propagation, Security, Volume,
};
pub use id_map::{IdMap, IdRange};
pub use pod::{Dns, Namespaces, PodConfig, PodName, Port, Scope};
pub use resources::Resources;
pub use selinux::SeLinuxOptions;

/// The labels or the annotations of a pod or an app.
pub type Labels = BTreeMap<String, String>;
