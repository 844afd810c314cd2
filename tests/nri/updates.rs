//! Changes that plugins make to the limits of apps that exist.

use std::thread;
use std::time::Duration;

use lab::node::assert_refused;
use lab::nri::{Plugin, update};
use lab::request::idle;
use lab::{Code, Init, Node, in_node};
use serde_json::{Value, json};

use super::allow_plugins_time;

fn memory(mib: i64) -> Value {
    json!({"memory": {"limit": {"value": mib << 20}}})
}

/// Returns the memory limit that an app sees, after checking that its status has the same.
fn mib_of(node: &Node, id: &str) -> i64 {
    let script =
        "cd /sys/fs/cgroup; cat memory.max 2>/dev/null || cat memory/memory.limit_in_bytes";
    let limit: i64 = node.exec(id, script).parse().unwrap();
    let reported = node.status(id).resources.unwrap().linux.unwrap();
    assert_eq!(reported.memory_limit_in_bytes, limit);
    limit >> 20
}

#[test]
fn updates_come_with_each_answer_that_can_have_them_and_by_themselves() {
    in_node(Init::Systemd, |node| {
        allow_plugins_time(node);
        let web = node.run_host_network_pod();
        let first = node.add(&web, idle("first").limited_to_mib(100));
        let updating = |method: &str, mib| json!({method: {"answer": {"update": [update(&first, memory(mib))]}}});

        // The plugin has the node's turn until its updates are made.
        let plugin = Plugin::start("10-balancer", updating("Synchronize", 101));
        node.remove(&node.try_create(&web, idle("waiting")).unwrap());
        assert_eq!(mib_of(node, &first), 101);

        plugin.follow(updating("CreateContainer", 102));
        let second = node.add(&web, idle("second").limited_to_mib(50));
        assert_eq!(mib_of(node, &first), 102);

        plugin.follow(updating("UpdateContainer", 103));
        node.try_resize_to_mib(&second, 51).unwrap();
        assert_eq!([&first, &second].map(|id| mib_of(node, id)), [103, 51]);

        plugin.follow(updating("StopContainer", 104));
        node.stop(&second, 0);
        assert_eq!(mib_of(node, &first), 104);

        let gone = update(&"0".repeat(64), memory(1));
        let answer = plugin.send_updates(json!([update(&first, memory(105)), gone]));
        assert_eq!((answer, mib_of(node, &first)), (json!({}), 105));

        node.restart_daemon(&[]);
        assert_eq!(mib_of(node, &first), 105);
    });
}

#[test]
fn what_a_plugin_has_adjusted_outlasts_a_resize_of_something_else() {
    in_node(Init::Systemd, |node| {
        allow_plugins_time(node);
        let plugin = Plugin::start("10-pinner", json!({}));
        plugin
            .adjust(json!({"linux": {"resources": {"cpu": {"cpus": "0"}, "pids": {"limit": 33}}}}));

        let id = node
            .try_create(&node.run_host_network_pod(), idle("app"))
            .unwrap();
        node.try_resize_to_mib(&id, 64).unwrap();
        node.try_start(&id).unwrap();
        let script = "cd /sys/fs/cgroup; cat pids.max 2>/dev/null || cat pids/pids.max
                      grep Cpus_allowed_list /proc/1/status";
        assert_eq!(node.exec(&id, script), "33\nCpus_allowed_list:\t0");
        assert_eq!(mib_of(node, &id), 64);
    });
}

#[test]
fn an_update_of_an_app_that_is_still_being_created_is_not_lost() {
    in_node(Init::Systemd, |node| {
        allow_plugins_time(node);
        let web = node.run_host_network_pod();
        let quick = Plugin::start("10-quick", json!({}));
        let slow = Plugin::start("20-slow", json!({"CreateContainer": {"hang": true}}));

        let id = thread::scope(|scope| {
            scope.spawn(|| node.add(&web, idle("app").limited_to_mib(100)));
            let told = slow.wait_for("CreateContainer");
            let id = told["container"]["id"].as_str().unwrap().to_owned();
            scope.spawn(move || {
                // This gives the update the time to arrive. If it comes later, it must work too.
                thread::sleep(Duration::from_secs(1));
                drop(slow);
            });
            quick.send_updates(json!([update(&id, memory(50))]));
            id
        });
        assert_eq!(mib_of(node, &id), 50);
    });
}

#[test]
fn an_update_that_fails_changes_nothing_and_is_reported() {
    in_node(Init::Systemd, |node| {
        allow_plugins_time(node);
        let plugin = Plugin::start("10-careless", json!({}));
        let id = node.add(
            &node.run_host_network_pod(),
            idle("app").limited_to_mib(100),
        );

        let mut impossible = update(&id, memory(50));
        impossible["linux"]["resources"]["cpu"] = json!({"cpus": "9999"});
        let answer = plugin.send_updates(json!([impossible]));
        assert_eq!(answer["failed"][0]["container_id"], id);

        impossible["ignore_failure"] = true.into();
        assert_eq!(plugin.send_updates(json!([impossible])), json!({}));

        let ignored = update(&id, json!({"blockio_class": {"value": "slow"}}));
        assert_eq!(plugin.send_updates(json!([ignored])), json!({}));

        let invalid = update(&id, json!({"unified": {"../memory.max": "1"}}));
        let error = plugin.send_updates(json!([invalid]))["value"].to_string();
        assert!(error.contains("linux.resources.unified"), "{error}");

        plugin.follow(json!({"UpdateContainer": {"error": "no room"}}));
        assert_refused(
            node.try_resize_to_mib(&id, 200),
            Code::Unknown,
            &["10-careless", "no room"],
        );
        assert_eq!(mib_of(node, &id), 100);
    });
}
