//! Runs one boot of the test VM between power cuts. It checks what the last boot has left on the
//! disk, and then makes more pods and images until it cuts the power.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fastrand::Rng;
use lab::api::{ListImagesRequest, PodSandbox, PodSandboxState};
use lab::image::{Image, Layer};
use lab::request::{self, BUSYBOX, app, idle, pod};
use lab::{Node, call, leftovers, sh};

const FILES_IN_A_LAYER: u64 = 12;
const LAYERS: u64 = 3;

/// How a boot ends.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Ending {
    /// Cut the power in the middle of the work.
    Cut,
    /// Shut down in an orderly way, with apps running.
    Clean,
    /// Only check what the last boot has left.
    Last,
}

/// The arguments of `nacelle-lab power`.
#[derive(clap::Args)]
pub struct Arguments {
    /// A file that lists what the daemon has acknowledged. It is on the host, so it survives a cut.
    record: PathBuf,
    seed: u64,
    ending: Ending,
}

/// Checks the last boot's work against the record, and then does this boot's work.
pub fn run(arguments: &Arguments) {
    mount_disk();
    let node = Node::start();
    let record = &arguments.record;
    check_last_boot(&node, &std::fs::read_to_string(record).unwrap());

    std::fs::write(record, "").unwrap();
    match arguments.ending {
        Ending::Cut => work_until_cut(&node, record, arguments.seed),
        Ending::Clean => shut_down(&node, record),
        Ending::Last => append(record, "ended"),
    }
}

/// Puts the daemon's store and the apps' logs on the disk that is kept from boot to boot.
fn mount_disk() {
    sh("mknod /dev/vdb b $(tr : ' ' </sys/block/vdb/dev)
        mkdir -p /var/disk /var/log/pods
        mount /dev/vdb /var/disk
        mkdir -p /var/disk/{lib,logs}
        mount --bind /var/disk/lib /var/lib
        mount --bind /var/disk/logs /var/log/pods");
}

fn append(record: &Path, line: &str) {
    let mut file = std::fs::File::options().append(true).open(record).unwrap();
    file.write_all(format!("{line}\n").as_bytes()).unwrap();
}

fn image_name(number: u64) -> String {
    format!("lab/data:{number}")
}

/// Returns the path and the content of each file in one layer of a numbered image.
fn files(image: u64, layer: u64) -> Vec<(String, Vec<u8>)> {
    let mut files = Vec::new();
    for file in 0..FILES_IN_A_LAYER {
        let content = format!("{image} {layer} {file}\n").repeat(500 << (file % 5));
        files.push((format!("{layer}/{file}"), content.into_bytes()));
    }
    files
}

fn numbered_image(number: u64) -> Image {
    let mut image = Image::empty();
    for index in 0..LAYERS {
        let mut layer = Layer::default();
        for (path, content) in files(number, index) {
            layer = layer.file(&path, content);
        }
        image = image.layer(layer);
    }
    image
}

/// Checks the pods and the images of the last boot, and removes them.
fn check_last_boot(node: &Node, acknowledged: &str) {
    let old_pods = node.pods();
    let numbers = stored_image_numbers(node);
    assert_nothing_is_lost(node, &old_pods, acknowledged);
    remove_old_pods(node, &old_pods);
    assert_eq!(sh("ls /var/lib/nacelle/damaged"), "");
    verify_and_remove_images(node, &numbers);
    println!(
        "{} images are whole; {} old pods were not ready, and are gone with their addresses",
        numbers.len(),
        old_pods.len()
    );
}

fn stored_image_numbers(node: &Node) -> Vec<u64> {
    let response = call!(node.images.list_images(ListImagesRequest::default())).unwrap();
    response
        .images
        .iter()
        .filter_map(|image| image.repo_tags[0].rsplit(':').next()?.parse().ok())
        .collect()
}

/// Asserts that the daemon still knows each pod, image and exit code in the record.
fn assert_nothing_is_lost(node: &Node, old_pods: &[PodSandbox], acknowledged: &str) {
    for line in acknowledged.lines() {
        let words: Vec<_> = line.split(' ').collect();
        match words[..] {
            ["pod", id] => assert!(
                old_pods.iter().any(|pod| pod.id == id),
                "the {line} is lost"
            ),
            ["image", name] => assert!(node.image(name).is_some(), "the {line} is lost"),
            ["exit", id, code] => {
                assert_eq!(node.status(id).exit_code.to_string(), code);
                assert!(node.log(id).stdout.ends_with("last line\n"));
            }
            _ => {}
        }
    }
}

/// Asserts that the last boot's pods and apps are reported as ended, and that removing them leaves
/// nothing behind.
fn remove_old_pods(node: &Node, old_pods: &[PodSandbox]) {
    for pod in old_pods {
        assert_eq!(pod.state(), PodSandboxState::SandboxNotready);
    }
    for app in node.apps() {
        assert_ne!(node.status(&app.id).finished_at, 0);
    }
    for pod in old_pods {
        node.remove_pod(&pod.id);
    }
    leftovers::wait_for_none();
}

/// Mounts the images as volumes of one app, and compares each file with what it should hold.
fn verify_and_remove_images(node: &Node, numbers: &[u64]) {
    let mut reader = idle("reader");
    for &number in numbers {
        let mut volume = request::volume("", &format!("/{number}"));
        volume.image = request::image(&image_name(number));
        volume.readonly = true;
        reader = reader.mounting(volume);
    }
    let pod = node.run_host_network_pod();
    let pid = node.pid(&node.add(&pod, reader));

    for &number in numbers {
        for (path, expected) in (0..LAYERS).flat_map(|layer| files(number, layer)) {
            let found = std::fs::read(format!("/proc/{pid}/root/{number}/{path}")).unwrap();
            assert!(found == expected, "{path} of {number}");
        }
        node.remove_image(&image_name(number));
    }
    node.remove_pod(&pod.id);
}

/// Pulls images and starts pods on two threads, and cuts the power at a random moment.
fn work_until_cut(node: &Node, record: &Path, seed: u64) {
    std::thread::scope(|scope| {
        scope.spawn(|| keep_pulling_images(node, record, seed * 1000));
        scope.spawn(|| keep_starting_pods(node, record));
        // Wait for one of each, so that the next boot has something to check even on a slow
        // machine.
        let has_both = |lines: String| lines.contains("image ") && lines.contains("pod ");
        lab::eventually("an image and a pod are acknowledged", || {
            std::fs::read_to_string(record).is_ok_and(has_both)
        });
        std::thread::sleep(Duration::from_millis(Rng::with_seed(seed).u64(..5000)));
        append(record, "ended");
        // This resets the machine at once, without writing anything to disk. QEMU then exits.
        std::fs::write("/proc/sysrq-trigger", "b").unwrap();
    });
}

fn keep_pulling_images(node: &Node, record: &Path, first_number: u64) {
    for number in first_number.. {
        let name = image_name(number);
        node.publish(&name, &numbered_image(number));
        append(record, &format!("image {name}"));
    }
}

fn keep_starting_pods(node: &Node, record: &Path) {
    for number in 0_u64.. {
        let started = node.run_pod(pod(&format!("pod-{number}")));
        append(record, &format!("pod {}", started.id));
        node.add(&started, idle("app").of_image(BUSYBOX));
    }
}

/// Starts apps that handle SIGTERM, and has systemd stop them as it does at a shutdown. The next
/// boot checks their exit codes and their last lines.
fn shut_down(node: &Node, record: &Path) {
    for code in 1..=3 {
        let script =
            format!("trap 'echo last line; exit {code}' TERM; echo ready; sleep 1000000 & wait");
        let started = node.run_pod(pod(&format!("clean-{code}")));
        let id = node.add(&started, app("app", &script));
        node.wait_for_output(&id, "ready");
        append(record, &format!("exit {id} {code}"));
    }
    sh(&format!(
        "kill {}; systemctl start --job-mode replace-irreversibly shutdown.target",
        node.daemon_pid()
    ));
    lab::eventually("the pods have stopped", || {
        lab::shell::try_sh("pgrep nacelle-stage1").is_err()
    });
    sh("sync");
    append(record, "ended");
}
