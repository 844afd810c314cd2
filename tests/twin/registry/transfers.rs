//! Compares how the runtimes resolve an image's name, and fetch what it points to.

use std::io::Write;

use flate2::Compression;
use flate2::write::{DeflateEncoder, GzEncoder};
use lab::image::OCI;
use lab::registry::{Registry, Response};
use lab::sh;
use lab::twin::twin;
use serde_json::json;

use super::{
    ADAS_LOGIN, Sample, WHOLE_PULL, ada, challenge, has_login, outcome, remove_default_mirror,
    set_hosts,
};

/// A pull of an image that the node has costs one HEAD request, which the registry must still
/// authorise.
#[test]
fn a_second_pull_is_one_head_and_still_needs_the_right() {
    twin(|side| {
        remove_default_mirror();
        let registry = &side.registry;
        let host = &side.registry.host;
        let sample = Sample::push("again", &[registry]);
        let by_digest = format!("{host}/team/app@{}", sample.digest());
        sample.pull(side, host, None);
        let accepted: Vec<_> = registry
            .take_requests()
            .iter()
            .map(|it| it.headers["accept"].clone())
            .collect();
        side.note("accepted types", accepted.join("\n"));

        side.expect("second pull", sample.pull(side, host, None), "pulled");

        side.pull(&by_digest);
        side.expect(
            "its requests",
            sample.requests(registry),
            "HEAD tag, HEAD manifest",
        );

        let start = if side.is_nacelle() {
            format!("Pulling image={host}/team/app:again")
        } else {
            format!(r#"PullImage \"{host}/team/app:again\"""#)
        };
        side.expect(
            "starts in the journal",
            side.journal()
                .lines()
                .filter(|line| line.ends_with(&start))
                .count(),
            2,
        );

        registry.filter_responses(|request, response| {
            if has_login(request, ADAS_LOGIN) {
                response
            } else {
                challenge("Basic")
            }
        });
        side.expect("without a login", sample.pull(side, host, None), "failed");
        side.expect(
            "by digest without a login",
            outcome(side.try_pull(&by_digest, None)),
            "failed",
        );
        side.expect("with a login", sample.pull(side, host, ada()), "pulled");

        registry.filter_responses(|_, _| {
            Response::new(200, "<html>Please log in</html>").header("Content-Type", "text/html")
        });
        side.expect(
            "a login page is enough",
            side.try_pull(&by_digest, None).is_ok(),
            false,
        );

        // This registry knows the image's digest and nothing more.
        let other_registry = Registry::start();
        let manifest = sample.manifest.clone();
        other_registry.filter_responses(move |request, not_found| {
            if request.method != "HEAD" {
                return not_found;
            }
            let size = manifest["size"].as_u64().unwrap().try_into().unwrap();
            let media_type = manifest["mediaType"].as_str().unwrap();
            let digest = manifest["digest"].as_str().unwrap();
            Response::new(200, vec![0; size])
                .header("Content-Type", media_type)
                .header("Docker-Content-Digest", digest)
        });
        side.expect(
            "another registry's word",
            sample.pull(side, &other_registry.host, None),
            "not found",
        );

        registry.filter_responses(|_, response| response);
        let moved = Sample::push("moved", &[registry]);
        registry.push("team/app:again", &moved.image);
        side.expect(
            "a moved tag",
            side.pull(&format!("{host}/team/app:again")),
            moved.image.id(),
        );
    });
}

/// Applies one of HTTP's content codings.
fn encode(coding: &str, bytes: &[u8]) -> Vec<u8> {
    match coding {
        "gzip" => {
            let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
            encoder.write_all(bytes).unwrap();
            encoder.finish().unwrap()
        }
        "deflate" => {
            let mut encoder = DeflateEncoder::new(Vec::new(), Compression::fast());
            encoder.write_all(bytes).unwrap();
            encoder.finish().unwrap()
        }
        "zstd" => zstd::encode_all(bytes, 1).unwrap(),
        _ => bytes.into(),
    }
}

/// These registries refuse HEAD, send no digest, encode their responses, break connections, or
/// explain a refusal.
#[test]
fn servers_with_habits_of_their_own() {
    twin(|side| {
        let registry = &side.registry;
        let step = |name: &str, right: &str| {
            let sample = Sample::push(name, &[registry]);
            side.expect(name, sample.pull(side, "reg.example", None), "pulled");
            side.expect(
                format!("{name}: requests"),
                sample.requests(registry),
                right,
            );
        };

        let by_get = "HEAD tag, GET tag, GET config, GET layer";
        registry.filter_responses(|request, response| {
            if request.method == "HEAD" {
                Response::new(405, "")
            } else {
                response
            }
        });
        step("no-head", by_get);
        registry.filter_responses(|_, mut response| {
            response
                .headers
                .retain(|(name, _)| *name != "Docker-Content-Digest");
            response
        });
        step("no-digest", by_get);

        for codings in ["gzip", "deflate", "zstd", "identity", "zstd, gzip"] {
            registry.filter_responses(move |request, response| {
                if request.method == "HEAD" {
                    return response;
                }
                let mut body = response.body.to_vec();
                for coding in codings.split(", ") {
                    body = encode(coding, &body);
                }
                Response {
                    body: body.into(),
                    ..response
                }
                .header("Content-Encoding", codings)
            });
            // The layer repeats the tag. A long tag makes one piece of the response decode to more
            // than a decoder's buffer holds.
            step(&format!("{:_<120}", codings.replace(", ", "-")), WHOLE_PULL);
        }

        registry.filter_responses(|_, mut response| {
            if response.body.len() > 1000 {
                response.cut_at = Some(1000);
            }
            response
        });
        side.expect(
            "often-cut",
            Sample::push("often-cut", &[registry]).pull(side, "reg.example", None),
            "pulled",
        );

        registry.filter_responses(|_, _| {
            Response::new(
                403,
                r#"{"errors": [{"code": "DENIED", "message": "not from there"}]}"#,
            )
        });
        let refusal = side
            .try_pull("reg.example/team/app:denied", None)
            .unwrap_err();
        side.expect(
            "the reason for a 403",
            refusal.message().contains("not from there"),
            true,
        );
    });
}

#[test]
fn a_descriptor_may_hold_its_content_or_name_urls() {
    twin(|side| {
        let registry = &side.registry;
        let storage = &Registry::start();

        // Pushes only a manifest to the registry. The configuration is inside it, and the layer is
        // at the last of three URLs.
        let push = |tag: &str| {
            let sample = Sample::push(tag, &[storage]);
            let config = sample.image.config.to_string();
            let mut config_descriptor =
                storage.add_blob(&format!("{OCI}.config.v1+json"), config.as_bytes());
            config_descriptor["data"] = sh(&format!("printf %s '{config}' | base64 -w 0")).into();
            let mut layer = storage.add_blob(&sample.image.layers[0].0, &sample.image.layers[0].1);
            let url = format!(
                "http://{}/files/{}",
                storage.host,
                layer["digest"].as_str().unwrap()
            );
            layer["urls"] = json!([
                "ftp://127.0.0.1:1/",
                format!("http://{}/absent", storage.host),
                url
            ]);
            let media_type = format!("{OCI}.manifest.v1+json");
            let manifest = json!({
                "schemaVersion": 2,
                "mediaType": media_type,
                "config": config_descriptor,
                "layers": [layer],
            });
            Sample {
                manifest: registry.push_document(&format!("team/app:{tag}"), manifest),
                ..sample
            }
        };

        push("refused");
        let pulled = side.try_pull("reg.example/team/app:refused", None);
        let has_hint =
            pulled.is_err_and(|status| status.message().contains("`foreign_layers = true`"));
        side.expect(
            "urls, by default",
            format!(
                "{} requests; hint: {has_hint}",
                storage.take_requests().len()
            ),
            "0 requests; hint: true",
        );

        set_hosts(
            "reg.example",
            format!(
                "server = 'http://{}'\nforeign_layers = true\nheader.Authorization = 'x'",
                registry.host
            ),
        );
        let sample = push("allowed");
        side.expect(
            "urls, opted in",
            sample.pull(side, "reg.example", None),
            "pulled",
        );
        side.expect(
            "requests for them",
            sample.requests(storage),
            "GET absent, GET layer",
        );
        side.expect(
            "the configuration is fetched",
            sample.requests(registry).contains("config"),
            false,
        );

        let hosts = format!(
            "server = 'http://{}'\nforeign_layers = true\nforward_credentials = true",
            registry.host
        );
        set_hosts("reg.example", hosts);
        let sample = push("asking");
        storage.filter_responses(|_, _| challenge("Basic realm=x"));
        sample.pull(side, "reg.example", ada());
        side.expect(
            "urls get the secret",
            sample.requests(storage).contains("as ada"),
            false,
        );
    });
}
