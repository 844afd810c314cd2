//! The plugins that are connected, and the order of their events.
//!
//! Plugins expect one event at a time, and expect the updates that they ask for to be made before
//! the next. So whoever sends an event first takes the one [`Turn`]. If no plugin wants an event,
//! there is no turn to wait for.
//!
//! Locks are taken in this order: a pod's, [`Plugins::hold_new_plugins_back`], the turn, an app's.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::net::UnixStream;
use tokio::sync::{MutexGuard, RwLock, RwLockReadGuard};
use tokio::time::{sleep, timeout};

use super::api::{self, Event};
use super::{Plugin, Requests};
use crate::support::text;

/// All of the node's plugins.
pub struct Plugins {
    /// They are in the order of their indexes.
    connected: Mutex<Vec<Arc<Plugin>>>,
    turn: tokio::sync::Mutex<()>,
    /// This is held shared while a pod or an app is created, and exclusively while a plugin joins.
    creations: RwLock<()>,
    /// How long a plugin has to answer.
    pub timeout: Duration,
}

/// The right to call plugins.
pub struct Turn<'a> {
    plugins: &'a Plugins,
    _guard: MutexGuard<'a, ()>,
}

impl Plugins {
    /// Returns an empty list.
    pub fn new(timeout: Duration) -> Self {
        Self {
            connected: Mutex::default(),
            turn: tokio::sync::Mutex::default(),
            creations: RwLock::default(),
            timeout,
        }
    }

    /// Registers and configures the plugin at the other end of `socket`. It gets no event yet.
    pub async fn accept(&self, socket: UnixStream) -> Result<(Arc<Plugin>, Requests)> {
        let (plugin, requests) = Plugin::accept(socket, self.timeout).await?;
        Ok((Arc::new(plugin), requests))
    }

    /// Adds a plugin at a moment when nothing is half created. The caller tells it of all that
    /// exists before giving up the turn, so the plugin misses nothing.
    pub async fn join(&self, plugin: &Arc<Plugin>) -> Turn<'_> {
        // Waiting holds up new creations, so it is broken off now and then if an old one is slow.
        let _no_creations = loop {
            if let Ok(guard) = timeout(self.timeout, self.creations.write()).await {
                break guard;
            }
            sleep(self.timeout).await;
        };
        let turn = self.take_turn().await;

        let mut connected = self.connected.lock();
        connected.push(plugin.clone());
        connected.sort_by(|first, second| first.identity.index.cmp(&second.identity.index));
        turn
    }

    /// Forgets a plugin that is disconnected.
    pub fn remove(&self, plugin: &Arc<Plugin>) {
        let mut connected = self.connected.lock();
        connected.retain(|other| !Arc::ptr_eq(other, plugin));
    }

    /// Keeps plugins from joining. Hold this from before the event for a new pod or app until that
    /// is listed. A plugin that joined in between would never hear of it.
    pub async fn hold_new_plugins_back(&self) -> RwLockReadGuard<'_, ()> {
        self.creations.read().await
    }

    /// Returns whether there is any plugin.
    pub fn are_connected(&self) -> bool {
        !self.connected.lock().is_empty()
    }

    /// Returns whether any plugin wants `event`.
    pub fn want(&self, event: Event) -> bool {
        let connected = self.connected.lock();
        connected.iter().any(|plugin| plugin.wants(event))
    }

    /// Waits for the turn. Returns `None` at once if no plugin wants `event`.
    pub async fn turn_for(&self, event: Event) -> Option<Turn<'_>> {
        if !self.want(event) {
            return None;
        }
        Some(self.take_turn().await)
    }

    /// Waits for the turn.
    pub async fn take_turn(&self) -> Turn<'_> {
        Turn {
            plugins: self,
            _guard: self.turn.lock().await,
        }
    }
}

impl Turn<'_> {
    /// Returns the plugins that want `event`, in the order in which to call them.
    pub fn plugins_for(&self, event: Event) -> Vec<Arc<Plugin>> {
        let mut plugins = self.plugins.connected.lock().clone();
        plugins.retain(|plugin| plugin.wants(event));
        plugins
    }

    /// Tells the plugins of something that is about to happen. The first error prevents it.
    pub async fn propose(&self, event: Event, subject: &api::Subject) -> Result<()> {
        for plugin in self.plugins_for(event) {
            plugin.tell(event, subject).await?;
        }
        Ok(())
    }

    /// Tells the plugins of something that has happened. An error is only logged.
    pub async fn report(&self, event: Event, subject: &api::Subject) {
        for plugin in self.plugins_for(event) {
            if let Err(error) = plugin.tell(event, subject).await {
                tracing::warn!("{}", text::printable(&format!("{error:#}")));
            }
        }
    }
}
