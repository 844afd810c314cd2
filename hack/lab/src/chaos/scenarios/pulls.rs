//! Pulls that are many, stalled or hard to unpack.

use super::{remove_pod, run_pod};
use crate::api::Mount;
use crate::load::files::image_with_implied_directories;
use crate::load::pulls::{SharedBase, eight_layers, start_registry, while_registry_stalls};
use crate::node::assert_refused;
use crate::registry::Response;
use crate::request::{self, app, idle, pod, volume};
use crate::{Code, Cri, Node};

/// Eighty pulls wait for a layer that another is fetching, and that one gives up. All must end.
pub fn abandoned_pull(node: &mut Node) {
    // With a registry of their own, these pulls do not make the clients' pulls wait for a turn.
    let host = "shared.example";
    let pulls = SharedBase::start(node, &start_registry(host), host, 80);
    for id in pulls.abandon_first_pull() {
        node.remove_image(&id);
    }
}

/// Seventy pulls wait for a registry. A pod must still start and stop, and another registry's image
/// must arrive.
pub fn stalled_registry(node: &mut Node) {
    let host = "stalled.example";
    let registry = start_registry(host);
    // The registry ends the stall with an error, which saves the time of unpacking 560 layers.
    let not_found = |_| Response::new(404, "");
    let pulls = while_registry_stalls(node, &registry, host, 70, not_found, || {
        let started = run_pod(node, pod("beside-pulls").on_host_network());
        node.add(&started, idle("app"));
        remove_pod(node, &started);
        let id = node.publish("lab/other:latest", &eight_layers("other", 100));
        node.remove_image(&id);
    });
    for pull in pulls {
        assert_refused(pull.join().unwrap(), Code::NotFound, &[]);
    }
}

/// An image has many layers, and no entries for their directories. It must have all of its files.
pub fn implied_directories(node: &mut Node) {
    assert_pull_is_complete(node, 48);
}

/// Pulls an image of this many layers, asserts that an app sees all of its files, and removes it.
pub fn assert_pull_is_complete(node: &Node, layers: usize) {
    let name = "lab/layers:latest";
    let id = node.publish(name, &image_with_implied_directories(layers));
    assert_eq!(count_files(node, name), layers * 10);
    node.remove_image(&id);
}

/// Counts the files that an app sees in an image.
fn count_files(cri: &Cri, image: &str) -> usize {
    let mount = Mount {
        image: request::image(image),
        readonly: true,
        ..volume("", "/image")
    };
    let reader = run_pod(cri, pod("reader").on_host_network());
    let config = app("app", "find /image -type f | wc -l").mounting(mount);
    let count = cri.output_of(&reader, config);
    remove_pod(cri, &reader);
    count.parse().unwrap()
}
