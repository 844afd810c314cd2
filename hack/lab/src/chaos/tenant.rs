//! One caller, which retries as kubelet does, and remembers all that it has been told.

use std::time::Duration;

use fastrand::Rng;

use super::Doomed;
use crate::api::{ContainerState, ContainerStatus, PodSandboxState};
use crate::client::Pod;
use crate::image::{Image, Layer};
use crate::log::Log;
use crate::shell::until;
use crate::{Code, Cri, Node, Status, request};

const KILLED: i32 = 137;

pub struct Tenant<'a> {
    name: String,
    cri: Cri,
    random: Rng,
    doomed: &'a Doomed,
    pods: Vec<KnownPod>,
    names_used: usize,
    has_image: bool,
}

struct KnownPod {
    pod: Pod,
    was_stopped: bool,
    apps: Vec<KnownApp>,
}

/// Each prints numbered lines, then their count on standard error, and exits with its own code.
struct KnownApp {
    id: String,
    code: i32,
    /// Of one that runs until it is stopped.
    process: Option<i64>,
    was_stopped: bool,
    exit: Option<ContainerStatus>,
}

impl<'a> Tenant<'a> {
    pub fn new(name: String, node: &Node, random: Rng, doomed: &'a Doomed) -> Self {
        let image = Image::empty().layer(Layer::default().file("name", name.repeat(50_000)));
        node.registry.push(&format!("lab/{name}:latest"), &image);
        Self {
            name,
            cri: (**node).clone(),
            random,
            doomed,
            pods: Vec::new(),
            names_used: 0,
            has_image: false,
        }
    }

    pub fn ids(&self) -> Vec<String> {
        let of_pod = |known: &KnownPod| {
            known
                .apps
                .iter()
                .map(|app| app.id.clone())
                .chain([known.pod.id.clone()])
                .collect::<Vec<_>>()
        };
        self.pods.iter().flat_map(of_pod).collect()
    }

    pub fn step(&mut self) {
        let (choice, pod, app) = (
            self.random.usize(..20),
            self.random.usize(..1000),
            self.random.usize(..1000),
        );
        if self.pods.is_empty() || (choice < 4 && self.pods.len() < 4) {
            return self.run_pod();
        }
        let mut known = self.pods.swap_remove(pod % self.pods.len());
        let app = app.checked_rem(known.apps.len());
        match (choice, app) {
            (4, _) => return self.remove_pod(&known.pod.id),
            (5, _) => {
                self.insist(|cri| cri.try_stop_pod(&known.pod.id));
                known.was_stopped = true;
            }
            (6, _) => self.change_image(),
            (7..=9, Some(app)) => self.stop_app(&mut known.apps[app]),
            (10, Some(app)) => {
                let id = known.apps.swap_remove(app).id;
                self.insist(|cri| cri.try_remove(&id));
            }
            (11..=12, Some(app)) => self.exec(&known.pod, &known.apps[app]),
            (13..=14, _) => self.check_pod(&mut known),
            _ => self.add_app(&mut known),
        }
        self.pods.push(known);
    }

    pub fn check(&mut self) {
        let mut pods = std::mem::take(&mut self.pods);
        pods.iter_mut().for_each(|known| self.check_pod(known));
        self.pods = pods;
        assert_eq!(
            self.cri.image(&format!("lab/{}", self.name)).is_some(),
            self.has_image,
            "the image {}",
            self.name
        );
    }

    pub fn leave(mut self) {
        std::mem::take(&mut self.pods)
            .iter()
            .for_each(|known| self.remove_pod(&known.pod.id));
        self.cri.remove_image(&format!("lab/{}", self.name));
    }

    /// The first try often has a deadline that is too short.
    #[track_caller]
    fn insist<T>(&mut self, call: impl Fn(&Cri) -> Result<T, Status>) -> T {
        let deadline =
            (self.random.usize(..3) == 0).then(|| Duration::from_millis(self.random.u64(1..30)));
        let hasty = deadline.and_then(|deadline| call(&self.cri.within(deadline)).ok());
        hasty.unwrap_or_else(|| until("a call succeeds", || call(&self.cri)))
    }

    fn new_name(&mut self) -> String {
        self.names_used += 1;
        format!("{}-{}", self.name, self.names_used)
    }

    fn is_doomed(&self, pod: &Pod) -> bool {
        self.doomed.lock().unwrap().contains(&pod.id)
    }

    fn run_pod(&mut self) {
        let config = request::pod(&self.new_name());
        let config = if self.random.bool() {
            config.on_host_network()
        } else {
            config
        };
        let pod = self.insist(|cri| {
            let outcome = cri.try_run_pod(config.clone());
            // An earlier try is in the way. It must be a dead one, or this one would have joined it.
            if let Some(taken) = outcome
                .as_ref()
                .err()
                .filter(|status| status.code() == Code::AlreadyExists)
            {
                let id = taken.message().rsplit(' ').next().unwrap();
                assert_ne!(
                    cri.try_pod_status(id)?.state(),
                    PodSandboxState::SandboxReady,
                    "{taken}"
                );
                cri.try_remove_pod(id)?;
            }
            outcome
        });
        self.pods.push(KnownPod {
            pod,
            was_stopped: false,
            apps: Vec::new(),
        });
    }

    fn remove_pod(&mut self, id: &str) {
        self.insist(|cri| cri.try_remove_pod(id));
    }

    fn change_image(&mut self) {
        let name = format!("lab/{}", self.name);
        self.has_image = !self.has_image;
        if self.has_image {
            self.insist(|cri| cri.try_pull(&name, None));
        } else {
            self.insist(|cri| cri.try_remove_image(&name));
        }
    }

    fn add_app(&mut self, known: &mut KnownPod) {
        let (name, code, stays) = (
            self.new_name(),
            self.random.i32(..).rem_euclid(100),
            self.random.bool(),
        );
        let script = match stays {
            true => {
                "trap stop=1 TERM; until [ $stop ]; do echo $((i += 1)); usleep 100000; done".into()
            }
            false => format!("i={}; seq $i", self.random.usize(1..20_000)),
        };
        let (config, pod) = (
            request::app(&name, &format!("{script}; echo $i >&2; exit {code}")),
            &known.pod,
        );
        let created = self.insist(|cri| match cri.try_create(pod, config.clone()) {
            // An earlier try may have got in before the pod's end.
            Err(status) if status.message().ends_with("the pod is not running") => Ok(cri
                .try_apps()?
                .into_iter()
                .find(|app| app.metadata == config.metadata)
                .map(|app| app.id)),
            created => created.map(Some),
        });
        let Some(id) = created else {
            return assert!(
                known.was_stopped || self.is_doomed(pod),
                "{pod:?} has stopped"
            );
        };
        let status = self.insist(|cri| {
            let (started, status) = (cri.try_start(&id), cri.try_status(&id)?);
            if status.state() == ContainerState::ContainerCreated {
                Err(started.unwrap_err())
            } else {
                Ok(status)
            }
        });
        let is_full = ["No space left", "the disk may be full"]
            .iter()
            .any(|words| status.message.contains(words));
        let may_fail = is_full || known.was_stopped || self.is_doomed(pod);
        assert!(status.reason != "StartError" || may_fail, "{status:?}");
        let process = stays.then(|| self.insist(|cri| cri.try_pid(&id)));
        let exit = (status.reason == "StartError").then_some(status);
        known.apps.push(KnownApp {
            id,
            code,
            process,
            was_stopped: false,
            exit,
        });
    }

    fn stop_app(&mut self, app: &mut KnownApp) {
        // Until its first line, it has no handler for the signal.
        until("the app has begun", || {
            let status = self.cri.try_status(&app.id)?;
            let has_begun =
                status.finished_at != 0 || !Log::read(&status.log_path).stdout.is_empty();
            has_begun
                .then_some(())
                .ok_or_else(|| Status::unknown("not yet"))
        });
        self.insist(|cri| cri.try_stop(&app.id, 100));
        app.was_stopped = true;
    }

    fn exec(&mut self, pod: &Pod, app: &KnownApp) {
        let answer = self.insist(|cri| match cri.try_exec(&app.id, &["echo", "here"], 60) {
            Err(_) if cri.try_status(&app.id)?.finished_at != 0 => Ok(None),
            answer => answer.map(Some),
        });
        if let Some(answer) = answer.filter(|_| app.process.is_some() && !self.is_doomed(pod)) {
            assert_eq!(
                (answer.exit_code, answer.stdout.as_slice()),
                (0, &b"here\n"[..])
            );
        }
    }

    fn check_pod(&mut self, known: &mut KnownPod) {
        let is_ready = self
            .insist(|cri| found(cri.try_pod_status(&known.pod.id)))
            .state()
            == PodSandboxState::SandboxReady;
        assert!(
            is_ready != known.was_stopped || (!is_ready && self.is_doomed(&known.pod)),
            "{:?}",
            known.pod
        );
        for app in &mut known.apps {
            let (pid, status) = self.insist(|cri| {
                Ok((
                    found(cri.try_pid(&app.id))?,
                    found(cri.try_status(&app.id))?,
                ))
            });
            if let Some(told) = &app.exit {
                assert_eq!(&status, told, "an exit has changed");
                continue;
            }
            let log = Log::read(&status.log_path);
            let whole_lines = log
                .stdout
                .split_inclusive('\n')
                .filter_map(|line| line.strip_suffix('\n'));
            assert!(
                whole_lines
                    .zip(1..)
                    .all(|(line, number)| line == number.to_string()),
                "a gap in {}",
                status.log_path
            );
            if status.finished_at == 0 {
                assert!(
                    !known.was_stopped
                        && !app.was_stopped
                        && app.process.is_none_or(|before| before == pid),
                    "{status:?}"
                );
                continue;
            }
            if status.exit_code == app.code {
                assert!(
                    app.process.is_none() || app.was_stopped,
                    "it was disturbed: {status:?}"
                );
                assert_eq!(
                    log.stdout.lines().count().to_string(),
                    log.stderr.trim(),
                    "the end of {}",
                    status.log_path
                );
            } else {
                assert!(
                    self.is_doomed(&known.pod) || (known.was_stopped && status.exit_code == KILLED),
                    "{status:?}"
                );
            }
            app.exit = Some(status);
        }
    }
}

/// What a caller was told of is never missing, not even for a moment.
fn found<T>(outcome: Result<T, Status>) -> Result<T, Status> {
    outcome.inspect_err(|status| assert_ne!(status.code(), Code::NotFound, "{status}"))
}
