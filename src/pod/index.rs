//! Finds pods and apps by their IDs. Callers see only those that are in the index.
//!
//! A lookup also names what it has found in the span of the current call, for the log.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::{Mutex, RwLock};
use protocol::error_with_code;

use super::unread::Unread;
use super::{App, Pod, journal};
use crate::request::PodName;
use crate::support::id;

/// All pods and apps of the node.
#[derive(Default)]
pub struct Index {
    pods: RwLock<BTreeMap<String, Arc<Pod>>>,
    apps: RwLock<BTreeMap<String, Arc<App>>>,
    unread: Unread,
    /// The pods that have processes, and that no caller has been told of yet.
    starting: Mutex<BTreeMap<String, Arc<Pod>>>,
}

/// Keeps a pod among those that are starting, until it is dropped.
pub(super) struct Starting<'a>(&'a Index, &'a str);

impl Drop for Starting<'_> {
    fn drop(&mut self) {
        self.0.starting.lock().remove(self.1);
    }
}

impl Index {
    /// Returns all pods, in the order of their IDs.
    pub fn pods(&self) -> Vec<Arc<Pod>> {
        self.pods.read().values().cloned().collect()
    }

    /// Returns the apps of all pods, in the order of their IDs.
    pub fn apps(&self) -> Vec<Arc<App>> {
        self.apps.read().values().cloned().collect()
    }

    /// Returns what is on disk but has not been read, and so is in neither list.
    pub fn unread(&self) -> &Unread {
        &self.unread
    }

    /// Looks up a pod by its ID, or by a unique prefix of it. An unread pod is an error.
    pub fn find_pod(&self, id: &str) -> Result<Option<Arc<Pod>>> {
        // Recovery lists a pod before it forgets that it was unread. Asking in the opposite order
        // ensures that one of the two knows it.
        let was_read = self.unread.check_pod(id);
        let Some(pod) = id::find(&self.pods.read(), id)?.cloned() else {
            return was_read.map(|()| None);
        };
        journal::tag_call_with_pod(&pod.config.name);
        Ok(Some(pod))
    }

    /// Looks up an app by its ID, or by a unique prefix of it. An unread app is an error.
    pub fn find_app(&self, id: &str) -> Result<Option<Arc<App>>> {
        let was_read = self.unread.check_app(id);
        let Some(app) = id::find(&self.apps.read(), id)?.cloned() else {
            return was_read.map(|()| None);
        };
        journal::tag_call_with_pod(&app.pod.config.name);
        journal::tag_call_with_app(&app.config.name);
        Ok(Some(app))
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

    /// Returns the pod that has this whole ID, if it is still starting. Programs that watch cgroups
    /// learn of a pod before its start is over.
    pub fn starting_pod(&self, id: &str) -> Option<Arc<Pod>> {
        self.starting.lock().get(id).cloned()
    }

    pub(super) fn mark_starting<'a>(&'a self, pod: &'a Arc<Pod>) -> Starting<'a> {
        self.starting.lock().insert(pod.id.clone(), pod.clone());
        Starting(self, &pod.id)
    }

    pub(super) fn pod_named(&self, name: &PodName) -> Option<Arc<Pod>> {
        let pods = self.pods.read();
        pods.values().find(|pod| pod.config.name == *name).cloned()
    }

    pub(super) fn insert_pod(&self, pod: &Arc<Pod>) {
        self.pods.write().insert(pod.id.clone(), pod.clone());
    }

    /// Adds an app to the index, and to its pod's own list.
    pub(super) fn insert_app(&self, app: &Arc<App>) {
        app.pod.own_apps.lock().push(Arc::downgrade(app));
        self.apps.write().insert(app.id.clone(), app.clone());
    }

    /// Removes a pod, and returns whether it was in the index.
    pub(super) fn remove_pod(&self, pod: &Pod) -> bool {
        self.pods.write().remove(&pod.id).is_some()
    }

    /// Removes an app from its pod's own list and from the index. Returns whether it was there.
    pub(super) fn remove_app(&self, app: &Arc<App>) -> bool {
        app.pod
            .own_apps
            .lock()
            .retain(|member| !std::ptr::eq(member.as_ptr(), Arc::as_ptr(app)));
        self.apps.write().remove(&app.id).is_some()
    }
}
