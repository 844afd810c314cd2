//! Exec, attach and port-forward. crictl is the client for SPDY and WebSocket v5; older WebSocket clients are played here.

use std::net::TcpStream;

use lab::api::*;
use lab::node::assert_refused;
use lab::request::{app, idle, pod};
use lab::shell::{try_sh, until};
use lab::{Code, Init, Node, call, eventually, in_node, sh};
use tokio_tungstenite::tungstenite::client::ClientRequestBuilder;
use tokio_tungstenite::tungstenite::{self, Message, WebSocket};

const TRANSPORTS: [&str; 2] = ["--transport spdy", "--transport websocket"];

fn exec_url(node: &Node, id: &str, script: &str, tty: bool) -> String {
    let cmd = ["sh", "-c", script].map(String::from).into();
    call!(node.runtime.exec(ExecRequest {
        container_id: id.into(),
        cmd,
        tty,
        stdin: true,
        stdout: true,
        stderr: !tty
    }))
    .unwrap()
    .url
}

fn attach(node: &Node, id: &str, stdin: bool) -> WebSocket<TcpStream> {
    let request = AttachRequest {
        container_id: id.into(),
        stdin,
        stdout: true,
        stderr: true,
        tty: false,
    };
    open(
        &call!(node.runtime.attach(request)).unwrap().url,
        "v5.channel.k8s.io",
    )
}

fn open(url: &str, protocol: &str) -> WebSocket<TcpStream> {
    let socket = TcpStream::connect(url.split('/').nth(2).unwrap()).unwrap();
    socket
        .set_read_timeout(Some(lab::shell::patience()))
        .unwrap();
    let request = ClientRequestBuilder::new(url.replace("http:", "ws:").parse().unwrap());
    let request = if protocol.is_empty() {
        request
    } else {
        request.with_sub_protocol(protocol)
    };
    tungstenite::client(request, socket).unwrap().0
}

fn send(socket: &mut WebSocket<TcpStream>, channel: u8, bytes: &[u8]) {
    socket
        .send(Message::binary([&[channel], bytes].concat()))
        .unwrap();
}

/// What each channel carried, until `is_enough` or the end.
fn read_until(
    socket: &mut WebSocket<TcpStream>,
    is_enough: impl Fn(&[String; 4]) -> bool,
) -> [String; 4] {
    let mut channels: [String; 4] = Default::default();
    while !is_enough(&channels) {
        match socket.read().unwrap() {
            Message::Binary(bytes) => {
                channels[usize::from(bytes[0])] += &String::from_utf8_lossy(&bytes[1..])
            }
            Message::Close(_) => break,
            _ => {}
        }
    }
    channels
}

fn read_all(mut socket: WebSocket<TcpStream>) -> [String; 4] {
    read_until(&mut socket, |_| false)
}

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
        let id = node.add(&node.quick_pod(), idle("app"));
        sh("head -c 5000000 /dev/urandom >/run/input");
        for transport in TRANSPORTS {
            sh(&format!(
                "crictl exec {transport} -i {id} sh -c 'cat; echo said >&2' </run/input 2>/run/stderr | cmp - /run/input"
            ));
            assert_eq!(sh("cat /run/stderr"), "said");
            assert!(
                try_sh(&format!("crictl exec {transport} {id} sh -c 'exit 42'"))
                    .unwrap_err()
                    .contains("exit code 42")
            );
            assert!(
                try_sh(&format!("crictl exec {transport} {id} absent"))
                    .unwrap_err()
                    .contains("not found in $PATH")
            );
        }
    });
}

#[test]
fn a_slow_reader_gets_every_byte_and_costs_no_memory() {
    in_node(Init::Systemd, |node| {
        let id = node.add(&node.quick_pod(), idle("app"));
        let expected = sh("seq 2000000 | sha256sum");
        let slowly = "{ for _ in $(seq 20); do dd bs=64k count=10 iflag=fullblock status=none; sleep 0.1; done; sleep 1; cat; }";
        for transport in TRANSPORTS {
            assert_eq!(
                sh(&format!(
                    "crictl exec {transport} {id} seq 2000000 | {slowly} | sha256sum"
                )),
                expected
            );
        }

        let before = daemon_kib(node);
        let mut deaf = open(
            &exec_url(node, &id, "echo $$ >/pid; exec cat /dev/zero", false),
            "v4.channel.k8s.io",
        );
        let written = || {
            node.exec(
                &id,
                "until [ -s /pid ]; do sleep 0.1; done; grep wchar /proc/$(cat /pid)/io; sleep 0.3",
            )
        };
        eventually("the command is held up", || written() == written());
        assert!(daemon_kib(node) < before + 4096);
        deaf.close(None).unwrap();
        drop(deaf);
        eventually("the command goes with its client", || {
            node.exec(&id, "test -e /proc/$(cat /pid) || echo gone") == "gone"
        });
    });
}

#[test]
fn a_terminal_has_its_size_from_the_start_and_follows_resizes() {
    in_node(Init::Systemd, |node| {
        let id = node.add(
            &node.quick_pod(),
            idle("app").with(|app| app.security().run_as_user = lab::request::number(33)),
        );
        let script = "until [ \"$(stty size 2>&1)\" = '24 80' ]; do sleep 0.05; done; trap 'stty size; exit 3' WINCH; tty >/dev/stdout; while :; do sleep 0.05; done";
        let mut socket = open(&exec_url(node, &id, script, true), "v4.channel.k8s.io");
        send(&mut socket, 4, br#"{"Width":80,"Height":24}"#);
        assert_eq!(
            read_until(&mut socket, |channels| channels[1].ends_with('\n'))[1],
            "/dev/pts/0\r\n"
        );
        send(&mut socket, 4, br#"{"Width":132,"Height":50}"#);
        let [_, stdout, _, status] = read_all(socket);
        let status: serde_json::Value = status.parse().unwrap();
        assert_eq!(
            (
                stdout.as_str(),
                &status["reason"],
                &status["details"]["causes"][0]["message"]
            ),
            ("50 132\r\n", &"NonZeroExitCode".into(), &"3".into())
        );
    });
}

#[test]
fn a_websocket_message_may_have_16_mib_and_no_more() {
    in_node(Init::Systemd, |node| {
        let id = node.add(&node.quick_pod(), idle("app"));
        let counted = |message_size: usize| {
            let mut socket = open(&exec_url(node, &id, "wc -c", false), "v5.channel.k8s.io");
            // Zero is also the channel of the input.
            socket.send(Message::binary(vec![0; message_size])).ok()?;
            socket.send(Message::binary(vec![255, 0])).ok()?;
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
        let id = node.add(&node.quick_pod(), idle("app"));
        let url = || exec_url(node, &id, "head -n 1; exit 1", false);
        for protocol in ["", "channel.k8s.io"] {
            let mut socket = open(&url(), protocol);
            send(&mut socket, 0, b"hello\n");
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
        let mut socket = open(&url(), "v4.base64.channel.k8s.io");
        socket.send(Message::text("0aGkK")).unwrap();
        assert_eq!(
            [(); 2].map(|()| socket.read().unwrap()),
            [Message::text("1"), Message::text("1aGkK")]
        );
    });
}

#[test]
fn a_url_works_once_and_bad_requests_get_none() {
    in_node(Init::Systemd, |node| {
        let id = node.add(&node.quick_pod(), idle("app"));
        let url = exec_url(node, &id, "true", false);
        assert!(url.starts_with("http://127.0.0.1:"));
        let status = || {
            sh(&format!(
                "curl --silent --output /dev/null --write-out '%{{http_code}}' {url}"
            ))
        };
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
        assert_refused(
            call!(node.runtime.exec(ExecRequest {
                tty: true,
                stderr: true,
                ..request.clone()
            })),
            Code::InvalidArgument,
            &["terminal"],
        );
        node.stop(&id, 0);
        assert_refused(
            call!(node.runtime.exec(ExecRequest {
                stdout: true,
                ..request
            })),
            Code::FailedPrecondition,
            &["not running"],
        );
    });
}

#[test]
fn a_supervisors_death_is_a_failure_and_not_a_success() {
    in_node(Init::Systemd, |node| {
        let web = node.quick_pod();
        let mut socket = open(
            &exec_url(
                node,
                &node.add(&web, idle("app")),
                "echo up; sleep 1000",
                false,
            ),
            "v4.channel.k8s.io",
        );
        read_until(&mut socket, |channels| channels[1] == "up\n");
        sh(&format!("kill -KILL {}", node.supervisor_pid(&web)));
        assert!(read_all(socket)[3].contains("supervisor is gone"));
    });
}

#[test]
fn several_clients_attach_at_once_and_the_end_of_input_only_detaches() {
    in_node(Init::Systemd, |node| {
        let id = node.add(
            &node.quick_pod(),
            app("app", "while read line; do echo \"got $line\"; done").with(|app| app.stdin = true),
        );
        let mut clients = [attach(node, &id, true), attach(node, &id, true)];
        // A client that has been answered is attached.
        for (client, word) in clients.iter_mut().zip(["one", "two"]) {
            send(client, 0, format!("{word}\n").as_bytes());
            read_until(client, |channels| {
                channels[1].ends_with(&format!("got {word}\n"))
            });
        }
        let [mut first, mut second] = clients;
        send(&mut first, 255, &[0]);
        let [_, stdout, _, status] = read_all(first);
        assert!(
            stdout == "got two\n" && status.contains("Success"),
            "{stdout} {status}"
        );
        send(&mut second, 0, b"three\n");
        read_until(&mut second, |channels| channels[1] == "got three\n");
        assert_eq!(node.log(&id).stdout, "got one\ngot two\ngot three\n");
    });
}

#[test]
fn with_stdin_once_the_end_of_input_reaches_the_app() {
    in_node(Init::Systemd, |node| {
        let web = node.quick_pod();
        for (index, transport) in TRANSPORTS.iter().enumerate() {
            let id = node.add(
                &web,
                app(&format!("app-{index}"), "wc -l; exit 5")
                    .with(|app| (app.stdin, app.stdin_once) = (true, true)),
            );
            assert_eq!(
                sh(&format!("seq 100000 | crictl attach {transport} -i {id}")),
                "100000"
            );
            assert_eq!(node.wait_for_exit(&id).exit_code, 5);
        }
    });
}

#[test]
fn a_stalled_client_is_told_so_and_never_holds_up_the_app() {
    in_node(Init::Systemd, |node| {
        let id = node.add(
            &node.quick_pod(),
            app("app", "read go; head -c 60000000 /dev/zero").with(|app| app.stdin = true),
        );
        let mut stalled = attach(node, &id, true);
        send(&mut stalled, 0, b"go\n");
        assert_eq!(node.wait_for_exit(&id).exit_code, 0);
        assert!(read_all(stalled)[3].contains("reading more slowly than the app writes"));
    });
}

#[test]
fn ports_are_forwarded_to_the_pods_loopback() {
    in_node(Init::Systemd, |node| {
        let web = node.run_pod(pod("web"));
        let script = "head -c 3000000 /dev/urandom >/var/www/big; echo six >/var/www/index.html; httpd -p '[::1]:81' -h /var/www; exec httpd -f -p 127.0.0.1:80 -h /var/www";
        let id = node.add(&web, app("app", script));
        let expected = node.exec(
            &id,
            "until wget -q -O /dev/null 127.0.0.1; do sleep 0.1; done; sha256sum </var/www/big",
        );
        for (transport, port) in TRANSPORTS.iter().zip([8000, 8010]) {
            sh(&format!(
                "systemd-run --quiet --unit forward-{port} \"$(command -v crictl)\" port-forward {transport} {} {port}:80 {}:81 {}:82",
                web.id,
                port + 1,
                port + 2
            ));
            assert_eq!(
                until("it forwards", || try_sh(&format!(
                    "curl --silent --fail 127.0.0.1:{}",
                    port + 1
                ))),
                "six"
            );
            let sums = sh(&format!(
                "for _ in $(seq 8); do curl --silent 127.0.0.1:{port}/big | sha256sum & done; wait"
            ));
            assert_eq!(sums, [expected.as_str(); 8].join("\n"));
            // One that hangs up early costs the others nothing.
            sh(&format!(
                "(curl --silent 127.0.0.1:{port}/big || true) | head -c 1; curl --silent --fail 127.0.0.1:{port}"
            ));
            try_sh(&format!("curl --silent 127.0.0.1:{}", port + 2)).unwrap_err();
            eventually("the refusal is told", || {
                sh(&format!("journalctl -u forward-{port}"))
                    .contains("localhost:82 in the pod: Connection refused")
            });
        }

        let url = call!(node.runtime.port_forward(PortForwardRequest {
            pod_sandbox_id: web.id,
            port: vec![80, 82]
        }))
        .unwrap()
        .url;
        let mut socket = open(&url, "v4.channel.k8s.io");
        send(&mut socket, 0, b"GET / HTTP/1.0\r\n\r\n");
        let [data, error, refused, why] = read_all(socket);
        assert!(
            data.starts_with("P\0HTTP/1.")
                && data.ends_with("six\n")
                && why.starts_with("R\0forward port 82"),
            "{data:?} {why:?}"
        );
        assert_eq!([error, refused], ["P\0", "R\0"]);
    });
}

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

        // Each writes more than a pipe holds, once nobody listens.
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
            read_until(socket, |channels| channels[1].contains("up"));
        }
        let clients = [
            format!(
                "exec {id} sh -c 'echo up; until [ -e /go ]; do sleep 0.05; done; seq 300000 && touch /spdy'"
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
        read_until(&mut forward, |channels| !channels[1].is_empty());

        sh(&format!("kill -TERM {}", node.daemon_pid()));
        assert!(read_all(forward)[1].contains("the container runtime is stopping"));
        for socket in sockets {
            let status = &read_all(socket)[3];
            assert!(
                status.contains("Failure") && status.contains("the container runtime is stopping"),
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
        eventually("the supervisor has closed what they had", || {
            descriptors() <= before
        });
    });
}

#[test]
fn an_idle_shell_ends_when_the_daemon_is_killed() {
    in_node(Init::Systemd, |node| {
        let id = node.add(&node.quick_pod(), idle("app"));
        let mut socket = open(
            &exec_url(node, &id, "sh; touch /ended", true),
            "v4.channel.k8s.io",
        );
        read_until(&mut socket, |channels| channels[1].contains("# "));
        node.restart_daemon(&[]);
        node.exec(&id, "until [ -e /ended ]; do sleep 0.05; done");
    });
}
