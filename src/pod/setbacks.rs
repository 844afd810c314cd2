//! Remembers what keeps kubelet's pods from running: a pull that is under way, or a call that has
//! failed. Such a call leaves no app and perhaps no pod, so nothing else could tell of it.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;

use crate::request::PodName;

/// kubelet repeats a failed call within five minutes, so an older failure is of a deleted pod.
const LIFETIME: Duration = Duration::from_secs(360);
const MAX_ENTRIES: usize = 1024;
const MAX_TEXT: usize = 2048;

/// A step on a pod's way to running.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    /// Starting the pod itself, which includes its network.
    StartPod,
    /// Pulling the image with this name.
    Pull(String),
    /// Creating the app with this name.
    CreateApp(String),
}

/// A step that has not succeeded yet.
#[derive(Clone)]
pub struct Setback {
    /// `NAMESPACE/NAME`.
    pub pod: String,
    pub step: Step,
    /// When the step began, or else when it failed.
    pub at: i64,
    /// This is `None` while the first attempt is under way.
    pub error: Option<String>,
}

type Key = (String, Step);

/// The latest setback of each step of each pod.
#[derive(Default)]
pub struct Setbacks(Mutex<BTreeMap<Key, Setback>>);

/// Forgets a first attempt that its caller has given up.
struct UnderWay<'a>(&'a Setbacks, &'a Key);

impl Drop for UnderWay<'_> {
    fn drop(&mut self) {
        let mut all = self.0.0.lock();
        if all.get(self.1).is_some_and(|known| known.error.is_none()) {
            all.remove(self.1);
        }
    }
}

impl Setbacks {
    /// Runs one step of a pod. It is listed until it succeeds, now or at a later attempt.
    pub async fn track<T>(
        &self,
        pod: &PodName,
        step: Step,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let step = match step {
            Step::StartPod => Step::StartPod,
            Step::Pull(image) => Step::Pull(shortened(image)),
            Step::CreateApp(name) => Step::CreateApp(shortened(name)),
        };
        let key = (shortened(pod.to_string()), step);
        let _under_way = UnderWay(self, &key);
        if !self.0.lock().contains_key(&key) {
            self.note(&key, None);
        }

        let outcome = work.await;
        match &outcome {
            Ok(_) => self.clear(&key),
            Err(error) => self.note(&key, Some(shortened(format!("{error:#}")))),
        }
        outcome
    }

    /// Forgets a step that has succeeded. Once an app is created, its pod's failed pulls go too, since
    /// the pod may have got another image. kubelet repeats those that still matter.
    fn clear(&self, key: &Key) {
        let mut all = self.0.lock();
        all.remove(key);
        if let (pod, Step::CreateApp(_)) = key {
            all.retain(|_, setback| {
                let has_failed_to_pull =
                    matches!(setback.step, Step::Pull(_)) && setback.error.is_some();
                setback.pod != *pod || !has_failed_to_pull
            });
        }
    }

    fn note(&self, key: &Key, error: Option<String>) {
        let mut all = self.0.lock();
        all.retain(|_, setback| setback.is_current());
        if all.len() < MAX_ENTRIES || all.contains_key(key) {
            let (pod, step) = key.clone();
            let at = protocol::now();
            all.insert(
                key.clone(),
                Setback {
                    pod,
                    step,
                    at,
                    error,
                },
            );
        }
    }

    /// Forgets the failures of a pod that has been removed.
    pub fn forget(&self, pod: &PodName) {
        let name = pod.to_string();
        let is_over = |setback: &Setback| setback.pod == name && setback.step != Step::StartPod;
        self.0.lock().retain(|_, setback| !is_over(setback));
    }

    /// Returns the setbacks of all pods.
    pub fn list(&self) -> Vec<Setback> {
        let all = self.0.lock();
        all.values()
            .filter(|setback| setback.is_current())
            .cloned()
            .collect()
    }
}

impl Setback {
    fn is_current(&self) -> bool {
        let age = Duration::from_nanos((protocol::now() - self.at).try_into().unwrap_or(0));
        self.error.is_none() || age < LIFETIME
    }
}

fn shortened(text: String) -> String {
    match text.char_indices().nth(MAX_TEXT) {
        Some((end, _)) => text[..end].to_owned(),
        None => text,
    }
}
