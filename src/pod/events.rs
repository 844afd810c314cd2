//! Tells listeners what has just happened to pods and apps. Nothing is kept for later listeners.

use std::sync::Arc;

use tokio::sync::broadcast;

use super::{App, Pod, journal};

/// A listener that falls more events behind than this is told so, and must list the pods instead.
const BACKLOG: usize = 4096;

/// What happened to a pod or an app.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Created,
    Started,
    Stopped,
    Removed,
}

/// One change to a pod, or to one of its apps.
#[derive(Clone)]
pub struct Event {
    pub change: Change,
    /// The time of the event, in Unix nanoseconds.
    pub at: i64,
    pub pod: Arc<Pod>,
    /// The app that changed, or `None` if the pod itself did.
    pub app: Option<Arc<App>>,
}

/// Carries events to all listeners. Clones have the same listeners.
#[derive(Clone)]
pub struct EventBus(broadcast::Sender<Event>);

impl Default for EventBus {
    fn default() -> Self {
        Self(broadcast::Sender::new(BACKLOG))
    }
}

impl EventBus {
    /// Returns a receiver for all events from now on.
    pub fn subscribe(&self) -> broadcast::Receiver<Event> {
        self.0.subscribe()
    }

    fn publish(&self, change: Change, pod: &Arc<Pod>, app: Option<&Arc<App>>) {
        journal::change(change, pod, app.map(Arc::as_ref));
        // Sending fails only if nobody is listening.
        let _ = self.0.send(Event {
            change,
            at: protocol::now(),
            pod: pod.clone(),
            app: app.cloned(),
        });
    }
}

impl Pod {
    /// Logs a change and sends it to the listeners. Call this only once statuses show the change.
    pub(super) fn publish_event(self: &Arc<Self>, change: Change) {
        self.events.publish(change, self, None);
    }
}

impl App {
    /// Logs a change and sends it to the listeners. Call this only once statuses show the change.
    pub(super) fn publish_event(self: &Arc<Self>, change: Change) {
        self.pod.events.publish(change, &self.pod, Some(self));
    }
}
