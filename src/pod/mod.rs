//! The node's pods and their apps.
//!
//! Lists and statuses come from memory and never wait. Each change holds only the locks of its own
//! pod or app, and is recorded before it has an effect. Its undo can be repeated, and rollback,
//! removal and recovery all use that same undo. Callers must run a change to its end, even if their
//! own client has gone.
//!
//! Where to start reading:
//!
//! - `run` starts a pod, `add` creates an app in it, and `control` starts and stops the app.
//! - `exec` runs a command and collects its output. `session` streams one instead.
//! - `watch` follows a pod's supervisor, and `client` is how requests reach it.
//! - `teardown` stops and removes pods and apps.
//! - `recovery` finds the pods again when the daemon starts.

mod add;
mod admin;
mod app;
mod client;
mod control;
mod damage;
mod events;
mod exec;
mod files;
mod journal;
pub mod metrics;
pub mod offline;
#[allow(
    clippy::module_inception,
    reason = "it is the type that the module is about"
)]
mod pod;
mod recovery;
mod run;
mod session;
mod stats;
mod teardown;
mod traffic;
mod users;
mod watch;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
pub use app::App;
pub use events::{Change, Event};
use parking_lot::RwLock;
pub use pod::Pod;
use protocol::{Hierarchy, error_with_code};
pub use session::{Chunk, Command, CommandHandle, Input, Output, Session, TerminalSize};
pub use stats::{AppUsage, Counters, usage_of};
pub use traffic::Interface;
pub use users::probe as probe_user_namespaces;

use self::client::Sockets;
use crate::bundle;
use crate::flavour::Flavours;
use crate::image::Images;
use crate::launch::Launcher;
use crate::network::Cni;
use crate::request::{AppName, PodName};
use crate::support::id;
use crate::support::keyed_lock::KeyedLock;

/// The directories in which the daemon keeps its pods.
pub struct Directories {
    /// Holds a directory for each pod, with its record and its apps' bundles.
    pub pods: PathBuf,
    /// Holds the supervisors' sockets, and the counters that guests report.
    pub sockets: PathBuf,
    /// Receives the directories whose records cannot be read.
    pub damaged: PathBuf,
}

/// All pods and apps of the node, with what is needed to create and remove them.
pub struct Pods {
    pub images: Arc<Images>,
    pub cni: Cni,
    pub launcher: Launcher,
    pub flavours: Flavours,
    /// An error here says why pods cannot have user namespaces on this node.
    pub user_namespaces: Result<()>,
    events: tokio::sync::broadcast::Sender<Event>,
    specs: bundle::Builder,
    boot_id: String,
    paths: PodPaths,
    index: RwLock<Index>,
    /// A name is locked while a pod or an app is created under it. A retry therefore waits for the
    /// first attempt, and sees its result.
    pod_names: KeyedLock<PodName>,
    app_names: KeyedLock<(String, AppName)>,
}

/// What is needed to find any pod's directory, socket and cgroups from its ID.
struct PodPaths {
    directories: Directories,
    sockets: Sockets,
    hierarchies: Arc<[Hierarchy]>,
}

/// The pods and apps that callers can see, by ID.
#[derive(Default)]
struct Index {
    pods: BTreeMap<String, Arc<Pod>>,
    apps: BTreeMap<String, Arc<App>>,
}

impl Pods {
    /// Recovers the pods that an earlier daemon left, and returns once all of them are listed.
    pub async fn open(
        directories: Directories,
        images: Arc<Images>,
        cni: Cni,
        launcher: Launcher,
        flavours: Flavours,
        specs: bundle::Builder,
    ) -> Result<Arc<Self>> {
        let pods = Arc::new(Self {
            user_namespaces: users::probe(images.layer_dir()),
            paths: PodPaths {
                hierarchies: launcher.hierarchies()?.into(),
                sockets: Sockets::open(&directories.sockets)?,
                directories,
            },
            images,
            cni,
            launcher,
            flavours,
            specs,
            events: events::channel(),
            boot_id: recovery::boot_id()?,
            index: RwLock::default(),
            pod_names: KeyedLock::default(),
            app_names: KeyedLock::default(),
        });
        pods.recover().await?;
        Ok(pods)
    }

    /// Returns all pods, in the order of their IDs.
    pub fn pods(&self) -> Vec<Arc<Pod>> {
        self.index.read().pods.values().cloned().collect()
    }

    /// Returns the apps of all pods, in the order of their IDs.
    pub fn apps(&self) -> Vec<Arc<App>> {
        self.index.read().apps.values().cloned().collect()
    }

    /// Looks up a pod by its ID, or by a unique prefix of it.
    pub fn find_pod(&self, id: &str) -> Result<Option<Arc<Pod>>> {
        Ok(id::find(&self.index.read().pods, id)?.cloned())
    }

    /// Looks up an app by its ID, or by a unique prefix of it.
    pub fn find_app(&self, id: &str) -> Result<Option<Arc<App>>> {
        Ok(id::find(&self.index.read().apps, id)?.cloned())
    }

    /// Works like [`Self::find_pod`], but a missing pod is a `NotFound` error.
    pub fn pod(&self, id: &str) -> Result<Arc<Pod>> {
        self.find_pod(id)?
            .ok_or_else(|| error_with_code!(NotFound, "pod {id:?} not found"))
    }

    /// Works like [`Self::find_app`], but a missing app is a `NotFound` error.
    pub fn app(&self, id: &str) -> Result<Arc<App>> {
        self.find_app(id)?
            .ok_or_else(|| error_with_code!(NotFound, "app {id:?} not found"))
    }

    fn insert_pod(&self, pod: &Arc<Pod>) {
        self.index.write().pods.insert(pod.id.clone(), pod.clone());
    }

    fn insert_app(&self, app: &Arc<App>) {
        app.pod.members.lock().push(Arc::downgrade(app));
        self.index.write().apps.insert(app.id.clone(), app.clone());
    }
}
