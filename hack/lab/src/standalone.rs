//! Runs static pods under a kubelet that has no API server. In the test VM, that takes a fraction
//! of the time that a cluster does.

use serde_json::{Value, json};

use crate::Cri;
use crate::api::{Container, ContainerState};
use crate::cluster::{serve_kubelet, stop_kubelet};
use crate::registry::{Registry, Response};
use crate::shell::{until, write};

const MANIFESTS: &str = "/run/cluster/manifests";

/// A running kubelet, which is stopped when this is dropped.
pub struct Kubelet<'a> {
    cri: &'a Cri,
}

/// The one app of a static pod.
pub struct App {
    /// The app's ID in CRI.
    pub id: String,
    /// The server that answers the app's liveness probe. It is a registry only because a registry
    /// can be made to fail.
    health: Registry,
}

impl<'a> Kubelet<'a> {
    /// Starts kubelet. `cri` is the client of the node's runtime.
    pub fn start(cri: &'a Cri) -> Self {
        std::fs::create_dir_all(MANIFESTS).unwrap();
        serve_kubelet(
            json!({"staticPodPath": MANIFESTS, "runtimeRequestTimeout": "15m"}),
            "",
        );
        Self { cri }
    }

    /// Runs a pod with one app, which is never restarted, and waits until the app has started. The
    /// pod takes the app's name.
    #[track_caller]
    pub fn run(&self, app: Value, volumes: &[Value]) -> App {
        self.run_with_spec(app, json!({"volumes": volumes}))
    }

    /// Does what [`Self::run`] does, for a pod that has further settings in `spec`.
    #[track_caller]
    pub fn run_with_spec(&self, mut app: Value, mut spec: Value) -> App {
        let name = app["name"].as_str().unwrap().to_owned();
        let health = Registry::start();
        app["livenessProbe"] = liveness_probe(&health);
        spec["containers"] = json!([app]);
        spec["restartPolicy"] = "Never".into();
        spec["terminationGracePeriodSeconds"] = 600.into();
        let pod =
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec});
        write_manifest(&name, &pod);
        let id = self.wait_for_start(&name);
        App { id, health }
    }

    /// Waits until the app of this name has started, and returns its ID.
    #[track_caller]
    fn wait_for_start(&self, name: &str) -> String {
        let has_name = |app: &Container| {
            app.metadata
                .as_ref()
                .is_some_and(|metadata| metadata.name == name)
        };
        until(&format!("the app {name} has started"), || {
            match self.cri.apps().into_iter().find(has_name) {
                Some(app) if app.state() != ContainerState::ContainerCreated => Ok(app.id),
                Some(_) => Err("it is created"),
                None => Err("it does not exist"),
            }
        })
    }

    /// Has kubelet stop an app by failing its liveness probe, and returns its exit code. Removing
    /// the manifest instead would remove the app's status and log too.
    #[track_caller]
    pub fn stop(&self, app: &App) -> i32 {
        app.health
            .filter_responses(|_, _| Response::new(500, "it is time to stop"));
        self.cri.wait_for_exit(&app.id).exit_code
    }
}

impl Drop for Kubelet<'_> {
    fn drop(&mut self) {
        stop_kubelet();
    }
}

/// Returns a probe that succeeds for as long as `server` answers with success.
fn liveness_probe(server: &Registry) -> Value {
    let (host, port) = server.host.split_once(':').unwrap();
    json!({
        "httpGet": {"host": host, "port": port.parse::<u16>().unwrap(), "path": "/v2/"},
        "periodSeconds": 2,
        "timeoutSeconds": 300,
        "failureThreshold": 1,
    })
}

fn write_manifest(name: &str, pod: &Value) {
    // kubelet skips hidden files, so it never reads a half-written manifest.
    let hidden = format!("{MANIFESTS}/.draft");
    write(&hidden, pod.to_string());
    std::fs::rename(hidden, format!("{MANIFESTS}/{name}.json")).unwrap();
}
