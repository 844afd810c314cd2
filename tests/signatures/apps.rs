//! The second check, when an app is created from an image that is on the node.

use lab::api::ImageSpec;
use lab::cluster::{Cluster, container};
use lab::request::{idle, volume};
use lab::{Init, cli, in_node};

use super::*;

/// Returns an image as kubelet names it.
fn spec(id: &str, written: &str) -> Option<ImageSpec> {
    Some(ImageSpec {
        image: id.into(),
        user_specified_image: written.into(),
        ..Default::default()
    })
}

#[test]
fn an_image_on_the_node_is_checked_by_its_stored_signatures() {
    in_node(Init::Systemd, |node| {
        set_up(node);
        let [signed, early] = ["signed", "early"].map(|name| push(node, name));
        sign(&signed, "ours", LEGACY);
        sign(&early, "ours", BUNDLE);
        let early_id = node.pull(&early);
        require(&[signed_by("ours")]);
        let signed_id = node.pull(&signed);

        let pod = node.run_host_network_pod();
        let create = |node: &Node, id: &str, written: &str| {
            let app = idle("app").with(|app| app.image = spec(id, written));
            node.try_create(&pod, app).inspect(|id| node.remove(id))
        };
        assert_untrusted(create(node, &early_id, &early), "only a pull fetches");
        assert_untrusted(
            create(node, "busybox", ""),
            "the signature policy rejects it",
        );

        let mut mount = volume("", "/data");
        (mount.image, mount.readonly) = (spec(&early_id, &early), true);
        let with_volume = idle("app").of_image(&signed).mounting(mount);
        assert_untrusted(node.try_create(&pod, with_volume), "mount an image volume");

        // An ID looks like a name on Docker Hub, but the image's own names decide.
        let accept = json!([{"type": "insecureAcceptAnything"}]);
        set_policy(
            json!({"default": accept, "transports": {"docker": {HOST: [signed_by("ours")]}}}),
        );
        assert_untrusted(
            create(node, &early_id, &early_id[7..19]),
            "only a pull fetches",
        );
        create(node, &signed_id, &signed_id[7..19]).unwrap();

        // The evidence outlasts the daemon, and needs no registry.
        node.pull(&early);
        sh("systemctl stop registry");
        node.restart_daemon(&["--signature-policy", POLICY]);
        create(node, &early_id, &early).unwrap();
        create(node, &signed_id, &signed).unwrap();

        cli::stdout_of(&format!("nacelle image export {signed} /var/app.tar"));
        require(&[signed_by("theirs")]);
        assert_untrusted(create(node, &signed_id, &signed), "no signature by a key");

        // An imported image has no signatures.
        require(&[signed_by("ours")]);
        node.remove_image(&signed);
        cli::stdout_of("nacelle image import /var/app.tar");
        assert_untrusted(create(node, &signed, &signed), "only a pull fetches");
    });
}

#[test]
fn kubelet_shows_the_reason_and_runs_a_signed_image() {
    in_node(Init::Systemd, |node| {
        set_up(node);
        require(&[signed_by("ours")]);
        let [signed, unsigned] = ["signed", "unsigned"].map(|name| push(node, name));
        sign(&signed, "ours", BUNDLE);
        let pod_of = |image: &str| {
            let mut app = container("app", "sleep 1000");
            app["image"] = image.into();
            json!({"containers": [app]})
        };

        let cluster = Cluster::start(json!({}));
        cluster.run("signed", pod_of(&signed));
        cluster.create("unsigned", pod_of(&unsigned));
        let reason = ".status.containerStatuses[0].state.waiting.reason";
        cluster.wait_for("pod unsigned", reason, "SignatureValidationFailed");
        sh("systemctl stop kubelet");
    });
}
