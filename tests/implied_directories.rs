//! Layers whose archives have no entries for their directories.

use std::process::Command;

use lab::image::{Image, Layer};
use lab::load::files::image_with_implied_directories;
use lab::request::app;
use lab::shell::try_sh;
use lab::{Init, Node, eventually, in_node, sh};

/// Counts the system calls with which the daemon looks at files while it pulls an image of
/// this many layers.
fn lookups_in_pull(node: &Node, layers: usize) -> usize {
    let daemon = node.daemon_pid();
    let trace = format!("/var/trace-{layers}");
    let mut strace = Command::new("strace")
        .args(["-f", "-qq", "-e", "trace=%file,getdents64,fgetxattr"])
        .args(["-o", &trace, "-p", &daemon.to_string()])
        .spawn()
        .unwrap();
    let find_untraced = format!("grep -P 'TracerPid:\\t0' /proc/{daemon}/task/*/status");
    eventually("each thread is traced", || try_sh(&find_untraced).is_err());

    node.publish(
        &format!("lab/app:{layers}"),
        &image_with_implied_directories(layers),
    );
    sh(&format!("kill {}", strace.id()));
    strace.wait().unwrap();
    sh(&format!("grep -vc resumed {trace}")).parse().unwrap()
}

#[test]
fn four_times_the_layers_take_four_times_the_lookups() {
    in_node(Init::Systemd, |node| {
        let few = lookups_in_pull(node, 12);
        let many = lookups_in_pull(node, 48);
        eprintln!("{few} lookups for 12 layers, and {many} for 48");
        assert!(many > 3 * few && many < 5 * few);
    });
}

#[test]
fn a_directory_inherits_only_from_one_that_lower_layers_still_show() {
    in_node(Init::Systemd, |node| {
        let parents = ["kept", "emptied", "removed"];
        let mut first = Layer::default();
        let mut files = Layer::default();
        for parent in parents {
            first = first.dir(&format!("{parent}/dir"), 0o700);
            files = files.file(&format!("{parent}/dir/file"), "");
        }
        let hiding = Layer::default()
            .file("emptied/.wh..wh..opq", "")
            .file(".wh.removed", "");
        let image = Image::busybox()
            .layer(first)
            .layer(files.clone())
            .layer(hiding)
            .layer(Layer::default().dir("removed", 0o755))
            .layer(files);
        node.publish("lab/app:latest", &image);

        let modes = app("app", "stat -c %a /kept/dir /emptied/dir /removed/dir");
        assert_eq!(
            node.output_of(&node.run_host_network_pod(), modes.of_image("lab/app")),
            "700\n755\n755"
        );
    });
}
