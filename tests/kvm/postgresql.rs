//! Tests a real database in a virtual machine, under kubelet.

use lab::cluster::Cluster;
use lab::image::Layer;
use lab::node::{is_emulated, nacelle};
use lab::shell::hang_timeout;
use lab::{Init, debian, flavour, in_node};
use serde_json::json;

#[test]
fn postgresql_initialises_and_serves_pgbench() {
    in_node(Init::Systemd, |node| {
        // The packages' install scripts would have made these. Without the link, initdb looks for it
        // some 84,000 times, and the file server is asked each time.
        let configured = Layer::default()
            .symlink("etc/localtime", "/usr/share/zoneinfo/Etc/UTC")
            .file(
                "etc/passwd",
                "postgres:x:999:999::/var/lib/postgresql:/bin/sh\n",
            )
            .file("etc/group", "postgres:x:999:\n");
        let path = format!(
            "PATH={}:/usr/bin",
            debian::directory_of("postgresql", "initdb")
        );
        let image = debian::image("postgresql")
            .layer(configured)
            .with("Env", json!([path, "PGDATA=/var/lib/postgresql/data"]))
            .with("User", "999")
            .with("StopSignal", "SIGINT");
        node.publish("library/postgresql:latest", &image);

        let cluster = Cluster::start(json!({}));
        flavour::build_bootable(&nacelle(), "kvm", "");
        super::add_runtime_class_with_overhead(&cluster);

        let app = |name: &str, command: &[&str]| {
            json!({
                "name": name,
                "image": "postgresql",
                "command": command,
                "resources": {"limits": {"memory": "384Mi"}},
                "securityContext": {"readOnlyRootFilesystem": true},
                "volumeMounts": [
                    {"name": "data", "mountPath": "/var/lib/postgresql"},
                    {"name": "socket", "mountPath": "/var/run/postgresql"},
                ],
            })
        };
        let mut server = app("server", &["postgres"]);
        server["readinessProbe"] = json!({
            "exec": {"command": ["pg_isready", "--timeout", "0"]},
            "periodSeconds": if is_emulated() { 120 } else { 5 },
            "timeoutSeconds": hang_timeout().as_secs(),
        });
        let pod = json!({
            "runtimeClassName": "kvm",
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": hang_timeout().as_secs(),
            "securityContext": {"fsGroup": 2000, "seccompProfile": {"type": "RuntimeDefault"}},
            "initContainers": [app("initdb", &["initdb", "--auth", "trust"])],
            "containers": [server],
            "volumes": [
                {"name": "data", "emptyDir": {}},
                {"name": "socket", "emptyDir": {"medium": "Memory"}},
            ],
        });
        cluster.create("postgresql", pod);
        cluster.wait_until_ready("postgresql");

        let run = |script: &str| cluster.exec("postgresql", script);
        let report =
            run("pgbench --initialize --quiet 2>&1 && pgbench --client 2 --transactions 50");
        assert!(report.contains("actually processed: 100/100"), "{report}");
        let count =
            "psql --no-align --tuples-only --command 'select count(*) from pgbench_history'";
        assert_eq!(run(count), "100");

        assert_eq!(cluster.stop("postgresql"), 0);
        assert!(
            cluster
                .log("postgresql")
                .contains("database system is shut down")
        );
        cluster.kubectl("delete pod postgresql");
    });
}
