//! Takes apps through their lives.
//!
//! `create` writes an app's bundle, and `remove` deletes it. In between, `control` starts and stops
//! the app, and `resize` changes its limits. `export` turns an app that has exited into an image.
//! The entry points `start`, `stop` and `resize` are in `plugins::apps`, which adds their NRI events.

mod control;
mod create;
mod export;
mod labels;
mod remove;
mod resize;
mod user;

use std::sync::Arc;

use linux::cgroup::devices::SharedFilters;
use parking_lot::Mutex;

use super::{Index, Quotas};
use crate::bundle;
use crate::image::Images;
use crate::network::Cni;
use crate::nri::Plugins;
use crate::request::AppName;
use crate::support::keyed_lock::KeyedLock;

/// The name of the file, in an app's bundle, that holds the stage1 protocol's `App` message.
const START_MESSAGE: &str = "start.pb";

/// Takes apps through their lives, with the events for NRI plugins that go with that.
pub struct AppLifecycle {
    pub(super) index: Arc<Index>,
    pub(super) plugins: Arc<Plugins>,
    quotas: Option<Quotas>,
    images: Arc<Images>,
    cni: Arc<Cni>,
    bundles: Arc<bundle::Builder>,
    device_filters: Mutex<SharedFilters>,
    /// A name in a pod is locked while an app is created under it. A retry therefore waits for the
    /// first attempt, and sees its result.
    names: KeyedLock<(String, AppName)>,
    /// An ID is locked until its new app is listed. A plugin hears of the app before that, and its
    /// updates of the app wait here.
    pub(super) ids: KeyedLock<String>,
}

impl AppLifecycle {
    /// Returns a lifecycle that lists its apps in `index`.
    pub fn new(
        index: Arc<Index>,
        images: Arc<Images>,
        cni: Arc<Cni>,
        bundles: Arc<bundle::Builder>,
        plugins: Arc<Plugins>,
        quotas: Option<Quotas>,
    ) -> Self {
        Self {
            index,
            plugins,
            quotas,
            images,
            cni,
            bundles,
            device_filters: Mutex::default(),
            names: KeyedLock::default(),
            ids: KeyedLock::default(),
        }
    }
}
