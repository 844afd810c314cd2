//! Tests which volumes are the guest's own, and which it shares with the host.

use lab::cluster::{Cluster, container};
use lab::image::{Image, Layer, compile};
use lab::node::nacelle;
use lab::{Init, flavour, in_node, sh};
use serde_json::json;

/// A C program that says whether it can create an unnamed file in each of its arguments.
const TMPFILE: &str = r#"
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
int main(int count, char **dirs) {
    for (int i = 1; i < count; i++)
        printf(open(dirs[i], O_TMPFILE | O_RDWR, 0600) < 0 ? "%m\n" : "created\n");
}"#;

#[test]
fn a_memory_empty_dir_is_the_guests_own_and_a_secret_is_the_hosts() {
    in_node(Init::Systemd, |node| {
        let tools = Layer::default().program("bin/tmpfile", compile(TMPFILE));
        node.publish("library/busybox:latest", &Image::busybox().layer(tools));
        let cluster = Cluster::start(json!({}));
        flavour::build_bootable(&nacelle(), "kvm", "");
        cluster.add_runtime_class("kvm");
        cluster.kubectl("create secret generic password --from-literal word=sesame");

        let memory = json!({"name": "memory", "mountPath": "/memory"});
        let mut setup = container(
            "setup",
            "echo early >/memory/file; mkdir /memory/old; ln -s / /memory/old/link",
        );
        setup["volumeMounts"] = json!([memory]);
        let mut app = container("app", "exec sleep 1000");
        app["volumeMounts"] = json!([
            memory,
            {"name": "memory", "mountPath": "/single", "subPath": "file"},
            {"name": "memory", "mountPath": "/part", "subPath": "new/part"},
            {"name": "memory", "mountPath": "/linked", "subPath": "old/link", "readOnly": true},
            {"name": "disk", "mountPath": "/disk"},
            {"name": "secret", "mountPath": "/secret"},
        ]);
        let pod = json!({
            "runtimeClassName": "kvm",
            "restartPolicy": "Never",
            "securityContext": {"runAsUser": 1000, "fsGroup": 2000},
            "initContainers": [setup],
            "containers": [app],
            "volumes": [
                {"name": "memory", "emptyDir": {"medium": "Memory", "sizeLimit": "8Mi"}},
                {"name": "disk", "emptyDir": {}},
                {"name": "secret", "secret": {"secretName": "password"}},
            ],
        });
        cluster.create("machine", pod);
        cluster.wait_until_ready("machine");
        let run = |script: &str| cluster.exec("machine", &format!("exec 2>&1; {script}"));

        let kinds = "for dir in memory part disk secret; do \
                     awk -v dir=/$dir '$2 == dir { print $3 }' /proc/mounts; done | xargs";
        assert_eq!(run(kinds), "tmpfs tmpfs virtiofs virtiofs");
        assert_eq!(
            run("cat /memory/file /single /secret/word"),
            "early\nearly\nsesame"
        );
        assert_eq!(
            run("echo late >/part/file; stat -c %g /memory/new/part/file"),
            "2000"
        );
        // A link in the volume does not lead to the guest's own root.
        assert_eq!(run("ls /linked | xargs"), "file new old");
        assert!(run("touch /linked/more").contains("Read-only file system"));
        assert_eq!(run("tmpfile /memory /dev/shm"), "created\ncreated");

        let filled = run("dd if=/dev/zero of=/memory/large bs=1M count=9; du -m /memory/large");
        assert!(
            filled.contains("No space left") && filled.contains("8\t/memory/large"),
            "{filled}"
        );
        assert_eq!(
            sh("find /var/lib/kubelet/pods/*/volumes/*empty-dir/memory -type f"),
            ""
        );

        cluster.kubectl("delete pod machine --grace-period 1");
    });
}
