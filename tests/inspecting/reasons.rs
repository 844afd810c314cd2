//! What `list` and `status` say of a pod that is not running.

use lab::api::PullImageRequest;
use lab::cli::{json, stdout_of};
use lab::image::{Image, Layer};
use lab::request::{app, idle, image, pod};
use lab::runtime::{bridge, set_network};
use lab::{Init, eventually, in_node, sh};
use serde_json::json;

fn assert_status_has(name: &str, words: &[&str]) {
    let status = stdout_of(&format!("nacelle status {name}"));
    for word in words {
        assert!(status.contains(word), "{word:?} is not in:\n{status}");
    }
}

#[test]
fn a_failed_pull_network_or_creation_is_the_reason() {
    in_node(Init::Systemd, |node| {
        let waiting = node.run_pod(pod("waiting"));
        let pull = PullImageRequest {
            image: image("lab/absent"),
            sandbox_config: Some(waiting.config.clone()),
            ..PullImageRequest::default()
        };
        node.complete(node.images().pull_image(pull)).unwrap_err();
        assert_status_has("waiting", &["cannot pull lab/absent", "404 Not Found"]);

        let refused = node.run_pod(pod("refused"));
        let stranger =
            idle("app").with(|app| app.security().run_as_username = "nobody-here".into());
        node.try_create(&refused, stranger).unwrap_err();
        assert_status_has("refused", &["cannot create the app app", "nobody-here"]);
        node.add(&refused, idle("app"));
        assert_eq!(json("status refused")["why"], json!([]));

        set_network(&[json!({"type": "bridge", "ipam": {"type": "absent-ipam"}})]);
        node.try_run_pod(pod("offline")).unwrap_err();
        assert_status_has("offline", &["cannot start the pod", "absent-ipam"]);
        let failing = "nacelle list --failing -o json | jq -r '.[] | .name + \": \" + .reason'";
        assert_eq!(
            stdout_of(failing),
            "offline: cannot start the pod\nwaiting: cannot pull lab/absent"
        );
        set_network(&[bridge()]);
        node.run_pod(pod("offline"));
        assert_eq!(json("status offline")["why"], json!([]));
    });
}

#[test]
fn a_signal_is_named_with_its_sender() {
    in_node(Init::Systemd, |node| {
        let deaf = app("deaf", "trap '' TERM; echo deaf; sleep 1000");
        let id = node.add(&node.run_pod(pod("probed")), deaf);
        node.wait_for_output(&id, "deaf");
        node.stop(&id, 1);
        let sender = format!("[{}] had SIGTERM sent", std::process::id());
        assert_status_has(
            "probed",
            &[&sender, "had not ended after 1s, and got SIGKILL"],
        );

        let id = node.add(&node.run_pod(pod("shot")), idle("app"));
        sh(&format!("kill -9 {}", node.pid(&id)));
        node.wait_for_exit(&id);
        assert_status_has(
            "shot",
            &["SIGKILL, which this daemon was not asked to send"],
        );
    });
}

#[test]
fn a_workers_oom_kill_is_told_though_its_parent_lives_on_or_exits_itself() {
    in_node(Init::Systemd, |node| {
        let script = "tail /dev/zero; echo survived; until [ -e /end ]; do sleep 0.1; done; exit 1";
        let id = node.add(
            &node.run_pod(pod("web")),
            app("parent", script).limited_to_mib(32),
        );
        node.wait_for_output(&id, "survived");
        assert_status_has("web", &["running for", "has killed 1 of its processes"]);

        node.exec(&id, "touch /end");
        node.wait_for_exit(&id);
        assert_status_has("web", &["exited with 1", "out of memory"]);
    });
}

#[test]
fn list_counts_restarts_and_filters() {
    in_node(Init::Systemd, |node| {
        let looping = node.run_pod(pod("looping").with(|pod| {
            pod.labels.insert("tier".into(), "db".into());
        }));
        let crash = app("db", "exit 2").with(|app| app.metadata.as_mut().unwrap().attempt = 4);
        node.wait_for_exit(&node.add(&looping, crash));
        stdout_of("nacelle run -d --name fine -p 127.0.0.1:8080:80 busybox -- sleep 1000");
        assert_status_has("fine", &["127.0.0.1:8080:80/tcp"]);

        let row = stdout_of("nacelle list --failing | tail -n +2 | xargs");
        assert!(row.ends_with(" 4 db exited again, with 2"), "{row}");
        for (filter, name) in [
            ("-n cli", "fine"),
            ("-f owner=kubelet", "looping"),
            ("-f label=tier=db", "looping"),
            ("-f label=tier=web", ""),
            ("-f name=in -f state=ready -f label=tier", "looping"),
        ] {
            let names = format!("nacelle list {filter} -o json | jq -r '.[].name'");
            assert_eq!(stdout_of(&names), name, "{filter}");
        }

        stdout_of("nacelle rm --all");
        assert_eq!(stdout_of("nacelle list --quiet"), looping.id);
        stdout_of("nacelle rm --all --force");
        eventually("none is left", || json("list") == json!([]));
    });
}

#[test]
fn a_program_that_needs_a_dropped_capability_is_explained() {
    in_node(Init::Systemd, |node| {
        // Version 2 of the attribute, with CAP_NET_ADMIN permitted and effective.
        let capability = [0x0200_0001_u32, 1 << 12, 0, 0, 0].map(u32::to_le_bytes);
        let layer = Layer::default()
            .pax(
                "SCHILY.xattr.security.capability",
                capability.as_flattened(),
            )
            .program("true", lab::shell::read_tool("busybox-static"));
        node.publish("lab/capable:latest", &Image::busybox().layer(layer));
        let (_, _, error) = lab::cli::run("nacelle run --rm lab/capable -- /true");
        assert!(
            error.contains("needs a capability that the app lacks"),
            "{error}"
        );
    });
}
