//! What an app has written to its root filesystem is reported, whatever the app does with it.

use lab::load::files::{MOVER_IMAGE, mover_app, mover_image, writable_layer_size};
use lab::{Init, eventually, in_node};

#[test]
fn an_app_that_keeps_moving_its_folders_cannot_hide_them() {
    in_node(Init::Systemd, |node| {
        node.publish(MOVER_IMAGE, mover_image());
        let id = node.add(&node.run_host_network_pod(), mover_app(50));
        node.wait_for_output(&id, "moving");

        eventually("the file is counted", || {
            (50 << 20..100 << 20).contains(&writable_layer_size(node, &id))
        });
        assert_eq!(node.status(&id).finished_at, 0);
    });
}
