//! What plugins are told, and when.

use std::fs;

use lab::api::*;
use lab::node::assert_refused;
use lab::nri::Plugin;
use lab::request::{app, idle, pod};
use lab::{Code, Init, call, cli, in_node, sh};
use serde_json::{Value, json};

use super::allow_plugins_time;

fn ids(list: &Value) -> Vec<&str> {
    let items = list.as_array().into_iter().flatten();
    items.map(|item| item["id"].as_str().unwrap()).collect()
}

#[test]
fn a_plugin_is_not_told_of_an_app_that_will_never_start() {
    in_node(Init::Systemd, |node| {
        allow_plugins_time(node);
        let web = node.run_host_network_pod();
        node.try_create(&web, idle("app")).unwrap();
        node.try_stop_pod(&web.id).unwrap();

        let all = Plugin::start("10-late", json!({})).wait_for("Synchronize");
        assert_eq!(ids(&all["containers"]), [""; 0]);
    });
}

#[test]
fn a_plugin_is_told_of_what_exists_when_it_connects_and_after_a_restart() {
    in_node(Init::Systemd, |node| {
        let web = node.run_pod(pod("web"));
        let running = node.add(&web, idle("running"));
        node.wait_for_exit(&node.add(&web, app("done", "true")));
        cli::stdout_of("nacelle run --detach --name own --network host busybox sleep 1000");
        assert_eq!(
            sh("stat --format %a /run/nri /run/nri/nri.sock"),
            "700\n600"
        );

        let resize = UpdatePodSandboxResourcesRequest {
            pod_sandbox_id: web.id.clone(),
            resources: Some(LinuxContainerResources {
                cpu_shares: 77,
                ..Default::default()
            }),
            overhead: None,
        };
        call!(node.runtime.update_pod_sandbox_resources(resize)).unwrap();
        allow_plugins_time(node);

        let plugin = Plugin::start("10-late", json!({}));
        let all = plugin.wait_for("Synchronize");
        assert_eq!(ids(&all["pods"]), [&web.id]);
        assert_eq!(ids(&all["containers"]), [&running]);

        let (told_pod, told_app) = (&all["pods"][0], &all["containers"][0]);
        assert_eq!(told_pod["ips"], json!([node.address(&web)]));
        assert_eq!(
            told_pod["linux"]["pod_resources"]["cpu"]["shares"]["value"],
            "77"
        );
        assert_eq!(told_app["state"], "CONTAINER_RUNNING");
        assert_eq!(told_app["pid"], node.pid(&running));
        let cgroup = told_app["linux"]["cgroups_path"].as_str().unwrap();
        let membership = fs::read_to_string(format!("/proc/{}/cgroup", told_app["pid"])).unwrap();
        assert!(membership.contains(&format!(":{cgroup}\n")), "{membership}");

        // Network plugins enter the pod's namespaces by these paths.
        for namespace in told_pod["linux"]["namespaces"].as_array().unwrap() {
            let kind = namespace["type"]
                .as_str()
                .unwrap()
                .replace("network", "net");
            let inode = |path: &str| sh(&format!("stat --dereference --format %i {path}"));
            assert_eq!(
                inode(namespace["path"].as_str().unwrap()),
                inode(&format!("/proc/{}/ns/{kind}", told_app["pid"]))
            );
        }

        cli::stdout_of("nacelle rm --force own");
        assert_eq!(plugin.take_methods(), "");
    });
}

#[test]
fn a_node_that_fits_in_no_message_is_told_in_parts() {
    in_node(Init::Systemd, |node| {
        allow_plugins_time(node);
        let web = node.run_host_network_pod();
        let with_annotation = |name: &str, mib: usize| {
            let app = idle(name).with(|app| {
                app.annotations.insert("big".into(), "x".repeat(mib << 20));
            });
            node.try_create(&web, app).unwrap()
        };
        let mut expected = ["a", "b", "c"].map(|name| with_annotation(name, 2));
        with_annotation("too-large", 5);

        let all = Plugin::start("10-late", json!({})).wait_for("Synchronize");
        let mut told = ids(&all["containers"]);
        told.sort_unstable();
        expected.sort();
        assert_eq!(told, expected);
    });
}

#[test]
fn apps_that_end_with_their_supervisor_are_announced_once() {
    in_node(Init::Systemd, |node| {
        allow_plugins_time(node);
        let web = node.run_host_network_pod();
        let id = node.add(&web, idle("app"));
        let plugin = Plugin::start("10-watcher", json!({}));

        sh(&format!("kill -KILL {}", node.supervisor_pid(&web)));
        let stopped = plugin.wait_for("StopContainer");
        assert_eq!(stopped["container"]["id"], id);
        assert_eq!(stopped["container"]["exit_code"], 255);

        node.remove_pod(&web.id);
        assert_eq!(
            plugin.take_methods(),
            "StopPodSandbox RemoveContainer RemovePodSandbox"
        );
    });
}

#[test]
fn a_plugin_can_refuse_what_is_to_come_but_not_what_is_past() {
    in_node(Init::Systemd, |node| {
        allow_plugins_time(node);
        let plugin = Plugin::start("10-strict", json!({}));
        let refuse = |method: &str| {
            plugin.follow(json!({method: {"error": "not today"}}));
            plugin.take_calls();
        };
        let words = ["NRI plugin 10-strict", "not today"];

        refuse("RunPodSandbox");
        assert_refused(node.try_run_pod(pod("web")), Code::Unknown, &words);
        assert_eq!(
            plugin.take_methods(),
            "RunPodSandbox StopPodSandbox RemovePodSandbox"
        );
        lab::leftovers::assert_none();

        refuse("CreateContainer");
        let web = node.run_host_network_pod();
        assert_refused(node.try_create(&web, idle("app")), Code::Unknown, &words);
        assert_eq!(
            plugin.take_methods(),
            "RunPodSandbox CreateContainer StopContainer RemoveContainer"
        );

        refuse("StartContainer");
        let id = node.try_create(&web, idle("app")).unwrap();
        assert_refused(node.try_start(&id), Code::Unknown, &words);
        assert_eq!(node.status(&id).reason, "StartError");
        assert_eq!(plugin.wait_for("StopContainer")["container"]["id"], id);

        let mut script = json!({});
        for method in "PostCreateContainer PostStartContainer StopContainer RemoveContainer \
                       StopPodSandbox RemovePodSandbox"
            .split_whitespace()
        {
            script[method] = json!({"error": "not today"});
        }
        plugin.follow(script);
        assert_eq!(node.output_of(&web, app("other", "echo ran")), "ran");
        node.remove_pod(&web.id);
    });
}
