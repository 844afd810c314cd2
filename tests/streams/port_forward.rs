//! Tests port forwarding.

use lab::api::*;
use lab::request::{app, pod};
use lab::shell::{try_sh, until};
use lab::{Init, call, eventually, in_node, sh};

use super::TRANSPORTS;
use super::client::{open, read_all, send};

#[test]
fn ports_are_forwarded_to_the_pods_loopback() {
    in_node(Init::Systemd, |node| {
        let web = node.run_pod(pod("web"));
        let script = "head -c 3000000 /dev/urandom >/var/www/big; echo six >/var/www/index.html; \
                      httpd -p '[::1]:81' -h /var/www; exec httpd -f -p 127.0.0.1:80 -h /var/www";
        let id = node.add(&web, app("app", script));
        let expected = node.exec(
            &id,
            "until wget -q -O /dev/null 127.0.0.1; do sleep 0.1; done; sha256sum </var/www/big",
        );

        // In the pod, port 80 listens on IPv4, port 81 on IPv6, and port 82 is closed.
        for (transport, port) in TRANSPORTS.iter().zip([8000, 8010]) {
            sh(&format!(
                "systemd-run --quiet --unit forward-{port} \"$(command -v crictl)\" port-forward \
                 {transport} {} {port}:80 {}:81 {}:82",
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

            // A connection that is closed early does not affect the next.
            sh(&format!(
                "(curl --silent 127.0.0.1:{port}/big || true) | head -c 1; \
                 curl --silent --fail 127.0.0.1:{port}"
            ));

            try_sh(&format!("curl --silent 127.0.0.1:{}", port + 2)).unwrap_err();
            eventually("crictl reports the refusal", || {
                sh(&format!("journalctl -u forward-{port}"))
                    .contains("localhost:82 in the pod: Connection refused")
            });
        }

        // In version 4, each port has a channel for data and one for errors. Each channel begins
        // with the port's number in two bytes, which is "P\0" for 80 and "R\0" for 82.
        let request = PortForwardRequest {
            pod_sandbox_id: web.id,
            port: vec![80, 82],
        };
        let url = call!(node.runtime.port_forward(request)).unwrap().url;
        let mut socket = open(&url, "v4.channel.k8s.io");
        send(&mut socket, 0, b"GET / HTTP/1.0\r\n\r\n");
        let [data_80, error_80, data_82, error_82] = read_all(socket);
        assert!(data_80.starts_with("P\0HTTP/1."), "{data_80:?}");
        assert!(data_80.ends_with("six\n"), "{data_80:?}");
        assert_eq!(error_80, "P\0");
        assert_eq!(data_82, "R\0");
        assert!(error_82.starts_with("R\0forward port 82"), "{error_82:?}");
    });
}
