//! Pins the stored formats. If a test here needs a change, so does the daemon of a past release.

use serde_json::{Value, from_value, json, to_value};

use super::*;
use crate::request;

/// Returns a pod's record that has every field.
fn pod_json() -> Value {
    json!({
        "created_at": 1, "boot_id": "boot", "cgroup": "/pod", "selinux_level": "s0:c1,c2",
        "flavour": {
            "name": "ns",
            "features": [
                "host-kernel", "host-namespaces", "own-namespaces", "user-namespaces",
                "mount-propagation", "recursive-read-only",
            ],
            "mounts": {"/in": "/out"},
        },
        "config": {
            "name": {"namespace": "space", "name": "web", "uid": "uid", "attempt": 2},
            "handler": "alias", "labels": {"a": "b"}, "annotations": {"c": "d"},
            "hostname": "host", "log_directory": "/logs",
            "dns": {"servers": ["10.0.0.1"], "searches": ["local"], "options": ["ndots:5"]},
            "ports": [{"hostPort": 1, "containerPort": 2, "protocol": "tcp", "hostIP": "::1"}],
            "cgroup_parent": "pod.slice",
            "namespaces": {"network": "pod", "pid": "app", "ipc": "node", "users": id_map_json()},
            "privileged": true, "sysctls": {"kernel.msgmax": "1"},
            "by_cli": true, "on_cli_network": true,
            "resources": resources_json(), "selinux": selinux_json(),
        },
        "progress": {"phase": "created", "network": null},
        "supervisor": {
            "capabilities": ["intel-rdt"],
            "shared_paths": {
                "uts_namespace": "/u", "ipc_namespace": "/i", "pid_namespace": "/p",
                "user_namespace": "/s", "shm": "/m",
            },
        },
    })
}

/// Returns an app's record that has every field.
fn app_json() -> Value {
    let digest = format!("sha256:{}", "a".repeat(64));
    let image = json!({"reference": "id", "as_written": "name"});
    let volume = |propagation: &str| {
        json!({
            "destination": "/in", "host_path": "/out", "image": image, "image_sub_path": "sub",
            "read_only": true, "recursive_read_only": true, "propagation": propagation,
            "options": ["noexec"], "relabel": true, "id_map": id_map_json(),
        })
    };
    let security = json!({
        "privileged": true, "pid": {"target": "other"}, "users": id_map_json(),
        "user": "web", "group": 3, "groups": [4], "strict_groups": true,
        "add_capabilities": ["A"], "drop_capabilities": ["B"], "ambient_capabilities": ["C"],
        "no_new_privileges": true, "readonly_root": true,
        "masked_paths": ["/m"], "readonly_paths": ["/r"],
        "seccomp": {"local": "/profile"}, "apparmor": "default", "selinux": selinux_json(),
    });
    let config = json!({
        "name": {"name": "app", "attempt": 1}, "image": image,
        "labels": {"a": "b"}, "annotations": {"c": "d"},
        "command": ["sh"], "args": ["-c"], "working_directory": "/work",
        "env": [["TEXT", "value"], ["BYTES", [255]]],
        "volumes": [volume("private"), volume("from_host"), volume("bidirectional")],
        "devices": [{"destination": "/dev/a", "host_path": "/dev/b", "permissions": "rw"}],
        "cdi_devices": ["vendor.com/gpu=0"], "log_path": "app.log",
        "stdin": true, "stdin_once": true, "terminal": true, "stop_signal": 2,
        "resources": resources_json(), "security": security,
        "pod_is_privileged": true, "by_cli": true,
    });
    json!({
        "created_at": 1, "config": config, "resized": resources_json(),
        "image_id": digest, "image_tag": "tag", "image_digest": "digest",
        "layers": [digest], "volume_images": {"id": digest},
        "identity": {"uid": 1, "gid": 2, "groups": [2, 3], "home": "/home"},
        "stop_signal": 2,
    })
}

fn resources_json() -> Value {
    json!({
        "cpu_shares": 1, "cpu_quota": 2, "cpu_period": 3, "cpus": "0-1", "memory_nodes": "0",
        "memory": 4, "memory_and_swap": 5, "oom_score_adj": 6,
        "hugepages": {"2MB": 7}, "unified": {"pids.max": "8"},
    })
}

fn selinux_json() -> Value {
    json!({"user": "u", "role": "r", "kind": "t", "level": "s0"})
}

fn id_map_json() -> Value {
    json!({"uids": {"host": 10, "length": 20}, "gids": {"host": 30, "length": 40}})
}

fn load_and_store<T: Stored>(stored: T) -> T {
    T::store(&stored.load())
}

#[test]
fn every_field_of_a_pod_keeps_its_name_and_its_value() {
    let mut record: PodRecord = from_value(pod_json()).unwrap();
    assert_eq!(record.config.unknown_setting(), None);
    record.config = load_and_store(record.config);
    record.flavour = load_and_store(record.flavour);
    record.supervisor = load_and_store(record.supervisor);
    assert_eq!(to_value(record).unwrap(), pod_json());
}

#[test]
fn every_field_of_an_app_keeps_its_name_and_its_value() {
    let mut record: AppRecord = from_value(app_json()).unwrap();
    record.config = load_and_store(record.config);
    record.resized = load_and_store(record.resized);
    record.identity = load_and_store(record.identity);
    assert_eq!(to_value(record).unwrap(), app_json());
}

#[test]
fn a_pod_of_a_later_release_is_read_and_keeps_its_unknown_values() {
    let mut later = pod_json();
    later["new"] = json!({"a": 1});
    later["flavour"]["features"] = json!(["host-kernel", "new"]);
    later["config"]["namespaces"]["ipc"] = json!({"new": "value"});
    later["progress"] = json!({"phase": "new", "network": null, "new": true});
    let dir = tempfile::tempdir().unwrap();
    disk::save(&PodRecord::path(dir.path()), &later).unwrap();

    let record = PodRecord::read(dir.path()).unwrap();
    assert_eq!(record.flavour.load().features.len(), 1);
    assert_eq!(
        record.config.unknown_setting().unwrap(),
        r#"the IPC namespace {"new":"value"}"#
    );

    PodRecord::mark_stopped(dir.path()).unwrap();
    later["progress"]["phase"] = json!("stopped");
    let saved: Value = text::read_json(&PodRecord::path(dir.path())).unwrap();
    assert_eq!(saved, later);
}

#[test]
fn an_app_of_a_later_release_is_read_and_keeps_its_unknown_values() {
    let mut later = app_json();
    later["config"]["security"]["new"] = json!(1);
    later["config"]["security"]["seccomp"] = json!({"new": "value"});
    later["config"]["volumes"][0]["propagation"] = json!("new");
    let dir = tempfile::tempdir().unwrap();
    disk::save(&AppRecord::path(dir.path()), &later).unwrap();
    AppRecord::read(dir.path()).unwrap();

    let mut resources: request::Resources = from_value::<common::Resources>(resources_json())
        .unwrap()
        .load();
    resources.memory = 9;
    AppRecord::set_resources(dir.path(), &resources).unwrap();
    later["resized"]["memory"] = json!(9);
    let saved: Value = text::read_json(&AppRecord::path(dir.path())).unwrap();
    assert_eq!(saved, later);
}
