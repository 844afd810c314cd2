//! Notes when each pod is created, ready, deleted and gone, as a watch on the API server shows it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStdout, Stdio};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Instant;

use lab::cluster::{PODS_URL, curl};
use lab::shell::hang_timeout;
use serde_json::Value;

/// A stage in a pod's life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Created,
    Ready,
    Deleted,
    Gone,
}

/// A pod's name, its stage, and when the watch showed that.
type Sighting = (String, Stage, Instant);

/// A watch on the pods of the default namespace.
pub struct Watch {
    curl: Child,
    sightings: Receiver<Sighting>,
}

impl Watch {
    /// Starts to watch. It may miss the pods that are created at once.
    pub fn start() -> Self {
        let mut curl = curl()
            .args(["--no-buffer", &format!("{PODS_URL}?watch=true")])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let events = curl.stdout.take().unwrap();
        let (sender, sightings) = channel();
        std::thread::spawn(move || read_events(events, &sender));
        Self { curl, sightings }
    }

    /// Waits until all of `pods` have reached the stage `last`. Returns the milliseconds since the
    /// earliest of them reached the stage `first`.
    pub fn time(&self, pods: &[String], first: Stage, last: Stage) -> f64 {
        let mut earliest = BTreeMap::new();
        let mut waiting: BTreeSet<_> = pods.iter().collect();
        loop {
            let Ok((pod, stage, time)) = self.sightings.recv_timeout(hang_timeout()) else {
                panic!("these pods are not {last:?}: {waiting:?}");
            };
            if !pods.contains(&pod) {
                continue;
            }
            earliest.entry(stage).or_insert(time);
            if stage == last {
                waiting.remove(&pod);
            }
            if waiting.is_empty() {
                return (time - earliest[&first]).as_secs_f64() * 1000.0;
            }
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let _ = self.curl.kill();
        let _ = self.curl.wait();
    }
}

fn read_events(events: ChildStdout, sightings: &Sender<Sighting>) {
    for line in BufReader::new(events).lines().map_while(Result::ok) {
        let time = Instant::now();
        let event: Value = line.parse().unwrap();
        let name = event["object"]["metadata"]["name"].as_str().unwrap();
        if let Some(stage) = stage_of(&event) {
            let _ = sightings.send((name.into(), stage, time));
        }
    }
}

fn stage_of(event: &Value) -> Option<Stage> {
    let pod = &event["object"];
    let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    if event["type"] == "ADDED" {
        Some(Stage::Created)
    } else if event["type"] == "DELETED" {
        Some(Stage::Gone)
    } else if !pod["metadata"]["deletionTimestamp"].is_null() {
        Some(Stage::Deleted)
    } else if conditions.any(|each| each["type"] == "Ready" && each["status"] == "True") {
        Some(Stage::Ready)
    } else {
        None
    }
}
