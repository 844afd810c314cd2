//! Runs cases in a node, one after another, and notes all that can be observed of each.

use std::collections::BTreeSet;

use super::case::{AppChoice, Case, PodChoice};
use super::{images, requests, scratch};
use crate::Status;
use crate::api::{ContainerConfig, ContainerState, ContainerStatus};
use crate::client::Pod;
use crate::image::Image;
use crate::log::Log;
use crate::shell::until;
use crate::twin::host_mounts::HostMounts;
use crate::twin::{Side, inside, mounts};

/// How long an app is given to stop, which is enough even in the test VM. An app that gets its stop
/// signal ends at once.
const GRACE_SECONDS: i64 = 60;

/// The name of the CRI call that has failed, and its error.
type Refusal = (&'static str, Status);

/// Runs the cases of one node, and keeps what they can share.
pub struct Observer<'a> {
    side: &'a Side,
    base_image: Image,
    /// The last case's pod, which the next one uses too if it asks for the same.
    pod: Option<(Vec<PodChoice>, Pod)>,
    /// The IDs of the images that have been pulled.
    pulled: BTreeSet<String>,
    host_mounts: HostMounts,
}

impl<'a> Observer<'a> {
    /// Prepares the node for cases.
    pub fn new(side: &'a Side) -> Self {
        scratch::mount();
        Self {
            side,
            base_image: images::base_image(),
            pod: None,
            pulled: BTreeSet::new(),
            host_mounts: HostMounts::read(),
        }
    }

    /// Runs a case, makes its notes, and undoes any mounts that it has left on the node.
    pub fn observe(&mut self, case: &Case) {
        let side = self.side;
        for fact in case.facts() {
            side.fact(fact);
        }
        scratch::reset();
        match self.run(case) {
            Ok(()) => side.note("outcome", "ran"),
            Err((step, status)) => {
                side.note("outcome", "refused");
                side.note("refused at", step);
                side.note("code of the refusal", format!("{:?}", status.code()));
                side.remark(status.message());
            }
        }
        side.note("host: mounts afterwards", self.host_mounts.changes());
        self.host_mounts.restore();
    }

    fn run(&mut self, case: &Case) -> Result<(), Refusal> {
        let image = self.pull(case).map_err(|status| ("PullImage", status))?;
        let mut pod = self
            .pod_for(case)
            .map_err(|status| ("RunPodSandbox", status))?;
        // kubelet describes the pod again in each request, and calls it privileged if any of its
        // apps is.
        if case.app.contains(&AppChoice::Privileged) {
            pod.config.security().privileged = true;
        }
        let config = requests::app(&case.app, &pod.config, &image);
        self.run_app(&pod, config)
    }

    /// Pulls the case's image unless an earlier case has, and returns the image's status.
    fn pull(&mut self, case: &Case) -> Result<crate::api::Image, Status> {
        let image = images::image(&self.base_image, &case.image);
        let id = image.id();
        if !self.pulled.contains(&id) {
            let name = format!("twin/case:{}", &id["sha256:".len()..]);
            self.side.registry.push(&name, &image);
            self.side.try_pull(&name, None)?;
            self.pulled.insert(id.clone());
        }
        let image = self.side.image(&id).unwrap();
        self.side.note(
            "image: user",
            format!("{:?} {:?}", image.uid, image.username),
        );
        Ok(image)
    }

    /// Returns the last case's pod if this case asks for the same, and otherwise replaces it.
    fn pod_for(&mut self, case: &Case) -> Result<Pod, Status> {
        if let Some((choices, pod)) = self.pod.take() {
            if choices == case.pod {
                self.pod = Some((choices, pod.clone()));
                return Ok(pod);
            }
            self.side.remove_pod(&pod.id);
        }
        let pod = self.side.try_run_pod(requests::pod(&case.pod))?;
        self.pod = Some((case.pod.clone(), pod.clone()));
        Ok(pod)
    }

    fn run_app(&self, pod: &Pod, config: ContainerConfig) -> Result<(), Refusal> {
        let side = self.side;
        let log_path = format!("{}/{}", pod.config.log_directory, config.log_path);
        let id = side
            .try_create(pod, config)
            .map_err(|status| ("CreateContainer", status))?;
        let started = side.try_start(&id);
        if started.is_ok() {
            self.observe_app(&id, &log_path);
        }
        side.remove(&id);
        let _ = std::fs::remove_file(log_path);
        started.map_err(|status| ("StartContainer", status))
    }

    /// Notes what a started app and an exec in it see, and then stops the app and notes its status.
    fn observe_app(&self, id: &str, log_path: &str) {
        let side = self.side;
        let log = until("the probe has looked or has ended", || {
            let has_exited = side.status(id).state() == ContainerState::ContainerExited;
            let log = Log::read(log_path);
            if has_exited || log.stdout.ends_with(inside::WAITING) {
                Ok(log)
            } else {
                Err(log.stderr)
            }
        });
        inside::note_all(side, "app", id, &log.stdout);
        side.note("app: stderr", log.stderr);
        let spread = self.host_mounts.changes();
        if !spread.is_empty() {
            side.fact("a mount has spread to the host");
        }
        side.note("host: mounts meanwhile", spread);

        self.observe_exec(id);
        side.stop(id, GRACE_SECONDS);
        note_status(side, &side.status(id));
    }

    /// Runs the probe as an exec in the app, and notes what it sees.
    fn observe_exec(&self, id: &str) {
        let side = self.side;
        match side.try_exec(id, &["/probe", "once"], 0) {
            Ok(exec) => {
                inside::note_all(side, "exec", id, &String::from_utf8_lossy(&exec.stdout));
                side.note("exec: exit code", exec.exit_code);
            }
            Err(status) => {
                side.note("exec: exit code", "refused");
                side.remark(status.message());
            }
        }
    }
}

fn note_status(side: &Side, status: &ContainerStatus) {
    side.note("status: state", status.state().as_str_name());
    side.note("status: exit code", status.exit_code);
    side.note("status: reason", &status.reason);
    side.note("status: stop signal", status.stop_signal().as_str_name());
    side.note("status: user", format!("{:?}", status.user));
    let resources = status
        .resources
        .as_ref()
        .and_then(|resources| resources.linux.as_ref());
    side.note("status: resources", format!("{resources:?}"));
    for (index, mount) in status.mounts.iter().enumerate() {
        side.note(
            format!("status: mount {index}"),
            mounts::without_ids(&format!("{mount:?}")),
        );
    }
}
