//! Keeps the latest events, for a caller that asks what has happened before.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::broadcast::error::RecvError;

use super::{api, view};
use crate::grpc::{self, Stream};
use crate::services::Services;

const MAX_EVENTS: usize = 1000;

/// The events since the daemon started, oldest first. They are encoded, which takes a third of the
/// memory.
#[derive(Default)]
pub struct History(Mutex<VecDeque<Box<[u8]>>>);

impl History {
    /// Returns a history that follows the daemon's events from now on.
    pub fn start(services: &Services) -> Arc<Self> {
        let history = Arc::new(Self::default());
        let (recorder, mut events) = (history.clone(), services.events.subscribe());
        tokio::spawn(async move {
            loop {
                match events.recv().await {
                    Ok(event) => recorder.add(&view::event(event)),
                    Err(RecvError::Lagged(_)) => {}
                    Err(RecvError::Closed) => return,
                }
            }
        });
        history
    }

    fn add(&self, event: &api::Event) {
        let mut events = self.0.lock();
        if events.len() == MAX_EVENTS {
            events.pop_front();
        }
        events.push_back(prost::Message::encode_to_vec(event).into());
    }

    /// Returns the events from a time on, and then new ones if those are asked for.
    pub fn replay(&self, services: &Services, asked: api::Replay) -> Stream<api::Event> {
        let new = grpc::events(&services.events, |event| Some(view::event(event)));

        let mut past = Vec::new();
        for encoded in self.0.lock().iter() {
            past.extend(prost::Message::decode(&**encoded).ok());
        }
        // The records go back beyond the daemon's start, for the pods that are still there.
        let mut known: HashSet<_> = past.iter().map(identity).collect();
        for pod in services.index.pods() {
            let recorded = recorded_events(&view::pod(&pod, false));
            past.extend(
                recorded
                    .into_iter()
                    .filter(|event| known.insert(identity(event))),
            );
        }
        let read_at = protocol::now();
        past.retain(|event| event.at >= asked.since);
        past.sort_by_key(|event| event.at);

        let past = stream::iter(past).map(Ok);
        if !asked.follow {
            return past.boxed();
        }
        // A pod can start and stop many times, so a later event is new whatever its change.
        let is_new = move |event: &tonic::Result<api::Event>| {
            let is_repeat =
                |event: &api::Event| event.at <= read_at && known.contains(&identity(event));
            std::future::ready(!event.as_ref().is_ok_and(is_repeat))
        };
        past.chain(new.filter(is_new)).boxed()
    }
}

/// Identifies an event among those that the records give, which have each change once.
fn identity(event: &api::Event) -> (String, String) {
    let id = event.app.as_ref().map_or(&event.pod_id, |app| &app.id);
    (id.clone(), event.change.clone())
}

/// Returns the events whose times are in the records of a pod and its apps.
fn recorded_events(pod: &api::Pod) -> Vec<api::Event> {
    let event = |at, change: &str, app: Option<&api::App>| api::Event {
        at,
        change: change.into(),
        pod_id: pod.id.clone(),
        pod: format!("{}/{}", pod.namespace, pod.name),
        app: app.cloned(),
    };
    let mut events = vec![event(pod.created_at, "created", None)];
    for app in &pod.apps {
        events.push(event(app.created_at, "created", Some(app)));
        events.push(event(app.started_at, "started", Some(app)));
        events.push(event(app.finished_at, "stopped", Some(app)));
    }
    events.retain(|event| event.at != 0);
    events
}
