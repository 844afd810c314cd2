//! Tests streamed execs.

use lab::api::*;
use lab::node::assert_refused;
use lab::request::idle;
use lab::shell::try_sh;
use lab::{Code, Init, Node, call, eventually, in_node, sh};
use tokio_tungstenite::tungstenite::Message;

use super::TRANSPORTS;
use super::client::{
    CLOSE, RESIZE, STATUS, STDIN, STDOUT, exec_url, open, read_all, read_until, send,
};

/// Returns the daemon's anonymous resident memory, in KiB.
fn daemon_kib(node: &Node) -> u64 {
    sh(&format!(
        "awk '/RssAnon/ {{ print $2 }}' /proc/{}/status",
        node.daemon_pid()
    ))
    .parse()
    .unwrap()
}

#[test]
fn exec_carries_input_its_end_both_outputs_and_the_exit_code() {
    in_node(Init::Systemd, |node| {
        let id = node.add(&node.run_host_network_pod(), idle("app"));
        sh("head -c 5000000 /dev/urandom >/run/input");
        for transport in TRANSPORTS {
            sh(&format!(
                "crictl exec {transport} -i {id} sh -c 'cat; echo said >&2' </run/input \
                 2>/run/stderr | cmp - /run/input"
            ));
            assert_eq!(sh("cat /run/stderr"), "said");

            let failure = try_sh(&format!("crictl exec {transport} {id} sh -c 'exit 42'"));
            assert!(failure.unwrap_err().contains("exit code 42"));

            let failure = try_sh(&format!("crictl exec {transport} {id} absent"));
            assert!(failure.unwrap_err().contains("not found in $PATH"));
        }
    });
}

#[test]
fn a_slow_reader_gets_every_byte_and_costs_no_memory() {
    in_node(Init::Systemd, |node| {
        let id = node.add(&node.run_host_network_pod(), idle("app"));
        let expected = sh("seq 2000000 | sha256sum");
        let slowly = "{ for _ in $(seq 20); do dd bs=64k count=10 iflag=fullblock status=none; \
                      sleep 0.1; done; sleep 1; cat; }";
        for transport in TRANSPORTS {
            assert_eq!(
                sh(&format!(
                    "crictl exec {transport} {id} seq 2000000 | {slowly} | sha256sum"
                )),
                expected
            );
        }

        // A client that never reads blocks the command, and the daemon does not buffer its output.
        let before = daemon_kib(node);
        let mut stalled = open(
            &exec_url(node, &id, "echo $$ >/pid; exec cat /dev/zero", false),
            "v4.channel.k8s.io",
        );
        let written = || {
            node.exec(
                &id,
                "until [ -s /pid ]; do sleep 0.1; done; grep wchar /proc/$(cat /pid)/io; sleep 0.3",
            )
        };

        eventually("the command is blocked", || written() == written());
        assert!(daemon_kib(node) < before + 4096);

        stalled.close(None).unwrap();
        drop(stalled);
        eventually("the command ends with its client", || {
            node.exec(&id, "test -e /proc/$(cat /pid) || echo gone") == "gone"
        });
    });
}

#[test]
fn a_terminal_has_its_size_from_the_start_and_follows_resizes() {
    in_node(Init::Systemd, |node| {
        let id = node.add(
            &node.run_host_network_pod(),
            idle("app").with(|app| app.security().run_as_user = lab::request::number(33)),
        );
        let script = "until [ \"$(stty size 2>&1)\" = '24 80' ]; do sleep 0.05; done; \
                      trap 'stty size; exit 3' WINCH; tty >/dev/stdout; while :; do sleep 0.05; \
                      done";

        let mut socket = open(&exec_url(node, &id, script, true), "v4.channel.k8s.io");
        send(&mut socket, RESIZE, br#"{"Width":80,"Height":24}"#);
        assert_eq!(
            read_until(&mut socket, |channels| channels[STDOUT].ends_with('\n'))[STDOUT],
            "/dev/pts/0\r\n"
        );

        send(&mut socket, RESIZE, br#"{"Width":132,"Height":50}"#);
        let [_, stdout, _, status] = read_all(socket);
        let status: serde_json::Value = status.parse().unwrap();
        assert_eq!(stdout, "50 132\r\n");
        assert_eq!(status["reason"], "NonZeroExitCode");
        assert_eq!(status["details"]["causes"][0]["message"], "3");
    });
}

#[test]
fn a_websocket_message_may_have_16_mib_and_no_more() {
    in_node(Init::Systemd, |node| {
        let id = node.add(&node.run_host_network_pod(), idle("app"));
        let counted = |message_size: usize| {
            let mut socket = open(&exec_url(node, &id, "wc -c", false), "v5.channel.k8s.io");
            // A message's first byte is its channel, so these zeroes go to the command's input.
            socket.send(Message::binary(vec![0; message_size])).ok()?;
            socket.send(Message::binary(vec![CLOSE, STDIN])).ok()?;

            // The count is the first message on the output's channel that is not empty.
            let mut messages = std::iter::from_fn(|| socket.read().ok()).map(Message::into_data);
            messages
                .find(|bytes| matches!(bytes[..], [1, _, ..]))
                .map(|bytes| bytes.slice(1..))
        };

        assert_eq!(counted((16 << 20) + 1), None);
        assert_eq!(counted(16 << 20).unwrap(), "16777215\n");
    });
}

#[test]
fn older_websocket_protocols() {
    in_node(Init::Systemd, |node| {
        let id = node.add(&node.run_host_network_pod(), idle("app"));
        let url = || exec_url(node, &id, "head -n 1; exit 1", false);
        for protocol in ["", "channel.k8s.io"] {
            let mut socket = open(&url(), protocol);
            send(&mut socket, STDIN, b"hello\n");
            assert_eq!(
                read_all(socket),
                [
                    "",
                    "hello\n",
                    "",
                    "command terminated with non-zero exit code: 1"
                ]
            );
        }

        // In base64, a message is the channel's digit and then the data. "aGkK" is "hi\n".
        let mut socket = open(&url(), "v4.base64.channel.k8s.io");
        socket.send(Message::text("0aGkK")).unwrap();
        assert_eq!(socket.read().unwrap(), Message::text("1"));
        assert_eq!(socket.read().unwrap(), Message::text("1aGkK"));
    });
}

#[test]
fn a_url_works_once_and_bad_requests_get_none() {
    in_node(Init::Systemd, |node| {
        let id = node.add(&node.run_host_network_pod(), idle("app"));
        let url = exec_url(node, &id, "true", false);
        assert!(url.starts_with("http://127.0.0.1:"));

        let status = || {
            sh(&format!(
                "curl --silent --output /dev/null --write-out '%{{http_code}}' {url}"
            ))
        };

        // The first request is no upgrade, but it still uses up the URL.
        assert_eq!([status(), status()], ["400", "404"]);

        let request = ExecRequest {
            container_id: id.clone(),
            cmd: vec!["true".into()],
            ..Default::default()
        };
        assert_refused(
            call!(node.runtime.exec(request.clone())),
            Code::InvalidArgument,
            &["one of stdin"],
        );

        let terminal_and_stderr = ExecRequest {
            tty: true,
            stderr: true,
            ..request.clone()
        };
        assert_refused(
            call!(node.runtime.exec(terminal_and_stderr)),
            Code::InvalidArgument,
            &["terminal"],
        );

        node.stop(&id, 0);
        let valid = ExecRequest {
            stdout: true,
            ..request
        };
        assert_refused(
            call!(node.runtime.exec(valid)),
            Code::FailedPrecondition,
            &["not running"],
        );
    });
}

#[test]
fn a_supervisors_death_is_a_failure_and_not_a_success() {
    in_node(Init::Systemd, |node| {
        let web = node.run_host_network_pod();
        let id = node.add(&web, idle("app"));
        let url = exec_url(node, &id, "echo up; sleep 1000", false);
        let mut socket = open(&url, "v4.channel.k8s.io");
        read_until(&mut socket, |channels| channels[STDOUT] == "up\n");

        sh(&format!("kill -KILL {}", node.supervisor_pid(&web)));
        assert!(read_all(socket)[STATUS].contains("supervisor is gone"));
    });
}
