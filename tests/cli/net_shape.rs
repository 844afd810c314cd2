//! Tests `nacelle net shape`, which slows, delays and drops a pod's traffic.

use lab::cli::{self, stdout_of};
use lab::client::Pod;
use lab::request::{app, pod};
use lab::shell::{try_sh, until};
use lab::{Init, Node, in_node, sh};

/// A pod that sends 500,000 bytes from port 80, and counts the bytes that it gets on port 81.
struct TransferServer {
    pod: Pod,
    /// A script that downloads the bytes, and prints their number.
    download: String,
    /// A script that uploads as many bytes, and prints the server's count.
    upload: String,
}

impl TransferServer {
    /// Starts the server in a pod named `web`, and waits until it answers.
    fn start(node: &Node) -> Self {
        let serve = "head -c 500000 /dev/zero >/var/www/big; \
                     nc -ll -p 81 -e wc -c & exec httpd -f -h /var/www";
        let web = node.run_pod(pod("web"));
        node.add(&web, app("server", serve));

        let address = node.address(&web);
        let download = format!("curl --silent --fail --max-time 60 {address}/big | wc -c");
        let upload = format!("head -c 500000 /dev/zero | socat -t 60 - TCP:{address}:81");
        until("it serves", || try_sh(&format!("{download}; {upload}")));
        Self {
            pod: web,
            download,
            upload,
        }
    }
}

/// Runs a transfer, checks that all of it arrives, and returns how many seconds it took.
///
/// The tests assert only lower bounds on this time, which hold on a machine of any speed.
fn time_transfer(script: &str) -> f64 {
    let start = std::time::Instant::now();
    assert_eq!(sh(script), "500000");
    start.elapsed().as_secs_f64()
}

/// Returns whether one of nacelle's queueing disciplines is on either end of the pod's link.
fn is_shaped(pod: &Pod) -> bool {
    let script = format!("{{ tc qdisc; tc -n nacelle-{} qdisc; }} | grep 7a:", pod.id);
    try_sh(&script).is_ok()
}

#[test]
fn net_shape_leaves_a_host_link_alone_that_only_has_the_peers_index() {
    in_node(Init::Systemd, |node| {
        let web = node.run_pod(pod("web"));
        let in_pod = format!("ip -n nacelle-{}", web.id);
        sh(&format!(
            "ip link add name uplink index 900 type veth peer name other index 902; \
             {in_pod} link delete eth0; \
             {in_pod} link add name eth0 index 901 type veth peer name inner index 900"
        ));
        let error = cli::error_of("nacelle net shape web --rate 2mbit --direction in");
        assert!(error.contains("only a veth pair"), "{error}");
        assert!(!is_shaped(&web));
        sh("ip link delete uplink");
    });
}

#[test]
fn net_shape_limits_the_rate_in_either_direction() {
    in_node(Init::Systemd, |node| {
        let server = TransferServer::start(node);
        for (direction, transfer) in [("out", &server.download), ("in", &server.upload)] {
            stdout_of(&format!(
                "nacelle net shape web --rate 2mbit --direction {direction}"
            ));
            assert!(time_transfer(transfer) > 1.7);
            assert!(is_shaped(&server.pod));

            stdout_of("nacelle net shape web --clear");
            assert!(!is_shaped(&server.pod));
        }
    });
}

#[test]
#[ignore = "needs a kernel with netem, which the test VM has"]
fn net_shape_delays_and_drops_packets() {
    in_node(Init::Systemd, |node| {
        let server = TransferServer::start(node);

        stdout_of("nacelle net shape web --delay 300ms");
        assert!(
            time_transfer(&server.download) > 1.2,
            "a handshake and a request are two round trips"
        );

        stdout_of("nacelle net shape web --loss 100% --direction in");
        let brief_download = server.download.replace("--max-time 60", "--max-time 3");
        assert!(try_sh(&brief_download).is_err());

        stdout_of("nacelle net shape web --clear");
        time_transfer(&server.download);
    });
}

/// A test cannot take netem out of the kernel, so this one accepts either kind of kernel.
#[test]
fn net_shape_installs_a_delay_or_says_that_netem_is_missing() {
    in_node(Init::Systemd, |node| {
        let web = node.run_pod(pod("web"));
        let (code, _, stderr) = cli::run("nacelle net shape web --delay 300ms");
        if code == 0 {
            assert!(is_shaped(&web));
        } else {
            assert!(stderr.contains("this kernel has no netem"), "{stderr}");
        }
    });
}
