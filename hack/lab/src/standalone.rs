//! A kubelet without an API server, which runs static pods. In the test VM it takes a fraction of a cluster's time.

use serde_json::{Value, json};

use crate::Cri;
use crate::api::ContainerState;
use crate::cluster::{serve_kubelet, stop_kubelet};
use crate::registry::{Registry, Response};
use crate::shell::{until, write};

const MANIFESTS: &str = "/run/cluster/manifests";

/// Dropping it stops kubelet.
pub struct Kubelet<'a> {
    cri: &'a Cri,
}

/// The one app of a static pod.
pub struct App {
    /// Its ID in CRI.
    pub id: String,
    /// Any server would do. This one answers the app's liveness probe, and can be made to fail it.
    health: Registry,
}

impl<'a> Kubelet<'a> {
    /// `cri` is the client of the node's runtime.
    pub fn start(cri: &'a Cri) -> Self {
        std::fs::create_dir_all(MANIFESTS).unwrap();
        serve_kubelet(
            json!({"staticPodPath": MANIFESTS, "runtimeRequestTimeout": "15m"}),
            "",
        );
        Self { cri }
    }

    /// Runs a pod with one app, which is never restarted, and waits until that has started. The pod takes the app's name.
    #[track_caller]
    pub fn run(&self, mut app: Value, volumes: &[Value]) -> App {
        let name = app["name"].as_str().unwrap().to_owned();
        let health = Registry::start();
        let (host, port) = health.host.split_once(':').unwrap();
        app["livenessProbe"] = json!({
            "httpGet": {"host": host, "port": port.parse::<u16>().unwrap(), "path": "/v2/"},
            "periodSeconds": 2, "timeoutSeconds": 300, "failureThreshold": 1,
        });
        let spec = json!({"restartPolicy": "Never", "terminationGracePeriodSeconds": 600, "containers": [app], "volumes": volumes});
        let pod =
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec});
        // kubelet skips hidden files, so it never reads half of this one.
        write(format!("{MANIFESTS}/.draft"), pod.to_string());
        std::fs::rename(
            format!("{MANIFESTS}/.draft"),
            format!("{MANIFESTS}/{name}.json"),
        )
        .unwrap();

        let id = until(&format!("the app {name} has started"), || {
            let mut apps = self.cri.apps().into_iter();
            match apps.find(|app| {
                app.metadata
                    .as_ref()
                    .is_some_and(|metadata| metadata.name == name)
            }) {
                Some(app) if app.state() != ContainerState::ContainerCreated => Ok(app.id),
                Some(_) => Err("it is created"),
                None => Err("it does not exist"),
            }
        });
        App { id, health }
    }

    /// Has kubelet stop an app, and returns its exit code. Removing the manifest would take the status and the log too.
    #[track_caller]
    pub fn stop(&self, app: &App) -> i32 {
        app.health
            .meddle(|_, _| Response::new(500, "it is time to stop"));
        self.cri.wait_for_exit(&app.id).exit_code
    }
}

impl Drop for Kubelet<'_> {
    fn drop(&mut self) {
        stop_kubelet();
    }
}
