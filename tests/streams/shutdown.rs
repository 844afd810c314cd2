//! Tests what happens to streams when the daemon stops or is killed.

use lab::api::*;
use lab::request::{app, idle, pod};
use lab::shell::{try_sh, until};
use lab::{Init, call, eventually, in_node, sh};

use super::client::{STATUS, STDOUT, attach, exec_url, open, read_all, read_until};

#[test]
fn a_daemon_that_stops_fails_every_client_and_leaves_commands_running() {
    in_node(Init::Systemd, |node| {
        let web = node.run_pod(pod("web"));
        let id = node.add(
            &web,
            app(
                "app",
                "httpd -p 127.0.0.1:80; while :; do echo up; sleep 0.1; done",
            ),
        );
        let supervisor = node.supervisor_pid(&web);
        let descriptors = || {
            std::fs::read_dir(format!("/proc/{supervisor}/fd"))
                .unwrap()
                .count()
        };

        let before = descriptors();

        // Once its client is gone, each command writes more than a pipe holds.
        let script = |name: &str| format!("echo up; cat; seq 300000 && touch /{name}");
        let mut sockets = [
            open(
                &exec_url(node, &id, &script("piped"), false),
                "v5.channel.k8s.io",
            ),
            open(
                &exec_url(node, &id, &script("terminal"), true),
                "v4.channel.k8s.io",
            ),
            attach(node, &id, false),
        ];
        for socket in &mut sockets {
            read_until(socket, |channels| channels[STDOUT].contains("up"));
        }

        let clients = [
            format!(
                "exec {id} sh -c 'echo up; until [ -e /go ]; do sleep 0.05; done; \
                 seq 300000 && touch /spdy'"
            ),
            format!("attach {id}"),
            format!("port-forward {} 8000:80", web.id),
            format!("port-forward --transport websocket {} 8001:80", web.id),
        ];
        for (index, client) in clients.iter().enumerate() {
            sh(&format!(
                "(crictl {client} || echo failed) </dev/null >/run/client-{index} 2>&1 &"
            ));
            until("it is connected", || {
                try_sh(&format!("grep -E '^up|Forwarding' /run/client-{index}"))
            });
        }

        let request = PortForwardRequest {
            pod_sandbox_id: web.id.clone(),
            port: vec![80],
        };
        let mut forward = open(
            &call!(node.runtime.port_forward(request)).unwrap().url,
            "v4.channel.k8s.io",
        );
        // Channel 1 carries the first port's errors, and begins with the port's number.
        read_until(&mut forward, |channels| !channels[1].is_empty());

        sh(&format!("kill -TERM {}", node.daemon_pid()));
        assert!(read_all(forward)[1].contains("the container runtime is stopping"));

        for socket in sockets {
            let status = &read_all(socket)[STATUS];
            assert!(status.contains("Failure"), "{status}");
            assert!(
                status.contains("the container runtime is stopping"),
                "{status}"
            );
        }

        for index in 0..clients.len() {
            until("the client fails", || {
                try_sh(&format!("grep -x failed /run/client-{index}"))
            });
        }

        node.restart_daemon(&[]);
        node.exec(
            &id,
            "touch /go; until [ -e /piped -a -e /terminal -a -e /spdy ]; do sleep 0.05; done",
        );
        eventually("the supervisor has closed the clients' descriptors", || {
            descriptors() <= before
        });
    });
}

#[test]
fn an_idle_shell_ends_when_the_daemon_is_killed() {
    in_node(Init::Systemd, |node| {
        let id = node.add(&node.run_host_network_pod(), idle("app"));
        let mut socket = open(
            &exec_url(node, &id, "sh; touch /ended", true),
            "v4.channel.k8s.io",
        );
        read_until(&mut socket, |channels| channels[STDOUT].contains("# "));

        node.restart_daemon(&[]);
        node.exec(&id, "until [ -e /ended ]; do sleep 0.05; done");
    });
}
