//! What one release has stored, every later one opens.
//!
//! `fixtures/store-N.tar.gz` is the root directory of format N, and is never changed. It has the pinned image
//! `lab/kept:1`, whose second layer has a whiteout and an opaque directory, and the pod `lab/old`, which was running
//! with an address. Its app `done` had exited with 7, `running` had not, and `waiting` had not started.

use lab::api::{Mount, PodSandboxState};
use lab::image::Image;
use lab::request::{self, app, volume};
use lab::shell::{repository, write};
use lab::{Init, cli, in_node, sh};
use serde_json::json;

#[test]
fn a_store_of_format_1_opens_whole() {
    in_node(Init::Systemd, |node| {
        node.kill_daemon();
        let fixture = repository().join("tests/fixtures/store-1.tar.gz");
        sh(&format!(
            "rm -r /var/lib/nacelle/*; tar -C /var/lib/nacelle -xf '{}' --xattrs --xattrs-include '*'",
            fixture.display()
        ));
        node.start_daemon(&[]);

        let [old] = &node.pods()[..] else { panic!() };
        assert_eq!(
            (old.metadata.as_ref().unwrap().name.as_str(), old.state()),
            ("old", PodSandboxState::SandboxNotready)
        );
        let mut exits: Vec<_> = node
            .apps()
            .iter()
            .map(|it| node.wait_for_exit(&it.id))
            .map(|it| (it.metadata.unwrap().name, it.exit_code))
            .collect();
        exits.sort();
        assert_eq!(
            exits,
            [
                ("done".into(), 7),
                ("running".into(), 255),
                ("waiting".into(), 255)
            ]
        );

        assert!(node.image("lab/kept:1").unwrap().pinned);
        assert_eq!(
            cli::said("nacelle image verify; ls /var/lib/nacelle/damaged"),
            ""
        );
        node.pull(request::BUSYBOX);
        let kept = Mount {
            image: request::image("lab/kept:1"),
            readonly: true,
            ..volume("", "/kept")
        };
        let files = node.output_of(
            &node.quick_pod(),
            app("app", "cd /kept; grep -r . * | sort").mounting(kept),
        );
        assert_eq!(files, "dir/new:second\nfile:first");
    });
}

#[test]
fn a_stored_image_is_read_anew_and_opens_even_if_go_would_refuse_it() {
    in_node(Init::Systemd, |node| {
        node.kill_daemon();
        let store = |tag: &str, image: Image| {
            let tags = json!({format!("docker.io/lab/stored:{tag}"): 1});
            let record = json!({"tags": tags, "digests": [], "pinned": false, "config": image.config.to_string()});
            write(
                format!("/var/lib/nacelle/images/{}.json", &image.id()[7..]),
                record.to_string(),
            );
        };
        store("lower-case", Image::busybox().with("user", "1000"));
        store(
            "wrong-type",
            Image::busybox().with("User", "5").with("env", 7),
        );
        node.start_daemon(&[]);

        let quick = node.quick_pod();
        let user_of = |name| node.output_of(&quick, app("app", "id -u").of_image(name));
        assert_eq!(
            ["lab/stored:lower-case", "lab/stored:wrong-type"].map(user_of),
            ["1000", "5"]
        );
    });
}

#[test]
fn a_store_of_a_newer_format_is_refused_untouched() {
    in_node(Init::Systemd, |_| {
        sh("mkdir -p /var/newer/drafts/unknown; echo 2 >/var/newer/format");
        let state = || sh("find /var/newer -printf '%p %m %C@\\n'");
        let before = state();
        assert!(
            cli::refusal("nacelle daemon --root /var/newer --state /run/newer")
                .contains("has the format \"2\"")
        );
        assert_eq!(state(), before);
    });
}

#[test]
fn a_layer_that_cannot_be_read_is_set_aside_and_the_next_pull_repairs_it() {
    in_node(Init::Systemd, |node| {
        sh("truncate --size 0 /var/lib/nacelle/layers/*/summary.json");
        node.restart_daemon(&[]);
        assert_eq!(
            (
                node.image(request::BUSYBOX),
                sh("ls /var/lib/nacelle/damaged | wc -l")
            ),
            (None, "2".into())
        );
        node.pull(request::BUSYBOX);
        assert_eq!(
            node.output_of(&node.quick_pod(), app("app", "echo whole")),
            "whole"
        );
    });
}
