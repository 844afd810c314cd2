//! What a CDI device does to the spec, and so to the start message and the identity.

use super::*;
use crate::request::EnvValue;

/// Describes a device with these edits, and makes the app ask for it.
fn add_device(case: &mut Case, edits: &Value) {
    let spec = json!({
        "cdiVersion": "0.7.0",
        "kind": "vendor.example/gpu",
        "devices": [{"name": "0", "containerEdits": edits}],
    });
    std::fs::write(case.scratch.path().join("gpu.json"), spec.to_string()).unwrap();
    case.app.cdi_devices = vec!["vendor.example/gpu=0".into()];
}

fn hook(path: &str) -> Value {
    json!({"hooks": [{"hookName": "createContainer", "path": path, "args": ["hook"]}]})
}

#[test]
fn a_devices_variable_replaces_one_that_is_not_utf8() {
    let mut case = Case::new();
    for name in ["SHARED", "OWN"] {
        case.app
            .env
            .push((name.into(), EnvValue::Bytes(vec![0xff])));
    }
    add_device(&mut case, &json!({"env": ["SHARED=device"]}));

    let env = &case.spec()["process"]["env"];
    assert!(env.as_array().unwrap().contains(&json!("SHARED=device")));
    assert_eq!(case.build().unwrap().start.raw_env, [b"OWN=\xff"]);
}

#[test]
fn a_devices_home_is_not_looked_up_again() {
    let mut case = Case::new();
    assert!(case.build().unwrap().start.finds_home);

    add_device(&mut case, &json!({"env": ["HOME=/device"]}));
    assert!(!case.build().unwrap().start.finds_home);
}

#[test]
fn a_devices_groups_are_in_the_identity_but_never_roots() {
    let mut case = Case::new();
    case.app.security.user = Some("33:33".into());
    add_device(&mut case, &json!({"additionalGids": [44, 0, 7, 33]}));
    assert_eq!(case.build().unwrap().identity.groups, [7, 33, 44]);
}

#[test]
fn a_devices_groups_must_be_in_the_user_namespace() {
    let mut case = Case::new();
    case.use_user_namespace();
    add_device(&mut case, &json!({"additionalGids": [65535]}));
    assert_eq!(case.build().unwrap().identity.groups, [0, 65535]);

    add_device(&mut case, &json!({"additionalGids": [65536]}));
    assert_refused(case.build(), Code::InvalidArgument, "the group 65536");
}

#[test]
fn a_devices_mount_is_neither_implied_nor_provided_by_the_stage1() {
    let mut case = Case::new();
    let host_path = case.scratch.path().to_owned();
    let mounts = ["/etc/hosts", "/dev/shm"]
        .map(|path| json!({"hostPath": host_path, "containerPath": path, "options": ["rbind"]}));
    add_device(&mut case, &json!({"mounts": mounts}));

    let start = case.build().unwrap().start;
    assert_eq!(start.implied_mounts, ["/etc/hostname", "/etc/resolv.conf"]);
    assert!(start.sources.is_empty());
}

#[test]
fn a_node_belongs_to_the_app_and_may_be_opened() {
    let mut case = Case::new();
    case.app.security.user = Some("33:34".into());
    let node = json!({"path": "/dev/gpu0", "hostPath": "/dev/null", "permissions": "rw"});
    add_device(&mut case, &json!({"deviceNodes": [node]}));

    let linux = &case.spec()["linux"];
    let expected = json!({
        "path": "/dev/gpu0", "type": "c", "major": 1, "minor": 3,
        "fileMode": 0o666, "uid": 33, "gid": 34,
    });
    assert_eq!(linux["devices"], json!([expected]));
    assert_eq!(
        linux["resources"]["devices"].as_array().unwrap().last(),
        Some(&json!({"allow": true, "type": "c", "major": 1, "minor": 3, "access": "rw"}))
    );
}

#[test]
fn in_a_user_namespace_a_node_becomes_a_mount() {
    let mut case = Case::new();
    case.use_user_namespace();
    let node = json!({"path": "/dev/gpu0", "hostPath": "/dev/null"});
    add_device(&mut case, &json!({"deviceNodes": [node]}));

    let spec = case.spec();
    assert_eq!(spec["linux"]["devices"], Value::Null);
    assert_eq!(mount_at(&spec, "/dev/gpu0")["source"], "/dev/null");
}

#[test]
fn hooks_reach_the_stage1_unless_they_cannot_run() {
    let mut case = Case::new();
    assert!(!case.build().unwrap().start.has_hooks);

    add_device(&mut case, &hook("/bin/hook"));
    assert!(case.build().unwrap().start.has_hooks);
    assert_eq!(
        case.spec()["hooks"]["createContainer"][0]["path"],
        "/bin/hook"
    );

    add_device(&mut case, &hook("hook"));
    assert_eq!(case.spec()["hooks"]["createContainer"][0]["path"], "hook");

    add_device(&mut case, &hook("/bin/hook"));
    case.use_user_namespace();
    assert_refused(case.build(), Code::Unimplemented, "in a user namespace");
}
