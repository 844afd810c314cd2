//! Tests the image store, and how a pull applies and verifies layers.

use lab::api::ImageFsInfoRequest;
use lab::image::{Compression, Image, Layer};
use lab::node::assert_refused;
use lab::registry::Response;
use lab::request::{app, idle};
use lab::{Code, Init, Node, call, in_node, sh};
use serde_json::json;

/// Returns busybox with a file `/mark` that holds `mark`.
fn marked(mark: &str) -> Image {
    Image::busybox().layer(Layer::default().file("mark", mark))
}

/// Returns the number of layers in the store, including those that are being made or deleted.
fn layers_on_disk() -> String {
    sh("find /var/lib/nacelle/{layers,drafts} -mindepth 1 -maxdepth 1 | wc -l")
}

/// Returns the size of the image store, as CRI reports it.
fn used_bytes(node: &Node) -> u64 {
    let info = call!(node.images.image_fs_info(ImageFsInfoRequest {})).unwrap();
    info.image_filesystems[0].used_bytes.unwrap().value
}

#[test]
fn layers_apply_in_order_however_they_are_compressed() {
    in_node(Init::Systemd, |node| {
        let first = Layer::default()
            .file("t/gone", "")
            .file("t/emptied/old", "")
            .file("t/kept", "first")
            .file("t/replaced/child", "")
            .symlink("t/lib", "real")
            .dir("t/real", 0o750);
        let second = Layer::default()
            .file("t/.wh.gone", "")
            .file("t/emptied/new", "")
            .file("t/emptied/.wh..wh..opq", "")
            .file("t/replaced", "")
            .file("t/lib/through", "")
            .hard_link("t/linked", "t/kept")
            .file("../../t/contained", "");
        let repeated = Layer::default().file("t/twice", "a");
        let image = Image::busybox()
            .archive(first.finish(), Compression::Gzip)
            .archive(second.finish(), Compression::Zstd)
            .layer(repeated.clone())
            .layer(Layer::default().file("t/twice", "b"))
            .layer(repeated)
            .layer(Layer::default());
        node.publish("lab/layers:latest", &image);

        let script = "cd /t; echo $(find . -mindepth 1 | cut -c 3- | sort); \
                      echo $(cat linked) $(cat twice) $(stat -c %a real)";
        let expected = "contained emptied emptied/new kept lib linked real real/through replaced \
                        twice\nfirst a 750";
        assert_eq!(
            node.output_of(
                &node.run_host_network_pod(),
                app("app", script).of_image("lab/layers")
            ),
            expected
        );
    });
}

#[test]
fn an_image_may_have_hundreds_of_layers() {
    in_node(Init::Systemd, |node| {
        let mut image = Image::busybox();
        for index in 0..200 {
            image = image.layer(Layer::default().file(&format!("t/{index}"), ""));
        }
        node.publish("lab/tall:latest", &image);
        assert_eq!(
            node.output_of(
                &node.run_host_network_pod(),
                app("app", "ls /t | wc -l").of_image("lab/tall")
            ),
            "200"
        );
    });
}

#[test]
fn an_index_yields_this_machines_image_by_tag_or_digest() {
    in_node(Init::Systemd, |node| {
        let entry = |mark: &str, os: &str, architecture: &str| {
            let mut descriptor = node
                .registry
                .push(&format!("lab/multi:{mark}"), &marked(mark));
            descriptor["platform"] = json!({"os": os, "architecture": architecture});
            descriptor
        };

        let native = Image::empty().config["architecture"]
            .as_str()
            .unwrap()
            .to_owned();
        let entries = [
            entry("attestation", "unknown", "unknown"),
            entry("foreign", "linux", "mips"),
            entry("native", "linux", &native),
        ];
        let index = node.registry.push_index("lab/multi:latest", &entries);

        let by_digest = format!("docker.io/lab/multi@{}", index["digest"].as_str().unwrap());
        assert_eq!(node.pull(&by_digest), marked("native").id());

        let image = node.image(&by_digest).unwrap();
        assert_eq!(image.repo_tags, [""; 0]);
        assert_eq!(image.repo_digests, [by_digest]);

        assert_eq!(node.pull("lab/multi"), image.id);
        assert_eq!(
            node.output_of(
                &node.run_host_network_pod(),
                app("app", "cat /mark").of_image(&image.id)
            ),
            "native"
        );

        let (code, _, notes) = lab::cli::run("nacelle pull --platform linux/mips lab/multi");
        assert_eq!(code, 0, "{notes}");
        assert!(
            notes.contains("lab/multi:latest now names an image for linux/"),
            "{notes}"
        );
        assert_eq!(node.image("lab/multi").unwrap().id, marked("foreign").id());

        node.registry.push_index("lab/multi:others", &entries[..2]);
        assert_refused(
            node.try_pull("lab/multi:others", None),
            Code::NotFound,
            &["only for: unknown/unknown, linux/mips"],
        );
        assert_refused(
            node.try_pull("lab/absent", None),
            Code::NotFound,
            &["pull docker.io/lab/absent:latest", "404 Not Found"],
        );
        assert_refused(
            node.try_pull("Lab/../x", None),
            Code::InvalidArgument,
            &["image name \"Lab/../x\""],
        );
    });
}

#[test]
fn every_digest_is_verified() {
    in_node(Init::Systemd, |node| {
        let image = Image::empty().layer(Layer::default().file("file", "genuine"));
        let manifest = node.registry.push("lab/app:latest", &image)["digest"]
            .as_str()
            .unwrap()
            .to_owned();

        // The registry flips one bit of the manifest, the configuration or the layer.
        let layer = lab::image::digest(&image.layers[0].1);
        for damaged in [manifest.clone(), image.id(), layer] {
            let target = damaged.clone();
            node.registry.filter_responses(move |request, response| {
                let mut body = response.body.to_vec();
                if request.path.contains(&target) {
                    let offset = body.len() / 4;
                    body[offset] ^= 1;
                }
                Response {
                    body: body.into(),
                    ..response
                }
            });
            let refusal = node.try_pull(&format!("lab/app@{manifest}"), None);
            assert_refused(refusal, Code::DataLoss, &[&format!("not {damaged}")]);
        }

        // This image's configuration has the wrong digest for the layer's unpacked content.
        node.registry.filter_responses(|_, response| response);
        let mut lying = image.clone();
        lying.config["rootfs"]["diff_ids"][0] = lab::image::digest(b"other").into();
        node.registry.push("lab/app:lying", &lying);
        assert_refused(
            node.try_pull("lab/app:lying", None),
            Code::DataLoss,
            &["verify the unpacked content"],
        );

        // Only busybox's layer is stored.
        assert_eq!(node.image("lab/app"), None);
        assert_eq!(layers_on_disk(), "1");
    });
}

#[test]
fn a_tag_moves_and_layers_stay_while_an_app_needs_them() {
    in_node(Init::Systemd, |node| {
        let used_at_first = used_bytes(node);
        let old = node.publish("lab/app:latest", &marked("old").with("User", "33:34"));
        let id = node
            .try_create(
                &node.run_host_network_pod(),
                idle("app").of_image("lab/app"),
            )
            .unwrap();

        let new = node.publish("lab/app:latest", &marked("new").with("User", "www-data"));
        node.restart_daemon(&[]);
        let former = node.image(&old).unwrap();
        assert_eq!(former.repo_tags.len(), 0);
        assert_eq!(former.uid.unwrap().value, 33);

        let current = node.image("lab/app").unwrap();
        assert_eq!(current.id, new);
        assert_eq!(current.username, "www-data");

        // The app that was created from the old image keeps that image's layer.
        node.remove_image(&old);
        node.remove_image(&new);
        node.restart_daemon(&[]);
        node.try_start(&id).unwrap();
        assert_eq!(node.exec(&id, "cat /mark"), "old");
        assert_eq!(layers_on_disk(), "2");

        node.remove(&id);
        assert_eq!(layers_on_disk(), "1");
        assert_eq!(used_bytes(node), used_at_first);
    });
}

#[test]
fn the_space_of_an_image_is_free_when_its_removal_returns() {
    in_node(Init::Systemd, |node| {
        node.kill_daemon();
        sh("mkdir /var/disk");
        lab::node::mount_small_disk("/var/disk", 1000);
        node.start_daemon(&["--root", "/var/disk/root"]);
        // kubelet asks the filesystem and not the runtime, and evicts a pod if too little is free.
        let free_inodes = || rustix::fs::statvfs("/var/disk").unwrap().f_ffree;
        let (free_before, used_before) = (free_inodes(), used_bytes(node));

        let mut layer = Layer::default();
        for number in 0..3000 {
            layer = layer.file(&number.to_string(), "content");
        }
        node.publish("lab/app:latest", &Image::empty().layer(layer));
        assert!(free_inodes() < free_before - 3000);
        assert!(used_bytes(node) > used_before + 3000 * 512);

        // kubelet's image collector and its eviction manager can remove an image at the same time.
        std::thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| {
                    node.remove_image("lab/app");
                    assert_eq!(free_inodes(), free_before);
                });
            }
        });
        assert_eq!(used_bytes(node), used_before);
    });
}

#[test]
fn simultaneous_pulls_fetch_each_layer_once() {
    in_node(Init::Systemd, |node| {
        let mut image = Image::empty();
        for index in 0..8 {
            image = image.layer(Layer::default().file("file", vec![index; 1 << 20]));
        }
        node.registry.push("lab/app:latest", &image);
        node.registry.take_requests();

        std::thread::scope(|scope| {
            for _ in 0..10 {
                scope.spawn(|| assert_eq!(node.pull("lab/app"), image.id()));
            }
        });

        let requests = node.registry.take_requests();
        let layer_requests = requests
            .iter()
            .filter(|it| it.path.contains("/blobs/") && !it.path.contains(&image.id()));
        assert_eq!(layer_requests.count(), 8);
    });
}

#[test]
fn an_artifact_is_refused_by_its_type() {
    in_node(Init::Systemd, |node| {
        let kind = "application/vnd.cncf.helm.config.v1+json";
        let config = node.registry.add_blob(kind, br#"{"name": "chart"}"#);
        let chart = node.registry.add_blob(
            "application/vnd.cncf.helm.chart.content.v1.tar+gzip",
            b"chart",
        );
        let manifest_type = "application/vnd.oci.image.manifest.v1+json";
        let manifest = json!({"mediaType": manifest_type, "config": config, "layers": [chart]});
        node.registry.push_document("lab/chart:latest", manifest);

        let pulled = node.try_pull("lab/chart", None);
        assert_refused(
            pulled,
            Code::FailedPrecondition,
            &["not a container image", kind],
        );
    });
}
