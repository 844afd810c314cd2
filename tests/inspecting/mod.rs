//! Tests the verbs with which an admin looks into pods and the node.

mod debugging;
mod disk;
mod files;
mod history;
mod leaving;
mod reasons;
mod report;

use lab::Node;
use lab::image::{Image, Layer};
use lab::shell::tool;

/// Publishes `lab/bare`, which has no shell. It has a file, and a program that sleeps.
fn publish_bare_image(node: &Node) {
    let program = std::fs::read(tool("busybox-static")).unwrap();
    let layer = Layer::default()
        .program("sleep", program)
        .file("note", "from the image");
    let image = Image::empty()
        .layer(layer)
        .with("Entrypoint", vec!["/sleep", "1000"]);
    node.publish("lab/bare:latest", &image);
}
