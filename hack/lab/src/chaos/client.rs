//! A client that makes random calls, retries them as kubelet does, and remembers the answers.

use std::time::Duration;

use fastrand::Rng;

use super::app::{KnownApp, PodHistory, Script};
use super::outages::KilledPods;
use crate::api::{
    ContainerConfig, ContainerState, ContainerStatus, PodSandboxConfig, PodSandboxState,
};
use crate::client::Pod;
use crate::image::{Image, Layer};
use crate::log::Log;
use crate::registry::Registry;
use crate::shell::until;
use crate::{Code, Cri, Status, request};

/// How many pods a client has at most.
const MAX_PODS: usize = 4;

/// A client with its own pods, apps and image, which no other client touches.
pub struct ChaosClient<'a> {
    name: String,
    cri: Cri,
    random: Rng,
    killed_pods: &'a KilledPods,
    pods: Vec<KnownPod>,
    names_used: usize,
    has_image: bool,
}

/// A pod that the client has started.
struct KnownPod {
    pod: Pod,
    was_stopped: bool,
    apps: Vec<KnownApp>,
}

impl<'a> ChaosClient<'a> {
    /// Returns a client with no pods, and pushes its image to `registry`.
    pub fn new(
        name: String,
        cri: Cri,
        registry: &Registry,
        random: Rng,
        killed_pods: &'a KilledPods,
    ) -> Self {
        let image = Image::empty().layer(Layer::default().file("name", name.repeat(50_000)));
        registry.push(&format!("lab/{name}:latest"), &image);
        Self {
            name,
            cri,
            random,
            killed_pods,
            pods: Vec::new(),
            names_used: 0,
            has_image: false,
        }
    }

    /// Returns the IDs of the client's pods and apps.
    pub fn ids(&self) -> Vec<String> {
        let mut ids = Vec::new();
        for known in &self.pods {
            ids.push(known.pod.id.clone());
            ids.extend(known.apps.iter().map(|app| app.id.clone()));
        }
        ids
    }

    /// Does one random thing to one of the client's pods, or starts another pod.
    pub fn step(&mut self) {
        let choice = self.random.usize(..20);
        if self.pods.is_empty() || (choice < 4 && self.pods.len() < MAX_PODS) {
            return self.run_pod();
        }

        // The pod is out of the list during the step, so that it can be borrowed beside `self`.
        let mut known = self.pods.swap_remove(self.random.usize(..self.pods.len()));
        let app = self.random.choice(0..known.apps.len());
        match (choice, app) {
            (4, _) => return self.remove_pod(&known.pod.id),
            (5, _) => {
                self.retry(|cri| cri.try_stop_pod(&known.pod.id));
                known.was_stopped = true;
            }
            (6, _) => self.pull_or_remove_image(),
            (7..=9, Some(app)) => self.stop_app(&mut known.apps[app]),
            (10, Some(app)) => {
                let id = known.apps.swap_remove(app).id;
                self.retry(|cri| cri.try_remove(&id));
            }
            (11..=12, Some(app)) => self.exec(&known.pod, &known.apps[app]),
            (13..=14, _) => self.check_pod(&mut known),
            _ => self.add_app(&mut known),
        }
        self.pods.push(known);
    }

    /// Asserts that the daemon reports the client's pods, apps and image as the client knows them.
    pub fn check(&mut self) {
        let mut pods = std::mem::take(&mut self.pods);
        for known in &mut pods {
            self.check_pod(known);
        }
        self.pods = pods;

        // The connection may still be that to a daemon which has been killed.
        self.cri.wait_until_serving();
        let image = self.image_name();
        let is_listed = self.cri.image(&image).is_some();
        assert_eq!(is_listed, self.has_image, "the image {image}");
    }

    /// Removes the client's pods and its image.
    pub fn clean_up(mut self) {
        for known in std::mem::take(&mut self.pods) {
            self.remove_pod(&known.pod.id);
        }
        self.cri.remove_image(&self.image_name());
    }

    /// Repeats a call until it succeeds. One call in three begins with a try whose deadline is so
    /// short that the client may give up while the daemon is at work.
    #[track_caller]
    fn retry<T>(&mut self, call: impl Fn(&Cri) -> Result<T, Status>) -> T {
        if self.random.usize(..3) == 0 {
            let deadline = Duration::from_millis(self.random.u64(1..30));
            if let Ok(answer) = call(&self.cri.with_deadline(deadline)) {
                return answer;
            }
        }
        until("a call succeeds", || call(&self.cri))
    }

    fn new_name(&mut self) -> String {
        self.names_used += 1;
        format!("{}-{}", self.name, self.names_used)
    }

    fn image_name(&self) -> String {
        format!("lab/{}", self.name)
    }

    /// Returns what has been done to a pod. Call this after the answer that is to be explained,
    /// since a supervisor can be killed at any moment.
    fn history(&self, known: &KnownPod) -> PodHistory {
        PodHistory {
            was_stopped: known.was_stopped,
            was_killed: self.killed_pods.contains(&known.pod.id),
        }
    }

    fn run_pod(&mut self) {
        let mut config = request::pod(&self.new_name());
        if self.random.bool() {
            config = config.on_host_network();
        }
        let pod = self.retry(|cri| try_run_pod(cri, &config));
        self.pods.push(KnownPod {
            pod,
            was_stopped: false,
            apps: Vec::new(),
        });
    }

    fn remove_pod(&mut self, id: &str) {
        self.retry(|cri| cri.try_remove_pod(id));
    }

    fn pull_or_remove_image(&mut self) {
        let name = self.image_name();
        if self.has_image {
            self.retry(|cri| cri.try_remove_image(&name));
        } else {
            self.retry(|cri| cri.try_pull(&name, None));
        }
        self.has_image = !self.has_image;
    }

    fn add_app(&mut self, known: &mut KnownPod) {
        let script = Script::random(&mut self.random);
        let config = script.app(&self.new_name());
        let Some(id) = self.retry(|cri| try_create(cri, &known.pod, &config)) else {
            let pod = self.history(known);
            assert!(
                pod.was_stopped || pod.was_killed,
                "{:?} has stopped",
                known.pod
            );
            return;
        };

        let status = self.retry(|cri| try_start(cri, &id));
        let mut exit = None;
        if status.reason == "StartError" {
            let pod = self.history(known);
            let disk_was_full = status.message.contains("No space left")
                || status.message.contains("the disk may be full");
            assert!(
                disk_was_full || pod.was_stopped || pod.was_killed,
                "{status:?}"
            );
            exit = Some(status);
        }
        let mut pid = None;
        if script.runs_until_stopped() {
            pid = Some(self.retry(|cri| cri.try_pid(&id)));
        }
        known.apps.push(KnownApp {
            id,
            script,
            pid,
            was_stopped: false,
            exit,
        });
    }

    fn stop_app(&mut self, app: &mut KnownApp) {
        // An app has no handler for SIGTERM until it has printed its first line.
        until("the app has printed a line or has exited", || {
            let status = self.cri.try_status(&app.id)?;
            if status.finished_at == 0 && Log::read(&status.log_path).stdout.is_empty() {
                return Err(Status::unknown("not yet"));
            }
            Ok(())
        });
        self.retry(|cri| cri.try_stop(&app.id, 100));
        app.was_stopped = true;
    }

    fn exec(&mut self, pod: &Pod, app: &KnownApp) {
        let answer = self.retry(|cri| match cri.try_exec(&app.id, &["echo", "here"], 60) {
            Ok(answer) => Ok(Some(answer)),
            Err(_) if cri.try_status(&app.id)?.finished_at != 0 => Ok(None),
            Err(error) => Err(error),
        });
        // The command is killed if its app ends meanwhile.
        let may_have_ended = !app.script.runs_until_stopped() || self.killed_pods.contains(&pod.id);
        if let Some(answer) = answer
            && !may_have_ended
        {
            assert_eq!(answer.exit_code, 0);
            assert_eq!(answer.stdout, b"here\n");
        }
    }

    fn check_pod(&mut self, known: &mut KnownPod) {
        let status = self.retry(|cri| assert_found(cri.try_pod_status(&known.pod.id)));
        let pod = self.history(known);
        if status.state() == PodSandboxState::SandboxReady {
            assert!(!pod.was_stopped, "a stopped pod is ready: {status:?}");
        } else {
            assert!(
                pod.was_stopped || pod.was_killed,
                "a pod is not ready: {status:?}"
            );
        }

        for index in 0..known.apps.len() {
            let id = &known.apps[index].id;
            let pid = self.retry(|cri| assert_found(cri.try_pid(id)));
            let status = self.retry(|cri| assert_found(cri.try_status(id)));
            let pod = self.history(known);
            known.apps[index].check(pid, status, pod);
        }
    }
}

/// Tries to start a pod. If an earlier try has left a dead pod of the same name, this removes that
/// pod, as kubelet would, and fails.
fn try_run_pod(cri: &Cri, config: &PodSandboxConfig) -> Result<Pod, Status> {
    let outcome = cri.try_run_pod(config.clone());
    if let Err(error) = &outcome
        && error.code() == Code::AlreadyExists
    {
        let id = error.message().rsplit(' ').next().unwrap();
        // If that pod were ready, the daemon should have returned it.
        let state = cri.try_pod_status(id)?.state();
        assert_ne!(state, PodSandboxState::SandboxReady, "{error}");
        cri.try_remove_pod(id)?;
    }
    outcome
}

/// Tries to create an app, and returns its ID. Returns `None` if the pod has ended without it.
fn try_create(cri: &Cri, pod: &Pod, config: &ContainerConfig) -> Result<Option<String>, Status> {
    match cri.try_create(pod, config.clone()) {
        Ok(id) => Ok(Some(id)),
        Err(error) if error.message().ends_with("the pod is not running") => {
            // An earlier try may have created the app before the pod ended.
            let apps = cri.try_apps()?;
            let created = apps.into_iter().find(|app| app.metadata == config.metadata);
            Ok(created.map(|app| app.id))
        }
        Err(error) => Err(error),
    }
}

/// Tries to start an app, and returns its status. It fails only if the app has still not been
/// started, by this try or an earlier one.
fn try_start(cri: &Cri, id: &str) -> Result<ContainerStatus, Status> {
    let started = cri.try_start(id);
    let status = cri.try_status(id)?;
    if status.state() == ContainerState::ContainerCreated {
        return Err(started.unwrap_err());
    }
    Ok(status)
}

/// Asserts that a call has not failed with `NotFound`, and returns its outcome. A pod or an app
/// that the daemon has confirmed must never be missing, even for a moment.
fn assert_found<T>(outcome: Result<T, Status>) -> Result<T, Status> {
    if let Err(error) = &outcome {
        assert_ne!(error.code(), Code::NotFound, "{error}");
    }
    outcome
}
