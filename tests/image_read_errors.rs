//! An error from reading the image store destroys nothing, unless it shows damage.

use lab::image::{Image, Layer};
use lab::inject::{break_reads, mend_reads};
use lab::node::assert_refused;
use lab::request::{app, idle};
use lab::{Code, Init, cli, eventually, in_node, sh};

const STORE: &str = "/var/lib/nacelle";

fn marked(mark: &str) -> Image {
    Image::busybox().layer(Layer::default().file("mark", mark))
}

fn record_of(id: &str) -> String {
    format!(
        "{STORE}/images/{}.json",
        id.strip_prefix("sha256:").unwrap()
    )
}

fn layer_marked(mark: &str) -> String {
    let file = sh(&format!("grep -lx {mark} {STORE}/layers/*/fs/mark"));
    file.strip_suffix("/fs/mark").unwrap().into()
}

fn exists(path: &str) -> bool {
    std::fs::exists(path).unwrap()
}

fn set_aside() -> String {
    sh(&format!("ls {STORE}/damaged"))
}

#[test]
fn an_unread_image_keeps_its_tags_its_pin_and_its_layers() {
    in_node(Init::Systemd, |node| {
        let id = node.publish("lab/kept:1", &marked("kept"));
        node.publish("lab/kept:2", &marked("kept"));
        node.publish("lab/other:1", &marked("other"));
        cli::stdout_of("nacelle image pin lab/kept:1");
        let before = node.image(&id).unwrap();
        let kept_layer = layer_marked("kept");
        let other_layer = layer_marked("other");

        break_reads(&record_of(&id));
        node.restart_daemon(&[]);
        let cause = ["Input/output error"];
        assert_refused(node.try_pull("lab/kept:1", None), Code::Unavailable, &cause);
        for name in [id.as_str(), "lab/kept:2"] {
            assert_refused(node.try_remove_image(name), Code::Unavailable, &cause);
        }
        node.remove_image("lab/other:1");
        assert!(exists(&kept_layer) && exists(&other_layer));

        mend_reads(&record_of(&id));
        eventually("the record is read", || node.image(&id).is_some());
        let after = node.image(&id).unwrap();
        assert_eq!(after.repo_tags, before.repo_tags);
        assert!(after.pinned);
        eventually("layers are collected again", || !exists(&other_layer));
        assert!(exists(&kept_layer));
        assert_eq!(set_aside(), "");
    });
}

#[test]
fn a_tag_that_moves_away_from_an_unread_image_does_not_come_back() {
    in_node(Init::Systemd, |node| {
        let old = node.publish("lab/app:1", &marked("old"));
        break_reads(&record_of(&old));
        node.restart_daemon(&[]);
        let new = node.publish("lab/app:1", &marked("new"));

        mend_reads(&record_of(&old));
        eventually("the record is read", || node.image(&old).is_some());
        assert_eq!(node.image("lab/app:1").unwrap().id, new);
        node.remove_image(&new);
        node.restart_daemon(&[]);
        assert_eq!(node.image("lab/app:1"), None);
    });
}

#[test]
fn a_layer_whose_summary_is_unread_is_used_and_held_by_its_apps() {
    in_node(Init::Systemd, |node| {
        let id = node.publish("lab/app:latest", &marked("held"));
        let size = node.image(&id).unwrap().size;
        let pod = node.run_host_network_pod();
        let running = node.add(&pod, idle("running").of_image("lab/app"));
        let summary = format!("{}/summary.json", layer_marked("held"));

        break_reads(&summary);
        node.restart_daemon(&[]);
        let reader = app("reader", "cat /mark").of_image("lab/app");
        assert_eq!(node.output_of(&pod, reader), "held");

        mend_reads(&summary);
        eventually("its size is known", || {
            node.image(&id).unwrap().size == size
        });
        node.remove_image(&id);
        assert_eq!(node.exec(&running, "cat /mark"), "held");
        assert!(exists(&summary));
        assert_eq!(set_aside(), "");
    });
}

#[test]
fn a_summary_that_turns_out_to_be_damaged_costs_its_image_alone() {
    in_node(Init::Systemd, |node| {
        let id = node.publish("lab/app:latest", &marked("rotten"));
        let summary = format!("{}/summary.json", layer_marked("rotten"));
        sh(&format!("truncate --size 3 {summary}"));
        break_reads(&summary);
        node.restart_daemon(&[]);
        assert!(node.image(&id).is_some());

        mend_reads(&summary);
        eventually("the layer is set aside", || !set_aside().is_empty());
        assert_eq!(node.image(&id), None);
        assert!(node.image("busybox").is_some());
        assert_eq!(node.pull("lab/app"), id);
    });
}

#[test]
fn verify_reports_a_read_error_and_keeps_the_layer() {
    in_node(Init::Systemd, |node| {
        let id = node.publish("lab/app:latest", &marked("sound"));
        let file = format!("{}/fs/mark", layer_marked("sound"));
        break_reads(&file);
        let message = cli::error_of("nacelle image verify");
        assert!(
            message.contains("lab/app:latest") && message.contains("Input/output error"),
            "{message}"
        );

        mend_reads(&file);
        assert_eq!(cli::stdout_of("nacelle image verify"), "");
        assert!(node.image(&id).is_some());
        assert_eq!(set_aside(), "");
    });
}
