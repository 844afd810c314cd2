//! What a CDI device changes in an app's spec is also checked, sent to the supervisor and reported.

use lab::api::{CdiDevice, ContainerConfig, IdMapping, KeyValue, NamespaceMode, UserNamespace};
use lab::node::assert_refused;
use lab::request::{app, idle, number, pod};
use lab::shell::write;
use lab::{Code, Init, in_node};
use serde_json::{Value, json};

/// Describes a device with these edits, and makes the app ask for it.
fn with_device(config: ContainerConfig, edits: Value) -> ContainerConfig {
    let spec = json!({
        "cdiVersion": "0.7.0",
        "kind": "lab.example/gpu",
        "devices": [{"name": "0", "containerEdits": edits}],
    });
    write("/etc/cdi/gpu.json", spec.to_string());

    let name = "lab.example/gpu=0".into();
    config.with(|app| app.cdi_devices.push(CdiDevice { name }))
}

#[test]
fn a_devices_variable_replaces_one_that_is_not_utf8() {
    in_node(Init::Systemd, |node| {
        let mut config = app("app", r#"echo "$SHARED"; printf %s "$OWN" | xxd -p"#);
        for key in ["SHARED", "OWN"] {
            config.envs.push(KeyValue {
                key: key.into(),
                value: b"\xff\xfe".into(),
            });
        }
        let config = with_device(config, json!({"env": ["SHARED=device"]}));

        assert_eq!(
            node.output_of(&node.run_host_network_pod(), config),
            "device\nfffe"
        );
    });
}

#[test]
fn a_devices_groups_are_reported() {
    in_node(Init::Systemd, |node| {
        let mut config = with_device(idle("app"), json!({"additionalGids": [44, 7]}));
        config.security().run_as_user = number(33);
        let id = node.add(&node.run_host_network_pod(), config);

        let user = node.status(&id).user.unwrap().linux.unwrap();
        assert_eq!(user.supplemental_groups, [7, 33, 44]);
        assert_eq!(node.exec(&id, "id -G"), "33 7 44");
    });
}

#[test]
fn a_devices_group_outside_the_user_namespace_is_refused_at_creation() {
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
        let web = node.run_pod(pod("web").with(|pod| {
            pod.namespaces().userns_options = users.clone();
        }));
        let mut config = with_device(idle("app"), json!({"additionalGids": [70000]}));
        config.namespaces().userns_options = users;

        assert_refused(
            node.try_create(&web, config),
            Code::InvalidArgument,
            &["the group 70000 is not among the 65536 IDs"],
        );
    });
}
