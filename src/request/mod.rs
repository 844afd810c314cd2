//! Plain types that say what a caller asked of a pod or an app, through CRI or the admin API.
//!
//! These types may change freely. Records have their own copies of them, in `pod::record`.

mod app;
mod host_path;
mod id_map;
mod pod;
mod resources;
mod selinux;

use std::collections::BTreeMap;

pub use app::{
    AppConfig, AppName, Device, EnvValue, ImageName, Profile, Propagation, Security, Tmpfs, Ulimit,
    Volume,
};
pub use host_path::real_path;
pub use id_map::{IdMap, IdRange};
pub use pod::{Dns, Namespaces, PodConfig, PodName, Port, Scope};
pub use resources::Resources;
pub use selinux::SeLinuxOptions;

/// The labels or the annotations of a pod or an app.
pub type Labels = BTreeMap<String, String>;
