//! What has just happened to pods and apps, for whoever is listening. Nothing is kept for those who are not.

use std::sync::Arc;

use tokio::sync::broadcast;

use super::{App, Pod, Pods, journal};

/// A listener that falls further behind than this is told so, and must list instead.
const BACKLOG: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Created,
    Started,
    Stopped,
    Removed,
}

#[derive(Clone)]
pub struct Event {
    pub change: Change,
    pub at: i64,
    pub pod: Arc<Pod>,
    /// Without one, it happened to the pod.
    pub app: Option<Arc<App>>,
}

pub(super) fn channel() -> broadcast::Sender<Event> {
    broadcast::Sender::new(BACKLOG)
}

impl Pods {
    pub fn subscribe(&self) -> broadcast::Receiver<Event> {
        self.events.subscribe()
    }

    /// Call it once the change shows in statuses.
    pub(super) fn announce(&self, change: Change, pod: &Arc<Pod>, app: Option<&Arc<App>>) {
        journal::change(change, pod, app.map(Arc::as_ref));
        // It fails if nobody listens.
        let _ = self.events.send(Event {
            change,
            at: protocol::now(),
            pod: pod.clone(),
            app: app.cloned(),
        });
    }
}
