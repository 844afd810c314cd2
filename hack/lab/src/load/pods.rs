//! Pods with tight limits, and work that presses on those limits.

use std::net::TcpStream;
use std::thread::JoinHandle;

use tokio_tungstenite::tungstenite::WebSocket;

use crate::api::{ExecSyncResponse, PodSandboxConfig};
use crate::client::Pod;
use crate::request::{app, pod};
use crate::shell::write;
use crate::{Cri, Status, sh, stream};

/// A script that prints 300,000 numbered lines of 100 bytes.
pub const LOG_FLOOD: &str = "seq 300000 | sed \"s/$/ $(printf %093d 0)/\"";

/// Writes the unit `NAME.slice`, with `limits` as its lines and with no swap. Returns a pod of the
/// same name in that slice.
pub fn limited_pod(name: &str, limits: &str) -> PodSandboxConfig {
    write(
        format!("/run/systemd/system/{name}.slice"),
        format!("[Slice]\nMemorySwapMax=0\n{limits}\n"),
    );
    pod(name).with(|pod| pod.linux().cgroup_parent = format!("{name}.slice"))
}

/// Runs a pod in `tight.slice`, which has these lines of a systemd unit as its limits.
pub fn pod_with_limits(cri: &Cri, limits: &str) -> Pod {
    cri.run_pod(limited_pod("tight", limits))
}

/// Mounts a tmpfs of 200 MB on `dir`, and creates the directory if it is missing.
pub fn mount_tmpfs(dir: &str) {
    sh(&format!(
        "mkdir -p {dir}; mount -t tmpfs -o size=200m,mode=777 tmpfs {dir}"
    ));
}

/// Asserts that the logs that match the pattern `files` have every line of [`LOG_FLOOD`], in order.
pub fn assert_flood_is_logged(files: &str) {
    sh(&format!(
        "cat {files} | cut -d ' ' -f 4 | cmp - <(seq 300000)"
    ));
}

/// Starts an app that holds 52 MiB, and attaches a hundred clients that read nothing. The app then
/// prints 10 MB and exits with 0. Returns the app's ID and the clients.
pub fn attach_clients_that_do_not_read(
    cri: &Cri,
    pod: &Pod,
) -> (String, Vec<WebSocket<TcpStream>>) {
    let script = "head -c 54000000 /dev/zero >/dev/shm/held; echo >/dev/shm/ready
        for _ in $(seq 100); do read line; done
        for _ in $(seq 100); do head -c 100000 /dev/zero; sleep 0.02; done";
    let config = app("app", script).with(|app| {
        app.stdin = true;
        app.log_path.clear();
    });
    let id = cri.add(pod, config);
    cri.exec(&id, "until [ -e /dev/shm/ready ]; do sleep 0.1; done");

    let mut clients: Vec<_> = (0..100).map(|_| stream::attach(cri, &id)).collect();
    // The app waits for a line from each client, which shows that the client is attached.
    for client in &mut clients {
        stream::send(client, "attached\n");
    }
    (id, clients)
}

/// Starts 200 probes in an app, each on a thread of its own. Each probe starts a child and never
/// ends. `timeout` is in seconds, and 0 means no limit.
pub fn start_hanging_probes(
    cri: &Cri,
    id: &str,
    timeout: i64,
) -> Vec<JoinHandle<Result<ExecSyncResponse, Status>>> {
    let mut probes = Vec::new();
    for _ in 0..200 {
        let cri = cri.clone();
        let id = id.to_owned();
        probes.push(std::thread::spawn(move || {
            cri.try_exec(&id, &["sh", "-c", "sleep 777; true"], timeout)
        }));
    }
    probes
}

/// Counts the children that the probes of [`start_hanging_probes`] have on this node.
pub fn hanging_probe_children() -> usize {
    sh("pgrep --full '^sleep 777' || true").lines().count()
}
