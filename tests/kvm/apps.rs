//! Tests that apps in a virtual machine behave as they do in namespaces.

use lab::api::*;
use lab::client::Pod;
use lab::cluster::{Cluster, container};
use lab::node::{assert_refused, nacelle};
use lab::request::{app, idle, number, pod};
use lab::shell::{try_sh, until, write};
use lab::{Code, Init, Node, call, eventually, flavour, in_node, sh};
use serde_json::json;

use super::{SERVER, boot, fetch};

#[test]
fn under_kubelet_a_machine_and_a_namespace_pod_talk_to_each_other() {
    in_node(Init::Systemd, |node| {
        let cluster = Cluster::start(
            json!({"configMapAndSecretChangeDetectionStrategy": "Get", "syncFrequency": "3s"}),
        );
        flavour::build_bootable(&nacelle(), "kvm", "");
        cluster.add_runtime_class("kvm");
        cluster.kubectl("create configmap settings --from-literal colour=red");

        let mut server = container("server", SERVER);
        server["volumeMounts"] = json!([{"name": "settings", "mountPath": "/settings"}]);
        let volumes = json!([{"name": "settings", "configMap": {"name": "settings"}}]);
        let setup = container("setup", "printf prepared >/dev/termination-log");
        cluster.run(
            "plain",
            json!({"containers": [container("server", SERVER)]}),
        );
        cluster.run(
            "machine",
            json!({
                "runtimeClassName": "kvm",
                "initContainers": [setup],
                "containers": [server],
                "volumes": volumes,
            }),
        );

        for (from, to) in [("plain", "machine"), ("machine", "plain")] {
            let address = cluster.get(&format!("pod {to}"), ".status.podIP");
            let wget = format!(
                "{} exec {from} -c server -- wget -qO- {address}",
                Cluster::KUBECTL
            );
            assert_eq!(until("it answers", || try_sh(&wget)), to);
        }

        assert_eq!(
            cluster.kubectl("exec machine -c server -- uname -r"),
            flavour::release()
        );
        // A test host runs the same release as its guests, but not the same kernel.
        let boot_id = "cat /proc/sys/kernel/random/boot_id";
        assert_ne!(
            cluster.kubectl(&format!("exec machine -c server -- {boot_id}")),
            sh(boot_id)
        );
        assert_eq!(
            cluster.get(
                "pod machine",
                ".status.initContainerStatuses[0].state.terminated.message"
            ),
            "prepared"
        );

        // A change to a volume on the host reaches the guest.
        cluster.kubectl("patch configmap settings --patch '{\"data\": {\"colour\": \"blue\"}}'");
        eventually("the update shows", || {
            cluster.kubectl("exec machine -c server -- cat /settings/colour") == "blue"
        });

        // An app can be added to the running machine, and removed without harm to the others.
        cluster.kubectl(
            "debug machine --quiet --image busybox --target server --container added -- sleep 1000",
        );
        let first_process = format!(
            "{} exec machine -c added -- cat /proc/1/comm",
            Cluster::KUBECTL
        );
        assert_eq!(
            until("the added app runs", || try_sh(&first_process)),
            "httpd"
        );

        let apps = node.apps();
        let added = apps
            .iter()
            .find(|app| app.metadata.as_ref().unwrap().name == "added");
        node.remove(&added.unwrap().id);
        assert_eq!(
            fetch(&cluster.get("pod machine", ".status.podIP")),
            "machine"
        );
        cluster.kubectl("delete pods plain machine");
    });
}

#[test]
fn apps_behave_as_they_do_in_namespaces() {
    in_node(Init::Systemd, |node| {
        // kubelet limits a pod's slice to the pod's memory plus the RuntimeClass's overhead.
        write(
            "/run/systemd/system/web.slice",
            format!("[Slice]\nMemoryMax={}M\nMemorySwapMax=0\n", 128 + 256),
        );
        let config = pod("web").with(|pod| {
            pod.linux().cgroup_parent = "web.slice".into();
            pod.linux().sysctls = [("net.ipv4.conf.eth0.arp_ignore".into(), "2".into())].into();
            pod.linux().resources = Some(LinuxContainerResources {
                memory_limit_in_bytes: 128 << 20,
                ..Default::default()
            });
        });
        let web = boot(node, config, "");

        check_output_and_settings(node, &web);
        check_failures(node, &web);

        let config = app("shell", "httpd -p 127.0.0.1:80 -h /etc; wc -l")
            .limited_to_mib(64)
            .with(|app| {
                app.stdin = true;
                app.stdin_once = true;
            });
        let shell = node.add(&web, config);
        check_execs(node, &shell);
        check_port_forward(&web);
        check_resize(node, &shell);
        assert_eq!(sh(&format!("seq 1000 | crictl attach -i {shell}")), "1000");

        check_graceful_stop(node, &web);
    });
}

/// Checks that an app's output and exit code come back, and that its settings and its pod's apply.
fn check_output_and_settings(node: &Node, web: &Pod) {
    let id = node.add(
        web,
        app("app", "seq 50000; echo said >&2; printf tail; exit 7"),
    );
    assert_eq!(node.wait_for_exit(&id).exit_code, 7);
    assert_eq!(node.log(&id).stderr, "said\n");
    assert!(node.log(&id).stdout == sh("seq 50000") + "\ntail");

    let script = "id -u; grep Seccomp: /proc/self/status; \
                  cat /proc/sys/net/ipv4/conf/eth0/arp_ignore /sys/fs/cgroup/memory.max; tty";
    let config = app("terminal", script).limited_to_mib(32).with(|app| {
        app.tty = true;
        app.security().run_as_user = number(33);
    });
    assert_eq!(
        node.output_of(web, config),
        "33\nSeccomp:\t2\n2\n33554432\n/dev/pts/0"
    );
}

/// Checks that a missing program and an OOM kill are reported.
fn check_failures(node: &Node, web: &Pod) {
    let absent = idle("absent").with(|app| app.command = vec!["absent".into()]);
    assert_refused(
        node.try_add(web, absent),
        Code::InvalidArgument,
        &["not found in $PATH"],
    );

    // The first app reaches its own limit, and the second the machine's.
    for config in [
        app("small", "exec dd if=/dev/zero of=/dev/null bs=20M count=1").limited_to_mib(15),
        app("large", "exec dd if=/dev/zero of=/dev/null bs=200M count=1"),
    ] {
        let id = node.add(web, config);
        assert_eq!(node.wait_for_exit(&id).reason, "OOMKilled");
    }
}

/// Checks that an exec outlives the daemon, gives a slow reader every byte, and can time out.
fn check_execs(node: &mut Node, id: &str) {
    let survivor = "echo up; until [ -e /go ]; do sleep 0.1; done; seq 50000 && touch /survived";
    sh(&format!(
        "crictl exec {id} sh -c '{survivor}' </dev/null >/run/survivor 2>&1 &"
    ));
    until("the command runs", || try_sh("grep up /run/survivor"));
    node.restart_daemon(&[]);
    node.exec(id, "touch /go; until [ -e /survived ]; do sleep 0.1; done");

    sh(&format!(
        "head -c 3000000 /dev/urandom >/run/input; \
         crictl exec -i {id} cat </run/input | (sleep 1; cmp - /run/input)"
    ));

    assert_refused(
        node.try_exec(id, &["sleep", "1000"], 1),
        Code::DeadlineExceeded,
        &["timed out"],
    );
}

/// Checks that a forwarded port reaches a server on the guest's loopback.
fn check_port_forward(web: &Pod) {
    sh(&format!(
        "systemd-run --quiet \"$(command -v crictl)\" port-forward {} 8080:80",
        web.id
    ));
    assert_eq!(fetch("127.0.0.1:8080/hostname"), "web");
}

/// Checks that a new memory limit shows in the app's statistics.
fn check_resize(node: &Node, id: &str) {
    let request = UpdateContainerResourcesRequest {
        container_id: id.into(),
        linux: Some(LinuxContainerResources {
            memory_limit_in_bytes: 48 << 20,
            ..Default::default()
        }),
        ..Default::default()
    };
    call!(node.runtime.update_container_resources(request)).unwrap();

    eventually("the statistics show the new limit", || {
        let request = ContainerStatsRequest {
            container_id: id.into(),
        };
        let response = call!(node.runtime.container_stats(request)).unwrap();
        let memory = response.stats.unwrap().memory.unwrap();
        memory.working_set_bytes.unwrap().value + memory.available_bytes.unwrap().value == 48 << 20
    });
}

/// Checks that stopping the pod's unit sends an app its stop signal, and keeps its exit code.
fn check_graceful_stop(node: &Node, web: &Pod) {
    let script = "trap 'exit 3' TERM; echo up; while :; do sleep 0.1; done";
    let id = node.add(web, app("trapping", script));
    node.wait_for_output(&id, "up\n");

    sh(&format!("systemctl stop {}", web.unit()));
    assert_eq!(node.wait_for_exit(&id).exit_code, 3);
}
