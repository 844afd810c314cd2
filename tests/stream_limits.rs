//! What the clients of exec, attach and port-forward can make a pod's supervisor hold.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;

use ::protocol::reply::Kind as Reply;
use ::protocol::request::Kind as Request;
use ::protocol::{Empty, frame};
use lab::api::{ExecRequest, PortForwardRequest};
use lab::client::Pod;
use lab::load::pods::{attach_clients_that_do_not_read, pod_with_limits};
use lab::node::nacelle;
use lab::request::{app, idle, pod};
use lab::shell::hang_timeout;
use lab::stream::{attach, open, read_until, send};
use lab::{Init, Node, call, eventually, in_node, sh};
use tokio_tungstenite::tungstenite::{Message, WebSocket};

/// A server on port 80 that sends back what it receives.
const ECHO_SERVER: &str = "exec nc -ll -p 80 -e cat";

fn exec_cat(node: &Node, id: &str) -> WebSocket<TcpStream> {
    let request = ExecRequest {
        container_id: id.into(),
        cmd: vec!["cat".into()],
        stdin: true,
        stdout: true,
        ..Default::default()
    };
    let url = call!(node.runtime.exec(request)).unwrap().url;
    open(&url, "v5.channel.k8s.io")
}

fn forward(node: &Node, pod: &Pod) -> WebSocket<TcpStream> {
    let request = PortForwardRequest {
        pod_sandbox_id: pod.id.clone(),
        port: vec![80],
    };
    let url = call!(node.runtime.port_forward(request)).unwrap().url;
    let mut socket = open(&url, "v4.channel.k8s.io");
    // The server's queue of new connections has one place, so each must be accepted before the next.
    send(&mut socket, "accepted");
    read_until(&mut socket, 0, "accepted");
    socket
}

fn wait_for_port(node: &Node, id: &str) {
    node.exec(id, "until netstat -ltn | grep -q :80; do sleep 0.1; done");
}

/// Returns the supervisor's private memory.
fn private_kib(node: &Node, pod: &Pod) -> u64 {
    let pid = node.supervisor_pid(pod);
    let script = format!("awk '/^Anonymous/ {{ print $2 }}' /proc/{pid}/smaps_rollup");
    sh(&script).parse().unwrap()
}

/// Returns what the supervisor's cgroup is charged, which includes its pipes and Unix sockets.
fn charged_kib(pod: &Pod) -> u64 {
    let bytes = sh(&format!(
        "cat $(find /sys/fs/cgroup -path '*/{}/*' \\
               '(' -name memory.current -o -name memory.usage_in_bytes ')')",
        pod.id
    ));
    bytes.parse::<u64>().unwrap() >> 10
}

/// A call made straight to a supervisor. With no daemon in between to buffer megabytes, it stalls
/// after little data.
struct DirectCall {
    socket: UnixStream,
    received: Vec<u8>,
    unsent: Vec<u8>,
    /// How many bytes of input have been sent, or are in `unsent`.
    input_length: usize,
}

impl DirectCall {
    /// Sends `request`, and returns the call with its first reply.
    fn begin(pod: &Pod, request: Request) -> (Self, Reply) {
        let path = format!("/run/nacelle/supervisors/{}.sock", pod.id);
        let socket = UnixStream::connect(path).unwrap();
        socket.set_read_timeout(Some(hang_timeout())).unwrap();
        let mut call = Self {
            socket,
            received: Vec::new(),
            unsent: Vec::new(),
            input_length: 0,
        };
        call.queue(request);
        call.socket.write_all(&call.unsent).unwrap();
        call.unsent.clear();
        let reply = call.next_reply();
        (call, reply)
    }

    fn accepted(pod: &Pod, request: Request) -> Self {
        let (call, reply) = Self::begin(pod, request);
        assert_eq!(reply, Reply::Done(Empty {}));
        call
    }

    fn queue(&mut self, request: Request) {
        frame::encode(&::protocol::Request::from(request), &mut self.unsent).unwrap();
    }

    fn next_reply(&mut self) -> Reply {
        loop {
            if let Some(reply) = frame::decode::<::protocol::Reply>(&mut self.received).unwrap() {
                return reply.kind.unwrap();
            }
            let mut buffer = [0; 16 << 10];
            let length = self.socket.read(&mut buffer).unwrap();
            assert_ne!(length, 0, "the supervisor has hung up");
            self.received.extend_from_slice(&buffer[..length]);
        }
    }

    /// Sends input, in pieces of the daemon's size, until the socket is full. Returns whether the
    /// socket took any.
    fn flood(&mut self) -> bool {
        self.socket.set_nonblocking(true).unwrap();
        let mut has_sent = false;
        loop {
            if self.unsent.is_empty() {
                self.queue(Request::Input(vec![b'x'; 64 << 10]));
                self.input_length += 64 << 10;
            }
            match self.socket.write(&self.unsent) {
                Ok(length) => self.unsent.drain(..length),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return has_sent,
                Err(error) => panic!("{error}"),
            };
            has_sent = true;
        }
    }

    /// Ends the input, and checks that all of it comes back.
    fn assert_input_is_echoed(mut self) {
        self.socket.set_nonblocking(false).unwrap();
        self.queue(Request::CloseInput(Empty {}));
        let mut writer = self.socket.try_clone().unwrap();
        let unsent = std::mem::take(&mut self.unsent);
        let writing = std::thread::spawn(move || writer.write_all(&unsent).unwrap());

        let mut echoed = 0;
        let last = loop {
            match self.next_reply() {
                Reply::Stdout(bytes) => echoed += bytes.len(),
                other => break other,
            }
        };
        assert_eq!((echoed, last), (self.input_length, Reply::Exit(0)));
        writing.join().unwrap();
    }
}

fn cat_in(id: &str) -> Request {
    Request::Exec(::protocol::Exec {
        app: id.into(),
        args: vec!["cat".into()],
        stdin: true,
        ..Default::default()
    })
}

/// Sends input on every call, and reads nothing, until all of them have stopped taking it.
fn stall(node: &Node, id: &str, calls: &mut [DirectCall]) {
    eventually("every call is stalled", || {
        let mut has_sent = false;
        for call in calls.iter_mut() {
            has_sent |= call.flood();
        }
        assert_eq!(node.exec(id, "sleep 0.2; echo alive"), "alive");
        !has_sent
    });
}

#[test]
fn a_hundred_attached_clients_that_do_not_read_kill_no_app_near_its_pods_limit() {
    in_node(Init::Systemd, |node| {
        let tight = pod_with_limits(node, "MemoryMax=64M");
        let (id, mut clients) = attach_clients_that_do_not_read(node, &tight);
        let status = node.wait_for_exit(&id);
        assert_eq!((status.exit_code, node.is_ready(&tight)), (0, true));
        let error = read_until(&mut clients[99], 3, "}");
        assert!(error.contains("reading more slowly"), "{error}");
    });
}

#[test]
fn stalled_execs_cost_little_and_lose_nothing() {
    in_node(Init::Systemd, |node| {
        let web = node.run_host_network_pod();
        let id = node.add(&web, idle("app"));
        let mut calls: Vec<_> = (0..200)
            .map(|_| DirectCall::accepted(&web, cat_in(&id)))
            .collect();
        let before = charged_kib(&web);

        stall(node, &id, &mut calls);
        let growth = charged_kib(&web).saturating_sub(before);
        println!("200 stalled execs cost {growth} KiB");
        assert!(growth < 12 << 10, "{growth} KiB");
        calls
            .into_iter()
            .for_each(DirectCall::assert_input_is_echoed);
    });
}

#[test]
fn stalled_connections_to_a_port_cost_little_and_lose_nothing() {
    in_node(Init::Systemd, |node| {
        let web = node.run_pod(pod("web").with(|pod| {
            // The server's own sockets fill sooner if they are small.
            let small = |name: &str| (format!("net.ipv4.{name}"), "4096 65536 131072".into());
            pod.linux().sysctls = [small("tcp_rmem")].into();
        }));
        let id = node.add(&web, app("app", ECHO_SERVER));
        wait_for_port(node, &id);
        let mut calls: Vec<_> = (0..20)
            .map(|_| DirectCall::accepted(&web, Request::Dial(80)))
            .collect();

        stall(node, &id, &mut calls);
        // cgroup v1 does not count TCP's buffers, so they are read from the sockets.
        let queued = node.exec(
            &id,
            "netstat -tn | awk '$5 ~ /:80$/ { sum += $2 + $3 } END { print sum }'",
        );
        let queued_kib = queued.parse::<u64>().unwrap() >> 10;
        println!("20 stalled connections have {queued_kib} KiB in their sockets");
        // Each of the 40 buffers may overshoot by a loopback segment of 64 KiB. Without a limit, a
        // single send buffer could grow to 4 MiB.
        assert!(queued_kib < 5 << 10, "{queued_kib} KiB");
        calls
            .into_iter()
            .for_each(DirectCall::assert_input_is_echoed);
    });
}

#[test]
fn stalled_execs_in_a_virtual_machine_cost_little_and_lose_nothing() {
    in_node(Init::Systemd, |node| {
        lab::flavour::build_bootable(&nacelle(), "kvm", "");
        let web = node.try_run_pod_as("kvm", pod("web")).unwrap();
        let id = node.add(&web, idle("app"));
        let before = private_kib(node, &web);

        let mut calls = Vec::new();
        for _ in 0..30 {
            let mut call = DirectCall::accepted(&web, cat_in(&id));
            call.flood();
            calls.push(call);
        }
        stall(node, &id, &mut calls);
        let growth = private_kib(node, &web).saturating_sub(before);
        println!("30 stalled execs cost {growth} KiB");
        assert!(growth < 2 << 10, "{growth} KiB");
        calls
            .into_iter()
            .for_each(DirectCall::assert_input_is_echoed);

        // Terminal sizes are never answered, so nothing slows their sender down.
        let mut resizing = DirectCall::accepted(&web, cat_in(&id));
        sh("kill -STOP $(pgrep qemu-system)");
        for _ in 0..300_000 {
            let size = ::protocol::TerminalSize {
                columns: u32::MAX,
                rows: u32::MAX,
            };
            resizing.queue(Request::Resize(size));
        }
        resizing.socket.write_all(&resizing.unsent).unwrap();
        resizing.unsent.clear();
        let growth = private_kib(node, &web).saturating_sub(before);
        sh("kill -CONT $(pgrep qemu-system)");
        assert!(growth < 2 << 10, "{growth} KiB");
        resizing.assert_input_is_echoed();
    });
}

#[test]
fn two_hundred_streams_work_at_once() {
    in_node(Init::Systemd, |node| {
        let tight = pod_with_limits(node, "MemoryMax=96M");
        let server = node.add(&tight, app("server", ECHO_SERVER));
        let echo = node.add(&tight, app("echo", "exec cat").with(|app| app.stdin = true));
        wait_for_port(node, &server);
        let mut execs: Vec<_> = (0..100).map(|_| exec_cat(node, &server)).collect();
        let mut forwards: Vec<_> = (0..50).map(|_| forward(node, &tight)).collect();
        let mut attached: Vec<_> = (0..50).map(|_| attach(node, &echo)).collect();
        // A client that gets an answer is attached.
        for (index, socket) in attached.iter_mut().enumerate() {
            send(socket, &format!("<{index}>"));
            read_until(socket, 1, &format!("<{index}>"));
        }

        let text = |index: usize| format!("{index:8}").repeat(10_000) + "end";
        for (index, socket) in execs.iter_mut().chain(&mut forwards).enumerate() {
            send(socket, &text(index));
        }
        send(&mut attached[0], &text(200));
        for (index, socket) in execs.iter_mut().enumerate() {
            assert!(read_until(socket, 1, "end") == text(index));
        }
        for (index, socket) in forwards.iter_mut().enumerate() {
            assert!(read_until(socket, 0, "end") == text(100 + index));
        }
        for socket in &mut attached {
            assert!(read_until(socket, 1, "end").ends_with(&text(200)));
        }
    });
}

#[test]
fn a_stream_over_the_limit_is_refused_and_probes_still_run() {
    in_node(Init::Systemd, |node| {
        let web = node.run_host_network_pod();
        let id = node.add(&web, idle("app"));
        let request = Request::Attach(::protocol::Attach {
            app: id.clone(),
            stdin: false,
        });
        let mut calls: Vec<_> = (0..256)
            .map(|_| DirectCall::accepted(&web, request.clone()))
            .collect();

        let mut refused = exec_cat(node, &id);
        refused.send(Message::binary(vec![255, 0])).unwrap();
        let error = read_until(&mut refused, 3, "}");
        assert!(error.contains("limit of 256"), "{error}");
        assert_eq!(node.exec(&id, "echo alive"), "alive");

        calls.pop();
        eventually("there is room again", || {
            DirectCall::begin(&web, request.clone()).1 == Reply::Done(Empty {})
        });
    });
}

#[test]
fn the_supervisors_memory_does_not_grow_with_use() {
    in_node(Init::Systemd, |node| {
        let web = node.run_host_network_pod();
        let id = node.add(&web, app("app", "exec cat").with(|app| app.stdin = true));
        let use_the_pod = |rounds: usize| {
            for _ in 0..rounds {
                assert_eq!(node.exec(&id, "echo probe"), "probe");
                for mut socket in [exec_cat(node, &id), attach(node, &id)] {
                    send(&mut socket, "hello\n");
                    read_until(&mut socket, 1, "hello\n");
                }
            }
            private_kib(node, &web)
        };

        let warmed_up = use_the_pod(30);
        let used = use_the_pod(300);
        // The margin is for the allocator. A leak of 40 bytes in each call would exceed it.
        assert!(used <= warmed_up + 32, "{warmed_up} KiB, then {used} KiB");
    });
}
