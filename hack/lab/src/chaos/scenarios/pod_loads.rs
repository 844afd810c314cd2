//! Clients that do not read, probes that do not end, and logs that take memory.

use super::{remove_pod, run_pod};
use crate::load::metrics;
use crate::load::pods::{
    LOG_FLOOD, assert_flood_is_logged, attach_clients_that_do_not_read, hanging_probe_children,
    limited_pod, mount_tmpfs, start_hanging_probes,
};
use crate::node::assert_refused;
use crate::request::{app, idle, pod};
use crate::{Code, Node, eventually, sh};

/// A hundred attached clients read nothing. An app near its pod's memory limit must run to its end.
pub fn stalled_attach(node: &mut Node) {
    let config = limited_pod("attached", "MemoryMax=64M").on_host_network();
    let tight = run_pod(node, config);
    let (id, _clients) = attach_clients_that_do_not_read(node, &tight);
    assert_eq!(node.wait_for_exit(&id).exit_code, 0);
    assert!(node.is_ready(&tight));
    remove_pod(node, &tight);
    sh("systemctl stop attached.slice");
}

/// An app logs more to a tmpfs than its pod has memory. The pod must survive, and lose no line.
pub fn logs_on_tmpfs(node: &mut Node) {
    let dir = "/var/log/in-memory";
    mount_tmpfs(dir);
    let mut config = limited_pod("logger", "MemoryMax=32M").on_host_network();
    config.log_directory = format!("{dir}/logger");
    let tight = run_pod(node, config);

    let status = node.wait_for_exit(&node.add(&tight, app("app", LOG_FLOOD)));
    assert_eq!(status.exit_code, 0);
    assert!(node.is_ready(&tight));
    assert_flood_is_logged(&status.log_path);
    remove_pod(node, &tight);
    sh(&format!("umount --lazy {dir}; systemctl stop logger.slice"));
}

/// Two hundred probes time out together. All must be killed with their children, and a probe of
/// another app in the pod must be answered meanwhile.
pub fn timed_out_probes(node: &mut Node) {
    let probed = run_pod(node, pod("probed").on_host_network());
    let id = node.add(&probed, idle("app"));
    let neighbour = node.add(&probed, idle("neighbour"));

    for (index, probe) in start_hanging_probes(node, &id, 1).into_iter().enumerate() {
        assert_refused(probe.join().unwrap(), Code::DeadlineExceeded, &[]);
        // The first has timed out, so the others are being killed about now.
        if index == 0 {
            assert_eq!(node.exec(&neighbour, "echo alive"), "alive");
        }
    }
    eventually("the probes are gone", || hanging_probe_children() == 0);
    assert_eq!(node.status(&id).finished_at, 0);
    remove_pod(node, &probed);
}

/// Two hundred connections to the metrics page send nothing. A scrape must be answered, and the
/// daemon must not keep them all.
pub fn idle_scrapers(_: &mut Node) {
    let _idle = metrics::idle_connections(200);
    metrics::scrape(metrics::connect());
    eventually("at most 64 connections are open", || {
        metrics::open_connections() <= 64
    });
}
