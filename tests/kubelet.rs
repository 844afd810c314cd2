//! Tests that an unmodified kubelet runs pods.

use lab::cluster::{Cluster, container};
use lab::shell::{try_sh, until};
use lab::{Init, in_node, leftovers, sh};
use serde_json::{Value, json};

/// Returns the spec of a pod in which an init container and a writer fill a volume, and a server
/// serves it.
fn web_pod() -> Value {
    let sharing = |name: &str, script: &str| {
        let mut app = container(name, script);
        app["volumeMounts"] = json!([{"name": "shared", "mountPath": "/shared"}]);
        app
    };

    let setup = sharing(
        "setup",
        "echo prepared >/shared/index.html; echo setup done",
    );
    let writer = sharing(
        "writer",
        "echo writer started; echo written >>/shared/index.html; touch /shared/ready; \
         exec sleep 1000",
    );
    let mut server = sharing(
        "server",
        "echo server started >&2; exec httpd -f -h /shared",
    );
    server["readinessProbe"] = json!({
        "exec": {"command": ["test", "-e", "/shared/ready"]},
        "periodSeconds": 1,
        "timeoutSeconds": 30,
    });
    server["resources"] = json!({"limits": {"memory": "48Mi"}});

    let volumes = json!([{"name": "shared", "emptyDir": {}}]);
    json!({"initContainers": [setup], "containers": [server, writer], "volumes": volumes})
}

#[test]
fn a_pod_runs_restarts_an_app_and_leaves_nothing_behind() {
    in_node(Init::Systemd, |node| {
        node.remove_image("busybox");
        let cluster = Cluster::start(json!({}));
        cluster.run("web", web_pod());

        let address = cluster.get("pod web", ".status.podIP");
        let fetch = || {
            until("the pod answers", || {
                try_sh(&format!("curl --silent --fail http://{address}"))
            })
        };

        assert_eq!(fetch(), "prepared\nwritten");

        for (app, record) in [
            ("setup", "stdout F setup done"),
            ("writer", "stdout F writer started"),
            ("server", "stderr F server started"),
        ] {
            assert_eq!(
                sh(&format!(
                    "cut -d ' ' -f 2- /var/log/pods/default_web_*/{app}/0.log"
                )),
                record
            );
        }

        // The server has its memory limit, and the pod's unit is in the slice that kubelet has made
        // for it.
        let status = ".status.containerStatuses[?(@.name==\"server\")]";
        let id = cluster.get("pod web", &format!("{status}.containerID"));
        let id = id.strip_prefix("nacelle://").unwrap();
        let limit = "cat /sys/fs/cgroup/memory.max 2>/dev/null || \
                     cat /sys/fs/cgroup/memory/memory.limit_in_bytes";
        assert_eq!(node.exec(id, limit), (48 << 20).to_string());

        let [pod] = &node.pods()[..] else {
            panic!("{:?}", node.pods())
        };
        let slice = sh(&format!(
            "systemctl show --value --property Slice {}",
            lab::client::unit_of(&pod.id)
        ));
        let uid = cluster.get("pod web", ".metadata.uid").replace('-', "_");
        assert_eq!(slice, format!("kubepods-burstable-pod{uid}.slice"));

        // kubelet restarts a killed app in the same pod.
        sh(&format!("kill -KILL {}", node.pid(id)));
        cluster.wait_for("pod web", &format!("{status}.restartCount"), "1");
        cluster.wait_for("pod web", &format!("{status}.ready"), "true");
        assert_eq!(
            cluster.get(
                "pod web",
                &format!("{status}.lastState.terminated.exitCode")
            ),
            "137"
        );
        assert_eq!(
            node.pods().iter().map(|it| &it.id).collect::<Vec<_>>(),
            [&pod.id]
        );
        assert_eq!(fetch(), "prepared\nwritten");

        // kubelet removes the stopped pod at its next garbage collection.
        cluster.kubectl("delete pod web");
        until("nothing is left", || {
            let left = leftovers::find();
            if left.is_empty() { Ok(()) } else { Err(left) }
        });
    });
}
