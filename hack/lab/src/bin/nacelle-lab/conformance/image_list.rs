//! Lets node e2e pull its whole list of images, as its specs for image garbage collection do.

use std::fs;
use std::path::Path;

use lab::image::{Image, Layer};
use lab::registry::Registry;
use lab::runtime::{Runtime, SOCKET};
use lab::sh;
use lab::shell::write;
use serde_json::{Value, json};

/// What the names of those specs begin with.
pub const SPECS: &str = "ImageG";

/// The images of the list that no spec runs. They are there for kubelet to remove.
const UNUSED: [&str; 10] = [
    "gcr.io/cadvisor/cadvisor:v0.47.2",
    "registry.k8s.io/e2e-test-images/node-perf/npb-ep:1.6.0",
    "registry.k8s.io/e2e-test-images/node-perf/npb-is:1.7.0",
    "registry.k8s.io/e2e-test-images/node-perf/pytorch-wide-deep:1.0.0",
    "registry.k8s.io/e2e-test-images/perl:5.26",
    "registry.k8s.io/e2e-test-images/sample-device-plugin:1.8.0",
    "registry.k8s.io/e2e-test-images/volume/nfs:1.6.0",
    "registry.k8s.io/etcd:3.7.0-0",
    "docker.io/nfvpe/sriov-device-plugin:v3.1",
    "registry.k8s.io/node-problem-detector/node-problem-detector:v1.35.2",
];
/// One spec goes 10,000 inodes past kubelet's threshold, and expects removing images to free those.
const FILES_PER_IMAGE: usize = 3000;

/// The one image that the list names by its digest.
const BY_DIGEST: &str = "registry.k8s.io/e2e-test-images/busybox\
    @sha256:a9155b13325b2abef48e71de77bb8ac015412a566829f621d06bfae5c699b1b9";

/// Provides the images of the list that the other specs do not need. The runtime must be running.
pub fn complete(registry: &Registry, runtime: Runtime, nacelle: &Path) {
    let cri = lab::Cri::new(SOCKET);
    for name in UNUSED {
        let (_host, path) = name.split_once('/').unwrap();
        registry.push(path, &image_with_files(path, FILES_PER_IMAGE));
        // The specs count the free inodes right after their own pulls, but kubelet's count can be
        // 10 seconds old. So the images must be there before kubelet starts.
        cri.pull(name);
    }

    // No stand-in has that digest, so no runtime would pull it. But the suite pulls only what the
    // runtime lacks. So a stand-in gets the name in the store, and is pinned so that it stays.
    let stand_in = image_with_files("pinned", 1);
    let name = "registry.k8s.io/pinned:latest";
    registry.push("pinned:latest", &stand_in);
    cri.pull(name);
    if runtime == Runtime::Nacelle {
        sh("systemctl stop runtime");
        name_and_pin_in_record(&stand_in);
        runtime.start(nacelle);
    } else {
        let images = format!("ctr --address {SOCKET} --namespace k8s.io images");
        sh(&format!(
            "{images} tag --local {name} {BY_DIGEST}
             {images} label {BY_DIGEST} io.cri-containerd.pinned=pinned"
        ));
    }
}

/// Returns an image whose one layer has `count` empty files in the directory `dir`.
fn image_with_files(dir: &str, count: usize) -> Image {
    let mut layer = Layer::default();
    for number in 0..count {
        layer = layer.file(&format!("{dir}/{number}"), "");
    }
    Image::empty().layer(layer)
}

/// Edits an image's record, because none of nacelle's commands gives an image a false digest.
fn name_and_pin_in_record(image: &Image) {
    let id = image.id().replace("sha256:", "");
    let path = format!("/var/lib/nacelle/images/{id}.json");
    let mut record: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    record["digests"] = json!([BY_DIGEST]);
    record["pinned"] = json!(true);
    write(path, record.to_string());
}
