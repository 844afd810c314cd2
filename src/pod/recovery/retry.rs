//! Keeps trying the pods and apps that could not be read at the daemon's start.
//!
//! Until one is read, nothing of it is touched, it is in no list, and a call that names it fails
//! with `Unavailable`. No layer is collected either, since an unread app may use any of them.

use std::sync::Arc;

use anyhow::Error;

use super::Recovery;
use super::reading::{self, FoundApp, FoundPod};
use crate::image::CollectionPause;
use crate::pod::Pod;
use crate::support::backoff::Backoff;
use crate::support::{blocking, text};

impl Recovery {
    /// Reports a pod as unread, and starts a task that tries it until it can be read.
    pub(super) fn retry_pod_later(self: &Arc<Self>, id: String, why: &Error, app_ids: &[String]) {
        self.report_unread_pod(&id, why, app_ids);
        let pause = self.images.pause_collection();
        tokio::spawn(self.clone().retry_pod(id, pause));
    }

    /// Reports an app as unread, and starts a task that tries it until it can be read.
    pub(super) fn retry_app_later(self: &Arc<Self>, pod: &Arc<Pod>, id: String, why: &Error) {
        self.report_unread_app(pod, &id, why);
        let pause = self.images.pause_collection();
        tokio::spawn(self.clone().retry_app(pod.clone(), id, pause));
    }

    async fn retry_pod(self: Arc<Self>, id: String, pause: CollectionPause) {
        let mut backoff = Backoff::for_reads();
        let found = loop {
            backoff.wait().await;
            let dir = self.pods.paths.pod_dir(&id);
            match blocking(move || Ok(reading::read_pod(&dir))).await {
                Ok(FoundPod::Unread(error, app_ids)) => {
                    self.report_unread_pod(&id, &error, &app_ids);
                }
                Ok(found) => break found,
                Err(error) => self.report_unread_pod(&id, &error, &[]),
            }
        };

        self.restore_host_ports([(id.as_str(), &found)]).await;
        self.restore_pod(id.clone(), found).await;

        let unread = self.pods.deps.index.unread();
        unread.forget_pod(&id);
        if !unread.has_pods() {
            self.pods.deps.cni.keep_unknown_host_ports(false);
        }
        drop(pause);
        self.collect_layers();
    }

    async fn retry_app(self: Arc<Self>, pod: Arc<Pod>, id: String, pause: CollectionPause) {
        let mut backoff = Backoff::for_reads();
        loop {
            backoff.wait().await;
            // The lock keeps the pod from being removed between the read and the listing. After a
            // removal the bundle is missing, which ends these attempts.
            let _lock = pod.change_lock.read().await;
            let bundle = pod.apps_dir().join(&id);
            match blocking(move || Ok(reading::read_app(&bundle))).await {
                Ok(FoundApp::Unread(error)) | Err(error) => {
                    self.report_unread_app(&pod, &id, &error);
                }
                Ok(found) => {
                    if let Some(app) = self.restore_app(&pod, id.clone(), found).await {
                        // Whatever the supervisor has said of the app so far was ignored.
                        self.pods.catch_up_with(&app).await;
                    }
                    break;
                }
            }
        }

        self.pods.deps.index.unread().forget_app(&id);
        drop(pause);
        self.collect_layers();
    }

    fn report_unread_pod(&self, id: &str, why: &Error, app_ids: &[String]) {
        let why = log_unread(why);
        self.pods.deps.index.unread().note_pod(id, app_ids, why);
    }

    fn report_unread_app(&self, pod: &Pod, id: &str, why: &Error) {
        let why = log_unread(why);
        self.pods.deps.index.unread().note_app(&pod.id, id, why);
    }
}

/// Logs a failed read, and returns the text of its error.
fn log_unread(error: &Error) -> String {
    let why = format!("{error:#}");
    tracing::error!(
        "{}; trying again, and deleting no layers meanwhile",
        text::printable(&why)
    );
    why
}
