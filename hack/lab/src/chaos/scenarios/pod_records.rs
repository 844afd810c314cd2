//! The daemon starts while a pod's files cannot be read or are damaged, or its supervisor sends
//! something malformed.

use super::{remove_pod, run_pod};
use crate::chaos::setup::DAEMON_FLAGS;
use crate::client::Pod;
use crate::inject::{MALFORMED_FRAME, answer_next_connection, break_reads, mend_reads};
use crate::node::assert_refused;
use crate::request::{app, idle, pod};
use crate::shell::until;
use crate::{Code, Cri, Node, eventually, sh};

const EIO: &[&str] = &["Input/output error"];

/// An app that prints a last line and exits with 7 when it gets SIGTERM.
struct WaitingApp {
    id: String,
    pid: i64,
}

impl WaitingApp {
    fn start(cri: &Cri, pod: &Pod, name: &str) -> Self {
        let script = "trap 'echo last; exit 7' TERM; echo first; sleep 1000000 & wait";
        let id = cri.add(pod, app(name, script));
        cri.wait_for_output(&id, "first");
        let pid = cri.pid(&id);
        Self { id, pid }
    }

    /// Makes the app exit, without a call to the daemon. This fails if the app has ended already.
    fn terminate(&self) {
        sh(&format!("kill -TERM {}", self.pid));
    }

    /// Waits until the daemon knows of the app's exit, and asserts that nothing of it is lost.
    fn assert_exit_is_kept(&self, cri: &Cri) {
        until("the app is back", || cri.try_status(&self.id));
        assert_eq!(cri.wait_for_exit(&self.id).exit_code, 7);
        assert_eq!(cri.log(&self.id).stdout, "first\nlast\n");
    }
}

fn pod_file(pod: &Pod, name: &str) -> String {
    format!("/var/lib/nacelle/pods/{}/{name}", pod.id)
}

/// A pod whose record cannot be read must be unavailable but keep running. It must then come back
/// with its address, its running app, and the exit of an app that has ended meanwhile.
pub fn unreadable_pod(node: &mut Node) {
    let unread = run_pod(node, pod("unread"));
    let running = WaitingApp::start(node, &unread, "running");
    let exiting = WaitingApp::start(node, &unread, "exiting");
    let before = node.pod_status(&unread);
    let record = pod_file(&unread, "pod.json");

    break_reads(&record);
    node.restart_daemon(&DAEMON_FLAGS);
    assert!(node.pods().iter().all(|pod| pod.id != unread.id));
    assert_refused(node.try_stop_pod(&unread.id), Code::Unavailable, EIO);
    exiting.terminate();

    mend_reads(&record);
    let after = until("the pod is back", || node.try_pod_status(&unread.id));
    assert_eq!(after, before);
    exiting.assert_exit_is_kept(node);
    assert_eq!(node.pid(&running.id), running.pid);
    remove_pod(node, &unread);
}

/// Does [`unreadable_app_file`] to an app's record.
pub fn unreadable_app(node: &mut Node) {
    unreadable_app_file(node, "app.json");
}

/// Does [`unreadable_app_file`] to the file in which the supervisor records an app's exit.
pub fn unreadable_status(node: &mut Node) {
    unreadable_app_file(node, "status");
}

/// An app with a file that cannot be read must be unavailable but keep running, and the pod's other
/// app must be served. The app must then come back, and its exit must be reported.
fn unreadable_app_file(node: &mut Node, name: &str) {
    let host_pod = run_pod(node, pod("partly-unread").on_host_network());
    let unread = WaitingApp::start(node, &host_pod, "unread");
    let neighbour = node.add(&host_pod, idle("neighbour"));
    let file = pod_file(&host_pod, &format!("apps/{}/{name}", unread.id));

    break_reads(&file);
    node.restart_daemon(&DAEMON_FLAGS);
    assert!(node.apps().iter().all(|app| app.id != unread.id));
    assert_refused(node.try_remove(&unread.id), Code::Unavailable, EIO);
    assert_eq!(node.exec(&neighbour, "echo alive"), "alive");

    mend_reads(&file);
    unread.terminate();
    unread.assert_exit_is_kept(node);
    remove_pod(node, &host_pod);
}

/// While the node's pod CIDRs cannot be read, no pod may start without them. Afterwards pods must
/// get them again, which the network's faulty plugin checks.
pub fn unreadable_pod_cidrs(node: &mut Node) {
    let file = "/var/lib/nacelle/pod-cidr.json";
    break_reads(file);
    node.restart_daemon(&DAEMON_FLAGS);
    assert_refused(node.try_run_pod(pod("needs-cidr")), Code::Unavailable, EIO);

    mend_reads(file);
    remove_pod(node, &run_pod(node, pod("needs-cidr")));
}

/// A pod's directory of apps is replaced by a file. The daemon must start all the same, stop that
/// pod, and set it aside.
pub fn damaged_pod(node: &mut Node) {
    let damaged = run_pod(node, pod("damaged"));
    let pid = node.pid(&node.add(&damaged, idle("app")));

    let apps = pod_file(&damaged, "apps");
    node.kill_daemon();
    sh(&format!("mv {apps} {apps}.moved; touch {apps}"));
    node.start_daemon(&DAEMON_FLAGS);
    assert!(node.pods().iter().all(|pod| pod.id != damaged.id));
    eventually("the pod is set aside", || {
        sh("ls /var/lib/nacelle/damaged").contains(&damaged.id)
    });
    eventually("its app is gone", || {
        !std::fs::exists(format!("/proc/{pid}")).unwrap()
    });

    // Delete only this pod, so that the end of the round finds anything else that was set aside.
    sh(&format!("rm -r /var/lib/nacelle/damaged/*{}*", damaged.id));
    remove_pod(node, &damaged);
}

/// The connection on which the daemon watches a pod gets a malformed frame. The pod must stay
/// ready, and the daemon must still learn of an app's exit.
pub fn malformed_frame(node: &mut Node) {
    let watched = run_pod(node, pod("watched").on_host_network());
    let exiting = WaitingApp::start(node, &watched, "exiting");

    node.kill_daemon();
    let answered = answer_next_connection(&watched.id, MALFORMED_FRAME);
    node.start_daemon(&DAEMON_FLAGS);
    answered.join().unwrap();
    assert!(node.is_ready(&watched));

    exiting.terminate();
    exiting.assert_exit_is_kept(node);
    assert!(node.is_ready(&watched));
    remove_pod(node, &watched);
}
