//! The node's pods and their apps.
//!
//! Lists and statuses come from memory and wait for nothing. Each change holds only locks of its own pod or app, is
//! recorded before it has an effect, and can be undone any number of times; rollback, removal and recovery share that
//! undo. The caller runs a change to its end, whether or not its own caller is still there.

mod add;
mod admin;
mod app;
mod client;
mod control;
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

pub struct Directories {
    /// One for each pod, with its record and its apps' bundles.
    pub pods: PathBuf,
    pub sockets: PathBuf,
    pub damaged: PathBuf,
}

pub struct Pods {
    pub images: Arc<Images>,
    pub cni: Cni,
    pub launcher: Launcher,
    pub flavours: Flavours,
    /// Why pods cannot have them, if they cannot.
    pub user_namespaces: Result<()>,
    events: tokio::sync::broadcast::Sender<Event>,
    specs: bundle::Builder,
    boot_id: String,
    site: Site,
    index: RwLock<Index>,
    /// Held while a name is being given to something, so that a retry waits for the first attempt and sees its result.
    pod_names: KeyedLock<PodName>,
    app_names: KeyedLock<(String, AppName)>,
}

/// Where the parts of any pod are.
struct Site {
    directories: Directories,
    sockets: Sockets,
    hierarchies: Arc<[Hierarchy]>,
}

/// By ID.
#[derive(Default)]
struct Index {
    pods: BTreeMap<String, Arc<Pod>>,
    apps: BTreeMap<String, Arc<App>>,
}

impl Pods {
    /// Returns once every pod that an earlier daemon left has been found again.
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
            site: Site {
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

    pub fn pods(&self) -> Vec<Arc<Pod>> {
        self.index.read().pods.values().cloned().collect()
    }

    pub fn apps(&self) -> Vec<Arc<App>> {
        self.index.read().apps.values().cloned().collect()
    }

    /// By its ID or a unique start of it, here and below.
    pub fn find_pod(&self, id: &str) -> Result<Option<Arc<Pod>>> {
        Ok(id::find(&self.index.read().pods, id)?.cloned())
    }

    pub fn find_app(&self, id: &str) -> Result<Option<Arc<App>>> {
        Ok(id::find(&self.index.read().apps, id)?.cloned())
    }

    pub fn pod(&self, id: &str) -> Result<Arc<Pod>> {
        self.find_pod(id)?
            .ok_or_else(|| error_with_code!(NotFound, "pod {id:?} not found"))
    }

    pub fn app(&self, id: &str) -> Result<Arc<App>> {
        self.find_app(id)?
            .ok_or_else(|| error_with_code!(NotFound, "app {id:?} not found"))
    }

    fn insert_app(&self, app: &Arc<App>) {
        app.pod.members.lock().push(Arc::downgrade(app));
        self.index.write().apps.insert(app.id.clone(), app.clone());
    }
}
