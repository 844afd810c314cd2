//! The daemon starts while a file of the image store cannot be read.

use crate::chaos::setup::DAEMON_FLAGS;
use crate::image::{Image, Layer};
use crate::inject::{break_reads, mend_reads};
use crate::load::pulls::blob_digest;
use crate::node::assert_refused;
use crate::{Code, Node, cli, eventually};

const NAME: &str = "lab/unreadable:latest";

fn image() -> Image {
    Image::empty().layer(Layer::default().file("file", "unreadable"))
}

/// Returns the path of the summary of the image's layer. The chain ID of a lowest layer that is not
/// compressed is the digest of its blob.
fn summary_path() -> String {
    let chain_id = blob_digest(&image(), 0).replace("sha256:", "");
    format!("/var/lib/nacelle/layers/{chain_id}/summary.json")
}

/// An image whose record cannot be read must be unavailable, and must then come back with its tag,
/// its pin and its layer.
pub fn unreadable_image(node: &mut Node) {
    let id = node.publish(NAME, &image());
    cli::stdout_of(&format!("nacelle image pin {NAME}"));
    let before = node.image(&id);
    let record = format!("/var/lib/nacelle/images/{}.json", id.replace("sha256:", ""));

    break_reads(&record);
    node.restart_daemon(&DAEMON_FLAGS);
    let cause = ["Input/output error"];
    assert_refused(node.try_remove_image(&id), Code::Unavailable, &cause);

    mend_reads(&record);
    eventually("the image is back", || node.image(&id).is_some());
    assert_eq!(node.image(&id), before);
    assert!(std::fs::exists(summary_path()).unwrap());
    node.remove_image(&id);
}

/// An image must stay listed while the summary of its layer cannot be read, and must then have its
/// size again.
pub fn unreadable_layer(node: &mut Node) {
    let id = node.publish(NAME, &image());
    let before = node.image(&id);

    break_reads(&summary_path());
    node.restart_daemon(&DAEMON_FLAGS);
    assert!(node.image(&id).is_some());

    mend_reads(&summary_path());
    eventually("the image is as before", || node.image(&id) == before);
    node.remove_image(&id);
}
