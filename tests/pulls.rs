//! Tests pulls from registries that are busy, slow or faulty.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use lab::image::{Compression, Image, Layer};
use lab::node::assert_refused;
use lab::registry::{Registry, Response};
use lab::runtime::CERTS_DIR;
use lab::shell::write;
use lab::{Code, Init, cli, eventually, in_node, sh};
use serde_json::json;

/// Returns an image whose one layer is larger than 100,000 bytes. Its other blobs are smaller.
fn image() -> Image {
    Image::empty().layer(Layer::default().file("file", vec![7; 300_000]))
}

/// Makes a response that holds a layer come a byte at a time, with this pause after each byte.
fn trickling(mut response: Response, pause: Duration) -> Response {
    if response.body.len() > 100_000 {
        response.pause_per_byte = Some(pause);
    }
    response
}

#[test]
fn a_busy_registry_is_retried_after_the_time_it_names_and_only_a_few_times() {
    in_node(Init::Systemd, |node| {
        node.registry.push("lab/app:latest", &image());
        let count = AtomicUsize::new(0);
        node.registry.filter_responses(move |_, response| {
            match count.fetch_add(1, Ordering::Relaxed) {
                0 => Response::new(429, "").header("Retry-After", "2"),
                2 | 4 => Response::new(503, ""),
                _ => response,
            }
        });

        let start = Instant::now();
        assert_eq!(node.pull("lab/app"), image().id());
        assert!(start.elapsed() >= Duration::from_secs(2));

        node.registry
            .filter_responses(|_, _| Response::new(502, ""));
        node.registry.take_requests();
        assert_refused(
            node.try_pull("lab/app", None),
            Code::Unavailable,
            &["502 Bad Gateway"],
        );
        assert_eq!(node.registry.take_requests().len(), 4);
    });
}

#[test]
fn a_stall_or_a_trickle_fails_the_pull_or_sends_it_to_the_next_mirror() {
    in_node(Init::Systemd, |node| {
        node.restart_daemon(&["--pull-stall-seconds", "1"]);
        node.registry.push("lab/app:latest", &image());
        for pause in [Duration::from_secs(1000), Duration::from_millis(10)] {
            node.registry
                .filter_responses(move |_, response| trickling(response, pause));
            assert_refused(
                node.try_pull("lab/app", None),
                Code::Unavailable,
                &[&node.registry.host],
            );
        }

        // With a second host, the pull goes on there from where the first has stalled.
        let healthy = Registry::start();
        healthy.push("lab/app:latest", &image());
        write(
            format!("{CERTS_DIR}/_default/hosts.toml"),
            format!(
                "server = 'http://{}'\n[host.'http://{}']",
                healthy.host, node.registry.host
            ),
        );
        assert_eq!(node.pull("lab/app"), image().id());

        let requests = healthy.take_requests();
        assert!(!requests.is_empty());
        assert!(
            requests
                .iter()
                .all(|request| request.headers.contains_key("range"))
        );
    });
}

#[test]
fn a_token_that_has_expired_is_renewed() {
    in_node(Init::Systemd, |node| {
        node.registry.push("lab/app:latest", &image());
        let challenge = format!("Bearer realm=\"http://{}/moved\"", node.registry.host);
        let answered = AtomicUsize::new(0);
        let token_requests = AtomicUsize::new(0);
        // Each token is good for one request. The token server is behind a redirect, and fails the
        // first time.
        node.registry.filter_responses(move |request, response| {
            if request.path.starts_with("/moved") {
                return Response::new(302, "").header("Location", "/token");
            }
            let current = answered.load(Ordering::Relaxed).to_string();
            if request.path.starts_with("/token")
                && token_requests.fetch_add(1, Ordering::Relaxed) == 0
            {
                return Response::new(503, "");
            }
            if request.path.starts_with("/token") {
                return Response::new(200, json!({"access_token": current}).to_string());
            }
            if request.headers.get("authorization") != Some(&format!("Bearer {current}")) {
                return Response::new(401, "").header("WWW-Authenticate", &challenge);
            }
            answered.fetch_add(1, Ordering::Relaxed);
            response
        });
        assert_eq!(node.pull("lab/app"), image().id());
    });
}

#[test]
fn a_pull_goes_on_while_any_caller_waits_and_stops_with_the_last() {
    in_node(Init::Systemd, |node| {
        node.registry.push("lab/app:latest", &image());
        node.registry
            .filter_responses(|_, response| trickling(response, Duration::from_millis(10)));
        let under_way = || cli::json("image pulls").as_array().unwrap().len();

        // When the only caller gives up, the pull stops and leaves no files.
        node.with_deadline(Duration::from_secs(1))
            .try_pull("lab/app", None)
            .unwrap_err();
        eventually("it has stopped", || {
            under_way() == 0 && sh("ls /var/lib/nacelle/drafts").is_empty()
        });

        // When the first of two callers gives up, the second still gets the image.
        std::thread::scope(|scope| {
            scope.spawn(|| {
                node.with_deadline(Duration::from_secs(3))
                    .try_pull("lab/app", None)
                    .unwrap_err()
            });
            eventually("the first is fetching", || {
                cli::json("image pulls")[0]["layers"][0]["phase"] == "fetching"
            });
            node.registry.filter_responses(|_, response| response);
            for _ in 0..60 {
                scope.spawn(|| {
                    assert_refused(node.try_pull("lab/absent", None), Code::NotFound, &[])
                });
            }
            assert_eq!(node.pull("lab/app"), image().id());
        });
        assert_eq!(under_way(), 0);
    });
}

#[test]
fn a_proxy_serves_pulls_and_is_not_passed_to_cni_plugins() {
    in_node(Init::Systemd, |node| {
        let proxy = Registry::start();
        let origin = node.registry.host.clone();
        proxy.filter_responses(move |request, _| {
            let path = request.path.strip_prefix("http://far.example").unwrap();
            Response::new(307, "").header("Location", format!("http://{origin}{path}"))
        });
        write(
            format!("{CERTS_DIR}/far.example/hosts.toml"),
            "server = 'http://far.example'\nheader.X-Lab = 'yes'",
        );

        lab::shell::write_script("/var/cni/spy", "env >/run/plugin-env");
        lab::runtime::set_network(&[lab::runtime::bridge(), json!({"type": "spy"})]);
        node.kill_daemon();
        node.environment = vec![
            ("HTTP_PROXY", format!("http://{}", proxy.host)),
            ("NO_PROXY", "127.0.0.1".into()),
        ];
        node.start_daemon(&["--cni-bin-dir", "/var/cni", "--cni-bin-dir", "/usr/lib/cni"]);

        node.pull("far.example/library/busybox");
        assert_eq!(proxy.take_requests()[0].headers["x-lab"], "yes");

        // NO_PROXY exempts the node's own registry.
        node.pull("busybox");
        assert_eq!(proxy.take_requests().len(), 0);

        node.run_pod(lab::request::pod("web"));
        assert_eq!(
            sh("grep -c CNI_COMMAND /run/plugin-env; ! grep -i _proxy= /run/plugin-env"),
            "1"
        );
    });
}

#[test]
fn a_mirror_that_sends_corrupt_content_is_skipped() {
    in_node(Init::Systemd, |node| {
        let mirror = Registry::start();
        mirror.push("lab/app:latest", &image());
        node.registry.push("lab/app:latest", &image());
        write(
            format!("{CERTS_DIR}/_default/hosts.toml"),
            format!(
                "server = 'http://{}'\n[host.'http://{}']",
                node.registry.host, mirror.host
            ),
        );

        // The mirror corrupts every response at first, and then only the layer.
        for threshold in [0, 100_000] {
            mirror.filter_responses(move |_, mut response| {
                let length = response.body.len();
                if length > threshold {
                    response.body = vec![b'<'; length].into();
                }
                response
            });
            node.remove_image(&node.pull("lab/app"));
        }
    });
}

#[test]
fn a_slow_registry_does_not_hold_up_the_same_layer_from_another() {
    in_node(Init::Systemd, |node| {
        let slow = Registry::start();
        slow.push("lab/app:latest", &image());
        node.registry.push("lab/app:latest", &image());
        slow.filter_responses(|_, response| trickling(response, Duration::from_millis(10)));
        write(
            format!("{CERTS_DIR}/slow.example/hosts.toml"),
            format!("server = 'http://{}'", slow.host),
        );

        let cri = lab::Cri::clone(node);
        std::thread::spawn(move || cri.try_pull("slow.example/lab/app", None));
        let phase = || cli::json("image pulls")[0]["layers"][0]["phase"].clone();
        eventually("it is fetching", || phase() == "fetching");

        assert_eq!(node.pull("lab/app"), image().id());
        assert_eq!(phase(), "fetching");

        // The restart ends the slow pull.
        node.restart_daemon(&[]);
    });
}

#[test]
fn a_token_is_renewed_when_its_time_is_up() {
    in_node(Init::Systemd, |node| {
        node.registry.push("lab/app:latest", &image());
        let challenge = format!("Bearer realm=\"http://{}/token\"", node.registry.host);
        let issued = AtomicUsize::new(0);
        // The first token expires during the HEAD request. This registry answers an expired token
        // with 403 and no challenge, so the daemon must watch the time itself.
        node.registry.filter_responses(move |request, response| {
            match request.headers.get("authorization") {
                None if request.path.starts_with("/token") => {
                    let token = issued.fetch_add(1, Ordering::Relaxed).to_string();
                    Response::new(200, json!({"token": token, "expires_in": 1}).to_string())
                }
                None => Response::new(401, "").header("WWW-Authenticate", &challenge),
                Some(_) if request.method == "HEAD" => {
                    std::thread::sleep(Duration::from_secs(1));
                    response
                }
                Some(token) if token == "Bearer 0" => Response::new(403, ""),
                Some(_) => response,
            }
        });
        assert_eq!(node.pull("lab/app"), image().id());
    });
}

/// Some servers send `Content-Encoding: gzip` with a gzip layer that they have not compressed
/// again.
#[test]
fn a_gzip_layer_may_be_labelled_as_encoded() {
    in_node(Init::Systemd, |node| {
        let image = Image::empty().archive(
            Layer::default().file("file", "").finish(),
            Compression::Gzip,
        );
        node.registry
            .filter_responses(|_, response| match response.body.first() {
                Some(0x1f) => response.header("Content-Encoding", "gzip"),
                _ => response,
            });
        assert_eq!(node.publish("lab/app:latest", &image), image.id());
    });
}
