//! An app's `config.json` is a valid OCI spec, and is true of the app. The tests ask the kernel
//! and runc.

use lab::api::{ContainerConfig, IdMapping, Mount, NamespaceMode, UserNamespace};
use lab::client::Pod;
use lab::image::{Image, Layer};
use lab::request::{self, idle, pod, volume};
use lab::shell::{tool, try_sh, write};
use lab::{Init, Node, in_node, sh};
use serde_json::{Value, json};

/// Each type of namespace in a spec, with its name in `/proc/PID/ns`.
const NAMESPACES: [(&str, &str); 7] = [
    ("mount", "mnt"),
    ("pid", "pid"),
    ("network", "net"),
    ("uts", "uts"),
    ("ipc", "ipc"),
    ("cgroup", "cgroup"),
    ("user", "user"),
];

fn read_spec(pod: &Pod, id: &str) -> Value {
    let bundle = format!("/var/lib/nacelle/pods/{}/apps/{id}", pod.id);
    sh(&format!("cat {bundle}/config.json")).parse().unwrap()
}

/// Returns the device and the inode that a path leads to.
fn identify(path: &str) -> String {
    sh(&format!("stat --dereference --format %d:%i '{path}'"))
}

/// Returns runc's objection to a spec, if it has one.
///
/// runc has no verb that only validates. But it loads and validates the whole spec before it finds
/// that the container's name is taken, and until then it changes nothing.
fn objection_of_runc(spec: &Value) -> Option<String> {
    // runc takes any path below /proc/PID for that process's own user namespace, even the path of
    // a descriptor. With a dot in it, runc opens the path.
    let text = spec
        .to_string()
        .replace(r#""path":"/proc/"#, r#""path":"/proc/./"#);
    write("/run/bundle/config.json", text);

    let runc = tool("runc");
    let answer = try_sh(&format!(
        "mkdir -p /run/validating/taken; {} --root /run/validating create --bundle /run/bundle taken",
        runc.display()
    ));
    let error = answer.unwrap_err();
    if error.contains("given ID already exists") {
        None
    } else {
        Some(error)
    }
}

/// Checks that the app is in each namespace that the spec names, in a new one where the spec has no
/// path, and in the host's where the spec has no entry.
fn assert_namespaces_are_true(spec: &Value, pid: i64) {
    let listed = spec["linux"]["namespaces"].as_array().unwrap();
    for (kind, file) in NAMESPACES {
        let of_app = identify(&format!("/proc/{pid}/ns/{file}"));
        let of_host = identify(&format!("/proc/self/ns/{file}"));
        let Some(entry) = listed.iter().find(|entry| entry["type"] == kind) else {
            assert_eq!(of_app, of_host, "{kind}");
            continue;
        };
        assert_ne!(of_app, of_host, "{kind}");
        if let Some(path) = entry["path"].as_str() {
            assert_eq!(identify(path), of_app, "{kind} at {path}");
        }
    }
}

/// Checks that the app has the source of each bind mount at its destination.
fn assert_sources_are_true(spec: &Value, pid: i64) {
    for mount in spec["mounts"].as_array().unwrap() {
        let destination = mount["destination"].as_str().unwrap();
        // An image volume is mounted nowhere on the host.
        if mount["type"] == "bind" && destination != "/image" {
            let source = mount["source"].as_str().unwrap();
            let in_app = format!("/proc/{pid}/root{destination}");
            assert_eq!(identify(source), identify(&in_app), "{destination}");
        }
    }
}

/// Starts an app, checks its spec, and returns its ID.
fn add_and_check(node: &Node, pod: &Pod, config: ContainerConfig) -> String {
    let id = node.add(pod, config);
    let spec = read_spec(pod, &id);

    assert_eq!(node.info(&id)["runtimeSpec"], spec);
    assert_eq!(objection_of_runc(&spec), None);
    assert_namespaces_are_true(&spec, node.pid(&id));
    assert_sources_are_true(&spec, node.pid(&id));
    id
}

#[test]
fn with_every_kind_of_volume_and_after_a_restart_of_the_daemon() {
    in_node(Init::Systemd, |node| {
        let content = Layer::default().file("weights", "heavy");
        let models = node.publish("lab/models:latest", &Image::empty().layer(content));
        let with_volume = Image::busybox().with("Volumes", json!({"/db": {}}));
        node.publish("library/busybox:latest", &with_volume);
        let image_volume = Mount {
            image: request::image(&models),
            readonly: true,
            ..volume("", "/image")
        };

        let web = node.run_pod(pod("web"));
        node.restart_daemon(&[]);
        let config = idle("app")
            .mounting(volume("/var/data", "/data"))
            .mounting(image_volume);
        let id = add_and_check(node, &web, config);
        assert_eq!(node.exec(&id, "cat /image/weights"), "heavy");
    });
}

#[test]
fn in_the_pid_namespace_of_the_pod_or_of_another_app() {
    in_node(Init::Systemd, |node| {
        let mut sharing = pod("sharing");
        sharing.namespaces().pid = NamespaceMode::Pod.into();
        let config = idle("app").in_pid_namespace(NamespaceMode::Pod);
        add_and_check(node, &node.run_pod(sharing), config);

        let web = node.run_pod(pod("web"));
        let mut debugger = idle("debugger").in_pid_namespace(NamespaceMode::Target);
        debugger.namespaces().target_id = add_and_check(node, &web, idle("target"));
        add_and_check(node, &web, debugger);
    });
}

#[test]
fn privileged_in_the_hosts_namespaces() {
    in_node(Init::Systemd, |node| {
        let mut agent = pod("agent").on_host_network().privileged();
        agent.namespaces().pid = NamespaceMode::Node.into();
        agent.namespaces().ipc = NamespaceMode::Node.into();
        let config = idle("app")
            .privileged()
            .in_pid_namespace(NamespaceMode::Node);
        add_and_check(node, &node.run_pod(agent), config);
    });
}

#[test]
fn in_a_user_namespace() {
    in_node(Init::Systemd, |node| {
        let mappings = vec![IdMapping {
            container_id: 0,
            host_id: 1 << 20,
            length: 65536,
        }];
        let users = Some(UserNamespace {
            mode: NamespaceMode::Pod.into(),
            uids: mappings.clone(),
            gids: mappings,
        });
        let mut web = pod("web");
        web.namespaces().userns_options = users.clone();
        let mut config = idle("app");
        config.namespaces().userns_options = users;
        add_and_check(node, &node.run_pod(web), config);
    });
}

#[test]
fn runc_does_object_to_a_spec_that_is_not_valid() {
    in_node(Init::Systemd, |node| {
        let agent = node.run_host_network_pod();
        let id = add_and_check(node, &agent, idle("app"));
        let mut spec = read_spec(&agent, &id);
        spec["hostname"] = "other".into();

        let objection = objection_of_runc(&spec).unwrap();
        assert!(objection.contains("UTS namespace"), "{objection}");
    });
}
