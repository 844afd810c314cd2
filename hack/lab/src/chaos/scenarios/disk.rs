//! The store's disk is frozen or busy, or an app makes its use of it hard to measure.

use std::time::Duration;

use super::pulls::assert_pull_is_complete;
use super::{remove_pod, run_pod};
use crate::load::files::{MOVER_IMAGE, mover_app, mover_image, writable_layer_size};
use crate::request::{app, idle, pod};
use crate::shell::hang_timeout;
use crate::{Node, eventually, sh};

/// While this exists, each write to the store's disk waits. Dropping it thaws the disk, even in a
/// panic, because no signal can end a process that waits for a frozen disk.
struct FrozenDisk;

impl FrozenDisk {
    fn freeze() -> Self {
        sh("fsfreeze --freeze /var/lib");
        Self
    }
}

impl Drop for FrozenDisk {
    fn drop(&mut self) {
        sh("fsfreeze --unfreeze /var/lib");
    }
}

/// More pods than the daemon has async workers wait for the store's disk. Lists and statuses must
/// still be answered, and the pods must start once the disk is back.
pub fn frozen_disk(node: &mut Node) {
    let node = &*node;
    let running = run_pod(node, pod("running").on_host_network());
    let id = node.add(&running, idle("app"));

    std::thread::scope(|scope| {
        let frozen = FrozenDisk::freeze();
        let mut starts = Vec::new();
        for number in 0..6 {
            let config = pod(&format!("waiting-{number}")).on_host_network();
            starts.push(scope.spawn(move || run_pod(node, config)));
        }
        // Ask several times, so that some calls come after the starts have reached the disk.
        let cri = node.with_deadline(hang_timeout());
        for _ in 0..5 {
            std::thread::sleep(Duration::from_millis(20));
            assert!(cri.pods().iter().any(|pod| pod.id == running.id));
            assert_eq!(cri.status(&id).finished_at, 0);
        }

        drop(frozen);
        for start in starts {
            let started = start.join().unwrap();
            assert!(node.is_ready(&started));
            remove_pod(node, &started);
        }
    });
    remove_pod(node, &running);
}

/// An app keeps rewriting a large file. A pull of many layers must end, and the pod must stop.
pub fn busy_writer(node: &mut Node) {
    let writer = run_pod(node, pod("writer").on_host_network());
    let script = "while dd if=/dev/zero of=/file bs=1M count=16 conv=notrunc 2>/dev/null
        do echo written; usleep 20000; done";
    let id = node.add(&writer, app("app", script));
    node.wait_for_output(&id, "written");

    assert_pull_is_complete(node, 20);
    assert_eq!(node.status(&id).finished_at, 0);
    remove_pod(node, &writer);
}

/// An app keeps moving its folders. The file that it has written must be counted, and only once.
pub fn moving_folders(node: &mut Node) {
    let image = node.publish(MOVER_IMAGE, mover_image());
    let mover = run_pod(node, pod("mover").on_host_network());
    let id = node.add(&mover, mover_app(16));
    node.wait_for_output(&id, "moving");

    eventually("the file is counted", || {
        (16 << 20..32 << 20).contains(&writable_layer_size(node, &id))
    });
    assert_eq!(node.status(&id).finished_at, 0);
    remove_pod(node, &mover);
    node.remove_image(&image);
}
