//! One boot of the test VM: look at what the last boot left on the disk, make more, and cut the power meanwhile.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fastrand::Rng;
use lab::api::{ListImagesRequest, Mount, PodSandboxState};
use lab::image::{Image, Layer};
use lab::request::{self, BUSYBOX, app, idle, pod};
use lab::{Node, call, leftovers, sh};

const FILES_IN_A_LAYER: u64 = 12;
const LAYERS: u64 = 3;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Ending {
    Cut,
    Clean,
    /// Only look
    Last,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// On the host, where no cut reaches: what the daemon has acknowledged
    ledger: PathBuf,
    seed: u64,
    ending: Ending,
}

pub fn run(
    Arguments {
        ledger,
        seed,
        ending,
    }: &Arguments,
) {
    sh("mknod /dev/vdb b $(tr : ' ' </sys/block/vdb/dev); mkdir -p /var/disk /var/log/pods; mount /dev/vdb /var/disk
        mkdir -p /var/disk/{lib,logs}; mount --bind /var/disk/lib /var/lib; mount --bind /var/disk/logs /var/log/pods");
    let node = Node::start();
    let told = std::fs::read_to_string(ledger).unwrap();
    check(&node, &told);
    std::fs::write(ledger, "").unwrap();
    match ending {
        Ending::Cut => work_until_cut(&node, ledger, *seed),
        Ending::Clean => shut_down(&node, ledger),
        Ending::Last => note(ledger, "ended"),
    }
}

fn note(ledger: &Path, line: &str) {
    std::fs::File::options()
        .append(true)
        .open(ledger)
        .unwrap()
        .write_all(format!("{line}\n").as_bytes())
        .unwrap();
}

/// Each file's path and content.
fn files(image: u64, layer: u64) -> impl Iterator<Item = (String, Vec<u8>)> {
    (0..FILES_IN_A_LAYER).map(move |file| {
        (
            format!("{layer}/{file}"),
            format!("{image} {layer} {file}\n")
                .repeat(500 << (file % 5))
                .into_bytes(),
        )
    })
}

fn check(node: &Node, told: &str) {
    let (old_pods, images) = (
        node.pods(),
        call!(node.images.list_images(ListImagesRequest::default()))
            .unwrap()
            .images,
    );
    for line in told.lines() {
        match line.split(' ').collect::<Vec<_>>()[..] {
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
    assert!(
        old_pods
            .iter()
            .all(|pod| pod.state() == PodSandboxState::SandboxNotready)
    );
    assert!(
        node.apps()
            .iter()
            .all(|app| node.status(&app.id).finished_at != 0)
    );
    old_pods.iter().for_each(|pod| node.remove_pod(&pod.id));
    leftovers::wait_for_none();
    assert_eq!(sh("ls /var/lib/nacelle/damaged"), "");

    let numbers: Vec<u64> = images
        .iter()
        .filter_map(|image| image.repo_tags[0].rsplit(':').next()?.parse().ok())
        .collect();
    let volume = |number| Mount {
        image: request::image(&format!("lab/data:{number}")),
        readonly: true,
        ..request::volume("", &format!("/{number}"))
    };
    let reader = node.quick_pod();
    let pid = node.pid(
        &node.add(
            &reader,
            numbers
                .iter()
                .map(volume)
                .fold(idle("reader"), |app, volume| app.mounting(volume)),
        ),
    );
    for &number in &numbers {
        for (path, content) in (0..LAYERS).flat_map(|layer| files(number, layer)) {
            assert!(
                std::fs::read(format!("/proc/{pid}/root/{number}/{path}")).unwrap() == content,
                "{path} of {number}"
            );
        }
        node.remove_image(&format!("lab/data:{number}"));
    }
    node.remove_pod(&reader.id);
    println!(
        "{} images are whole; {} old pods were not ready, and are gone with their addresses",
        numbers.len(),
        old_pods.len()
    );
}

fn work_until_cut(node: &Node, ledger: &Path, seed: u64) {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for number in seed * 1000.. {
                let layer = |layer| {
                    files(number, layer).fold(Layer::default(), |all, (path, content)| {
                        all.file(&path, content)
                    })
                };
                let name = format!("lab/data:{number}");
                node.publish(
                    &name,
                    &(0..LAYERS).map(layer).fold(Image::empty(), Image::layer),
                );
                note(ledger, &format!("image {name}"));
            }
        });
        scope.spawn(|| {
            for number in 0_u64.. {
                let started = node.run_pod(pod(&format!("pod-{number}")));
                note(ledger, &format!("pod {}", started.id));
                node.add(&started, idle("app").of_image(BUSYBOX));
            }
        });
        // However slow the machine, the next boot has something to look for.
        let has_both = |told: String| told.contains("image ") && told.contains("pod ");
        lab::eventually("an image and a pod are acknowledged", || {
            std::fs::read_to_string(ledger).is_ok_and(has_both)
        });
        std::thread::sleep(Duration::from_millis(Rng::with_seed(seed).u64(..5000)));
        note(ledger, "ended");
        // An immediate reset, with nothing written back. QEMU then exits.
        std::fs::write("/proc/sysrq-trigger", "b").unwrap();
    });
}

fn shut_down(node: &Node, ledger: &Path) {
    for code in 1..=3 {
        let script =
            format!("trap 'echo last line; exit {code}' TERM; echo ready; sleep 1000000 & wait");
        let id = node.add(
            &node.run_pod(pod(&format!("clean-{code}"))),
            app("app", &script),
        );
        node.wait_for_output(&id, "ready");
        note(ledger, &format!("exit {id} {code}"));
    }
    sh(&format!(
        "kill {}; systemctl start --job-mode replace-irreversibly shutdown.target",
        node.daemon_pid()
    ));
    lab::eventually("the pods have stopped", || {
        lab::shell::try_sh("pgrep nacelle-stage1").is_err()
    });
    sh("sync");
    note(ledger, "ended");
}
