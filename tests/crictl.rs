//! Tests a pod's whole life through crictl, under each launcher.

use lab::shell::{try_sh, until, write};
use lab::{Init, Node, in_node, leftovers, sh};
use serde_json::{Value, json};

/// Returns the `linux` field of a request that gives each app a PID namespace of its own.
fn with_own_pids() -> Value {
    json!({"security_context": {"namespace_options": {"pid": 1}}})
}

/// Runs the pod `web`, and returns its ID.
fn run_pod() -> String {
    let config = json!({
        "metadata": {"name": "web", "namespace": "lab", "uid": "1"},
        "log_directory": "/var/log/pods/web",
        "linux": with_own_pids(),
    });
    write("/run/pod.json", config.to_string());
    sh("crictl runp /run/pod.json")
}

/// Starts an app that has 48 MiB of memory and a volume at `/shared`, and returns its ID.
fn start_app(pod: &str, name: &str, attempt: u32, script: &str) -> String {
    let mut linux = with_own_pids();
    linux["resources"] = json!({"memory_limit_in_bytes": 48 << 20});
    let config = json!({
        "metadata": {"name": name, "attempt": attempt},
        "image": {"image": "busybox"},
        "command": ["sh", "-c", script],
        "log_path": format!("{name}/{attempt}.log"),
        "mounts": [{"host_path": "/var/shared", "container_path": "/shared"}],
        "linux": linux,
    });
    write("/run/app.json", config.to_string());
    sh(&format!(
        "crictl start \"$(crictl create {pod} /run/app.json /run/pod.json)\""
    ))
}

/// Runs a crictl command that prints JSON, and returns what it has printed.
fn inspect(command: &str) -> Value {
    sh(&format!("crictl {command}")).parse().unwrap()
}

/// Waits for an app to exit, and returns its exit code.
fn exit_code(id: &str) -> Value {
    until("the app exits", || {
        let status = inspect(&format!("inspect {id}"))["status"].clone();
        if status["state"] == "CONTAINER_EXITED" {
            Ok(status["exitCode"].clone())
        } else {
            Err(status)
        }
    })
}

/// Takes a pod from its image's pull to its removal. `driver` is the cgroup driver that the daemon
/// must report.
fn lifecycle(node: &mut Node, driver: &str) {
    assert!(sh("crictl runtime-config").contains(driver));

    sh("crictl rmi busybox; crictl pull busybox");
    let pod = run_pod();
    let start = |name: &str, attempt: u32, script: &str| start_app(&pod, name, attempt, script);

    assert_eq!(
        exit_code(&start("setup", 0, "echo prepared >/shared/index.html")),
        0
    );

    let serve = "echo server started; exec httpd -f -h /shared";
    let server = start("server", 0, serve);
    let writer = start(
        "writer",
        0,
        "trap 'exit 3' TERM; echo written >>/shared/index.html; while :; do sleep 0.1; done",
    );
    until("the probe passes", || {
        try_sh(&format!(
            "crictl exec --sync {server} grep written /shared/index.html"
        ))
    });

    let address = inspect(&format!("inspectp {pod}"))["status"]["network"]["ip"].clone();
    let fetch = || {
        until("the pod answers", || {
            try_sh(&format!("curl --silent --fail {address}"))
        })
    };

    assert_eq!(fetch(), "prepared\nwritten");
    assert_eq!(
        sh(&format!("crictl logs {}", &server[..12])),
        "server started"
    );

    let memory = &inspect(&format!("stats --output json {server}"))["stats"][0]["memory"];
    let bytes = |field: &str| {
        memory[field]["value"]
            .as_str()
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };

    assert_eq!(bytes("workingSetBytes") + bytes("availableBytes"), 48 << 20);

    // A killed app is started again as a new attempt, as kubelet would do it.
    sh(&format!("kill -KILL {}", node.pid(&server)));
    assert_eq!(exit_code(&server), 137);

    start("server", 1, serve);
    assert_eq!(fetch(), "prepared\nwritten");
    assert_eq!(
        sh("crictl ps --quiet | wc -l; crictl ps --all --quiet | wc -l"),
        "2\n4"
    );

    sh(&format!("crictl stop --timeout 100 {writer}"));
    assert_eq!(exit_code(&writer), 3);

    // The search for leftovers finds a live pod, so its finding nothing afterwards counts.
    assert_ne!(leftovers::find(), [""; 0]);

    sh(&format!("crictl stopp {pod}; crictl rmp {pod}"));
    leftovers::assert_none();
}

#[test]
fn with_systemd() {
    in_node(Init::Systemd, |node| lifecycle(node, "SYSTEMD"));
}

#[test]
fn without_systemd() {
    in_node(Init::None, |node| lifecycle(node, "CGROUPFS"));
}

#[test]
fn with_the_direct_launcher_beside_systemd() {
    in_node(Init::Systemd, |node| {
        node.restart_daemon(&["--launcher", "direct"]);
        lifecycle(node, "CGROUPFS");
    });
}
