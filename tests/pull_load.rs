//! Many pulls at once, which wait for a registry or for each other.

use lab::load::pulls::{
    NO_STALL_TIMEOUT, SharedBase, blob_digest, eight_layers, pulls_with_layers, stalled,
    start_pull, start_registry, while_registry_stalls,
};
use lab::node::assert_refused;
use lab::registry::Response;
use lab::request::idle;
use lab::{Code, Init, eventually, in_node};

#[test]
fn pulls_that_share_a_base_all_end_when_its_first_puller_gives_up() {
    in_node(Init::Systemd, |node| {
        node.restart_daemon(&NO_STALL_TIMEOUT);
        let pulls = SharedBase::start(node, &node.registry, "docker.io", 80);
        assert_eq!(pulls.abandon_first_pull().len(), 80);
    });
}

#[test]
fn a_stalled_registry_holds_up_neither_a_pod_nor_another_registry() {
    in_node(Init::Systemd, |node| {
        node.restart_daemon(&NO_STALL_TIMEOUT);
        let pod = node.run_host_network_pod();
        node.add(&pod, idle("app"));

        let host = "slow.example";
        let slow = start_registry(host);
        let unchanged = |response| response;
        let pulls = while_registry_stalls(node, &slow, host, 70, unchanged, || {
            node.remove_pod(&pod.id);
            node.add(&node.run_host_network_pod(), idle("app"));
            node.publish("lab/other:latest", &eight_layers("other", 100));
        });
        for pull in pulls {
            pull.join().unwrap().unwrap();
        }
    });
}

#[test]
fn many_pulls_of_one_stalled_image_leave_room_for_others_from_its_registry() {
    in_node(Init::Systemd, |node| {
        node.restart_daemon(&NO_STALL_TIMEOUT);
        node.registry
            .push("lab/slow:latest", &eight_layers("slow", 0));
        let base = blob_digest(&eight_layers("slow", 0), 0);
        node.registry.filter_responses(move |request, response| {
            if request.path.contains(&base) {
                return stalled(response);
            }
            response
        });
        for _ in 0..40 {
            start_pull(node, "lab/slow");
        }
        eventually("all are under way", || pulls_with_layers("lab/slow") == 40);

        node.publish("lab/other:latest", &eight_layers("other", 1));
        assert_eq!(pulls_with_layers("lab/slow"), 40);
        node.restart_daemon(&[]);
    });
}

#[test]
fn a_missing_layer_fails_the_pull_while_a_lower_one_stalls() {
    in_node(Init::Systemd, |node| {
        node.restart_daemon(&NO_STALL_TIMEOUT);
        let image = eight_layers("base", 0);
        node.registry.push("lab/app:latest", &image);
        let base = blob_digest(&image, 0);
        let missing = blob_digest(&image, 3);
        node.registry.filter_responses(move |request, response| {
            if request.path.contains(&base) {
                stalled(response)
            } else if request.path.contains(&missing) {
                Response::new(404, "")
            } else {
                response
            }
        });
        assert_refused(
            node.try_pull("lab/app", None),
            Code::NotFound,
            &["404 Not Found"],
        );
    });
}
