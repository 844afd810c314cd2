//! Many pulls at once, which wait for a registry or for each other.

use std::process::{Child, Command};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, RwLock};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::image::{Image, Layer, digest};
use crate::node::nacelle;
use crate::registry::{Registry, Response};
use crate::runtime::CERTS_DIR;
use crate::shell::write;
use crate::{Cri, Status, cli, eventually};

/// The flags of a daemon that does not give up on a stalled pull while a test runs.
pub const NO_STALL_TIMEOUT: [&str; 2] = ["--pull-stall-seconds", "3600"];

/// A pull on a thread of its own. Its result is the image's ID.
pub type Pull = JoinHandle<Result<String, Status>>;

/// Returns an image of eight layers. Images with the same `base` share the lowest.
pub fn eight_layers(base: &str, number: usize) -> Image {
    let mut image = Image::empty().layer(Layer::default().file("base", base));
    for layer in 1..8 {
        image = image.layer(Layer::default().file("file", format!("{number} {layer}")));
    }
    image
}

/// Returns the digest of one of an image's layers, counted from the lowest.
pub fn blob_digest(image: &Image, layer: usize) -> String {
    digest(&image.layers[layer].1)
}

/// Returns a response that stops after its first byte.
pub fn stalled(response: Response) -> Response {
    Response {
        pause_per_byte: Some(Duration::from_secs(3600)),
        ..response
    }
}

/// Starts a registry that serves the images whose names begin with `host`.
pub fn start_registry(host: &str) -> Registry {
    let registry = Registry::start();
    write(
        format!("{CERTS_DIR}/{host}/hosts.toml"),
        format!("server = 'http://{}'", registry.host),
    );
    registry
}

/// Starts to pull an image.
pub fn start_pull(cri: &Cri, name: &str) -> Pull {
    let cri = cri.clone();
    let name = name.to_owned();
    std::thread::spawn(move || cri.try_pull(&name, None))
}

/// Counts the pulls that have `text` in their image's name and have got their manifest. Those are
/// fetching layers, or waiting to.
pub fn pulls_with_layers(text: &str) -> usize {
    let pulls = cli::json("image pulls");
    let mut count = 0;
    for pull in pulls.as_array().unwrap() {
        if pull["name"].as_str().unwrap().contains(text) && !pull["layers"][0].is_null() {
            count += 1;
        }
    }
    count
}

/// Pulls of images that share their lowest layer. The first pull is stalled in that layer, and the
/// others wait for it.
pub struct SharedBase {
    first: Child,
    others: Vec<(String, Pull)>,
}

impl SharedBase {
    /// Starts the first pull and `count` others from `registry`, which serves `host`. Returns once
    /// all are under way.
    pub fn start(cri: &Cri, registry: &Registry, host: &str, count: usize) -> Self {
        let base = blob_digest(&eight_layers("shared", 0), 0);
        let has_stalled = Arc::new(AtomicBool::new(false));
        let flag = has_stalled.clone();
        registry.filter_responses(move |request, response| {
            if request.path.contains(&base) && !flag.swap(true, Ordering::Relaxed) {
                return stalled(response);
            }
            response
        });

        registry.push("lab/shared:0", &eight_layers("shared", 0));
        let first = Command::new(nacelle())
            .args(["image", "pull", &format!("{host}/lab/shared:0")])
            .spawn()
            .unwrap();
        eventually("the first pull has asked for the base", || {
            has_stalled.load(Ordering::Relaxed)
        });

        let mut others = Vec::new();
        for number in 1..=count {
            let image = eight_layers("shared", number);
            registry.push(&format!("lab/shared:{number}"), &image);
            let pull = start_pull(cri, &format!("{host}/lab/shared:{number}"));
            others.push((image.id(), pull));
        }
        eventually("all pulls are under way", || {
            pulls_with_layers("lab/shared") == count + 1
        });
        Self { first, others }
    }

    /// Makes the first pull give up, and asserts that each of the others then gets its image.
    /// Returns the IDs of those images.
    pub fn abandon_first_pull(mut self) -> Vec<String> {
        self.first.kill().unwrap();
        self.first.wait().unwrap();

        let mut ids = Vec::new();
        for (id, pull) in self.others {
            assert_eq!(pull.join().unwrap().unwrap(), id);
            ids.push(id);
        }
        ids
    }
}

/// Has `registry`, which serves `host`, hold back every layer, and starts `count` pulls from it.
/// Calls `meanwhile` once all of them wait. Then lets the layers through, each as `answer` changes
/// it, and returns the pulls.
pub fn while_registry_stalls(
    cri: &Cri,
    registry: &Registry,
    host: &str,
    count: usize,
    answer: fn(Response) -> Response,
    meanwhile: impl FnOnce(),
) -> Vec<Pull> {
    let lock = Arc::new(RwLock::new(()));
    let holding_back = lock.write().unwrap();
    let registrys_lock = lock.clone();
    registry.filter_responses(move |request, response| {
        let is_layer = request.path.contains("/blobs/") && !response.body.starts_with(b"{");
        if !is_layer {
            return response;
        }
        drop(registrys_lock.read());
        answer(response)
    });

    let mut pulls = Vec::new();
    for number in 0..count {
        let name = format!("lab/stalled:{number}");
        registry.push(&name, &eight_layers(&number.to_string(), number));
        pulls.push(start_pull(cri, &format!("{host}/{name}")));
    }
    eventually("all pulls are under way", || {
        pulls_with_layers("lab/stalled") == count
    });

    meanwhile();
    assert_eq!(pulls_with_layers("lab/stalled"), count);
    drop(holding_back);
    pulls
}
