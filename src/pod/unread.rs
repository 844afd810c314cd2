//! The pods and apps that are on disk, but that the daemon has not been able to read yet.

use std::collections::BTreeMap;

use anyhow::Result;
use parking_lot::RwLock;
use protocol::bail_with_code;

use crate::support::id;

/// What recovery is still trying to read. On a healthy node this is empty.
#[derive(Default)]
pub struct Unread {
    pods: RwLock<BTreeMap<String, UnreadPod>>,
    /// The unread apps of the pods that have been read.
    apps: RwLock<BTreeMap<String, UnreadApp>>,
}

struct UnreadPod {
    app_ids: Vec<String>,
    error: String,
}

struct UnreadApp {
    pod_id: String,
    error: String,
}

impl Unread {
    /// Returns the last error of each unread pod and app.
    pub fn errors(&self) -> Vec<String> {
        let mut errors = Vec::new();
        errors.extend(self.pods.read().values().map(|pod| pod.error.clone()));
        errors.extend(self.apps.read().values().map(|app| app.error.clone()));
        errors
    }

    pub(super) fn note_pod(&self, id: &str, app_ids: &[String], error: String) {
        let app_ids = app_ids.to_vec();
        self.pods
            .write()
            .insert(id.into(), UnreadPod { app_ids, error });
    }

    pub(super) fn note_app(&self, pod_id: &str, id: &str, error: String) {
        let pod_id = pod_id.into();
        self.apps
            .write()
            .insert(id.into(), UnreadApp { pod_id, error });
    }

    pub(super) fn forget_pod(&self, id: &str) {
        self.pods.write().remove(id);
    }

    pub(super) fn forget_app(&self, id: &str) {
        self.apps.write().remove(id);
    }

    pub(super) fn has_pods(&self) -> bool {
        !self.pods.read().is_empty()
    }

    pub(super) fn pod_ids(&self) -> Vec<String> {
        self.pods.read().keys().cloned().collect()
    }

    /// Fails with `Unavailable` if `prefix` names an unread pod.
    pub(super) fn check_pod(&self, prefix: &str) -> Result<()> {
        if let Some(pod) = id::find(&self.pods.read(), prefix)? {
            bail_with_code!(Unavailable, "load the pod {prefix}: {}", pod.error);
        }
        Ok(())
    }

    /// Fails with `Unavailable` if `prefix` names an unread app, or an app of an unread pod.
    pub(super) fn check_app(&self, prefix: &str) -> Result<()> {
        if prefix.is_empty() {
            return Ok(());
        }
        if let Some(app) = id::find(&self.apps.read(), prefix)? {
            bail_with_code!(Unavailable, "load the app {prefix}: {}", app.error);
        }
        for pod in self.pods.read().values() {
            if pod.app_ids.iter().any(|id| id.starts_with(prefix)) {
                bail_with_code!(Unavailable, "load the app {prefix}: {}", pod.error);
            }
        }
        Ok(())
    }

    /// Fails with `Unavailable` if one of the pod's apps is unread. kubelet takes such an app for
    /// missing, and would start a second copy beside it.
    pub(super) fn check_apps_of(&self, pod_id: &str) -> Result<()> {
        for (id, app) in self.apps.read().iter() {
            if app.pod_id == pod_id {
                bail_with_code!(Unavailable, "load its app {id}: {}", app.error);
            }
        }
        Ok(())
    }
}
