//! Each release opens the stores that earlier releases wrote.
//!
//! `fixtures/store-N.tar.gz` is the daemon's root directory in format N, and is never changed. It
//! has:
//!
//! - the pinned image `lab/kept:1`, whose second layer has a whiteout and an opaque directory;
//! - the pod `lab/old`, which was running and had an address. Its app `done` had exited with 7,
//!   `running` was running, and `waiting` had not been started.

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
            "rm -r /var/lib/nacelle/*
             tar -C /var/lib/nacelle -xf '{}' --xattrs --xattrs-include '*'",
            fixture.display()
        ));
        node.start_daemon(&[]);

        let [old] = &node.pods()[..] else {
            panic!("the store does not have exactly one pod")
        };
        assert_eq!(old.metadata.as_ref().unwrap().name, "old");
        assert_eq!(old.state(), PodSandboxState::SandboxNotready);
        let mut exits = Vec::new();
        for app in node.apps() {
            let status = node.wait_for_exit(&app.id);
            exits.push((status.metadata.unwrap().name, status.exit_code));
        }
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
            cli::stdout_of("nacelle image verify; ls /var/lib/nacelle/damaged"),
            ""
        );
        node.pull(request::BUSYBOX);
        let kept = Mount {
            image: request::image("lab/kept:1"),
            readonly: true,
            ..volume("", "/kept")
        };
        let files = node.output_of(
            &node.run_host_network_pod(),
            app("app", "cd /kept; grep -r . * | sort").mounting(kept),
        );
        assert_eq!(files, "dir/new:second\nfile:first");
    });
}

#[test]
fn a_stored_configuration_is_parsed_by_todays_rules_and_opens_even_if_a_pull_would_refuse_it() {
    in_node(Init::Systemd, |node| {
        node.kill_daemon();
        let store = |tag: &str, image: Image| {
            let tags = json!({format!("docker.io/lab/stored:{tag}"): 1});
            let record = json!({
                "tags": tags,
                "digests": [],
                "pinned": false,
                "config": image.config.to_string(),
            });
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

        let host_pod = node.run_host_network_pod();
        let user_of = |name| node.output_of(&host_pod, app("app", "id -u").of_image(name));
        assert_eq!(user_of("lab/stored:lower-case"), "1000");
        assert_eq!(user_of("lab/stored:wrong-type"), "5");
    });
}

#[test]
fn a_store_of_a_newer_format_is_refused_untouched() {
    in_node(Init::Systemd, |_| {
        sh("mkdir -p /var/newer/drafts/unknown; echo 2 >/var/newer/format");
        let state = || sh("find /var/newer -printf '%p %m %C@\\n'");
        let before = state();
        let message = cli::error_of("nacelle daemon --root /var/newer --state /run/newer");
        assert!(message.contains("has the format \"2\""), "{message}");
        assert_eq!(state(), before);
    });
}

#[test]
fn a_layer_that_cannot_be_read_is_set_aside_and_the_next_pull_repairs_it() {
    in_node(Init::Systemd, |node| {
        sh("truncate --size 0 /var/lib/nacelle/layers/*/summary.json");
        node.restart_daemon(&[]);
        assert_eq!(node.image(request::BUSYBOX), None);
        // Both the layer and the image's record are set aside.
        assert_eq!(sh("ls /var/lib/nacelle/damaged | wc -l"), "2");
        node.pull(request::BUSYBOX);
        assert_eq!(
            node.output_of(&node.run_host_network_pod(), app("app", "echo whole")),
            "whole"
        );
    });
}
