//! Tests the quota on an app's writable layer and its image's VOLUMEs.

use lab::api::*;
use lab::image::Image;
use lab::node::is_emulated;
use lab::request::{idle, pod};
use lab::{Init, Node, call, cli, in_node, sh};
use serde_json::json;

const ROOT: &str = "/var/limited";

/// Restarts the daemon with a quota of 32 MiB, on a new filesystem that `mkfs` makes.
fn use_filesystem(node: &mut Node, mkfs: &str) {
    assert!(is_emulated(), "this must run in the test VM; see hack/vm");
    sh(&format!(
        "modprobe --all xfs quota_v2; truncate --size 400M /var/disk; {mkfs} /var/disk
         mount --mkdir -o loop,prjquota /var/disk {ROOT}"
    ));
    restart(node);
    let image = Image::busybox().with("Volumes", json!({"/data": {}}));
    node.publish("library/busybox:latest", &image);
}

fn restart(node: &mut Node) {
    node.restart_daemon(&["--root", ROOT, "--writable-layer-quota", "32MiB"]);
}

/// Has an app write up to `mib` to a file, and returns how many MiB the file then has.
fn fill(node: &Node, id: &str, file: &str, mib: u32) -> u32 {
    let script =
        format!("dd if=/dev/zero of={file} bs=1M count={mib} 2>/dev/null; stat -c %s {file}");
    node.exec(id, &script).parse::<u32>().unwrap() >> 20
}

fn used_mib(node: &Node, id: &str) -> u64 {
    let request = ContainerStatsRequest {
        container_id: id.into(),
    };
    let answer = call!(node.runtime.container_stats(request)).unwrap();
    let layer = answer.stats.unwrap().writable_layer.unwrap();
    layer.used_bytes.unwrap().value >> 20
}

fn each_app_is_limited_by_itself(node: &mut Node) {
    let web = node.run_pod(pod("web").on_host_network());
    let full = node.add(&web, idle("full"));
    assert_eq!(fill(node, &full, "/data/file", 20), 20);
    assert!((10..=12).contains(&fill(node, &full, "/file", 100)));

    // An app of the next daemon gets a project of its own too.
    restart(node);
    let other = node.add(&web, idle("other"));
    assert_eq!(fill(node, &other, "/data/file", 8), 8);
    assert_eq!(used_mib(node, &other), 8);
    let hide =
        "exec 3>/hidden; rm /hidden; head -c 4194304 /dev/zero >&3; sleep 1000 &>/dev/null &";
    node.exec(&other, hide);
    // XFS sets more space aside for a file that is still open.
    assert!((12..=16).contains(&used_mib(node, &other)));

    // A full app's records can still be written.
    node.try_resize_to_mib(&full, 64).unwrap();
    node.stop(&full, 0);
    restart(node);
    assert_eq!(node.status(&full).exit_code, 137);
}

#[test]
#[ignore = "needs the test VM: a kernel with project quotas"]
fn on_xfs() {
    in_node(Init::Systemd, |node| {
        use_filesystem(node, "mkfs.xfs -q");
        each_app_is_limited_by_itself(node);

        let limits = || {
            sh(&format!(
                "xfs_quota -x -c 'report -p -N' {ROOT} | awk '$4 > 0 {{print $4}}'"
            ))
        };
        assert_eq!(limits(), "32768\n32768");
        let on_inodes = format!("xfs_quota -x -c 'report -p -i -N' {ROOT} | grep -c 32768");
        assert_eq!(sh(&on_inodes), "2");
        node.remove_pod(&node.pods()[0].id);
        assert_eq!(limits(), "");
    });
}

#[test]
#[ignore = "needs the test VM: a kernel with project quotas"]
fn on_ext4() {
    in_node(Init::Systemd, |node| {
        use_filesystem(node, "mkfs.ext4 -q -O project,quota");
        each_app_is_limited_by_itself(node);
    });
}

#[test]
fn a_daemon_refuses_to_start_with_a_quota_that_it_cannot_enforce() {
    in_node(Init::Systemd, |node| {
        node.kill_daemon();
        let error = cli::error_of("nacelle daemon --writable-layer-quota 1g");
        assert!(
            error.contains("writable-layer-quota") && error.contains("prjquota"),
            "{error}"
        );

        for line in [
            "writable-layer-quota = 'lots'",
            "log-size-limit = 10",
            "log-rate-limit = '0'",
            "max-real-time-priority = 100",
            "tracing-endpoint = 'https://collector'",
            "cgroup-layout = 'deep'",
            "nri-timeout-seconds = 0",
        ] {
            lab::shell::write("/etc/nacelle/config.toml", line);
            let error = cli::error_of("nacelle daemon");
            let key = line.split(' ').next().unwrap();
            assert!(error.contains(&format!("config.toml:1: {key}:")), "{error}");
        }
        sh("rm /etc/nacelle/config.toml");
        node.start_daemon(&[]);
    });
}
