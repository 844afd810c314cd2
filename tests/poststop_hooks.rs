//! The `poststop` hooks of a CDI device, which run whatever has failed before them.

use lab::api::CdiDevice;
use lab::request::idle;
use lab::shell::write;
use lab::{Init, Node, eventually, in_node, sh};
use serde_json::json;

/// Starts an app that has one `poststop` hook for each of these scripts.
fn start_with_hooks(node: &Node, name: &str, scripts: &[&str]) -> String {
    let hook = |script| json!({"hookName": "poststop", "path": "/bin/sh", "args": ["sh", "-c", script], "timeout": 3});
    let hooks: Vec<_> = scripts.iter().map(hook).collect();
    let device = json!({"name": "0", "containerEdits": {"hooks": hooks}});
    let spec = json!({"cdiVersion": "0.7.0", "kind": "lab.example/gpu", "devices": [device]});
    write("/etc/cdi/gpu.json", spec.to_string());

    let device = CdiDevice {
        name: "lab.example/gpu=0".into(),
    };
    let config = idle(name).with(|app| app.cdi_devices.push(device));
    node.add(&node.run_host_network_pod(), config)
}

fn wait_for_warning(text: &str) {
    eventually(&format!("the journal says {text:?}"), || {
        sh("journalctl --no-pager").contains(text)
    });
}

#[test]
fn a_hook_that_fails_is_a_warning_and_the_others_run() {
    in_node(Init::Systemd, |node| {
        let scripts = [
            "echo no driver; exit 3",
            "echo second >>/var/calls",
            "exec /bin/sleep 1000",
            "echo fourth >>/var/calls",
        ];
        let id = start_with_hooks(node, "app", &scripts);
        node.stop(&id, 0);
        assert_eq!(sh("cat /var/calls"), "second\nfourth");
        wait_for_warning("run the poststop hook /bin/sh: exit status: 3: no driver");
        wait_for_warning("run the poststop hook /bin/sh: it timed out after 3s");
    });
}

#[test]
fn they_run_although_the_cgroup_cannot_be_removed() {
    in_node(Init::Systemd, |node| {
        // A mount point is busy for ever, and a directory with a file in it gives an error at once.
        let cases = [
            ("busy", "true", "is still in use"),
            ("failing", "mkdir full; touch full/file", "not empty"),
        ];
        for (name, fill, warning) in cases {
            let id = start_with_hooks(node, name, &[&format!("echo {name} >/var/calls")]);
            let cgroup = sh(&format!("find /sys/fs/cgroup -name {id} | sed -n 1p"));
            sh(&format!(
                "cd {cgroup}; mkdir stuck; mount -t tmpfs tmpfs stuck; cd stuck; {fill}"
            ));

            node.stop(&id, 0);
            sh(&format!("umount {cgroup}/stuck"));
            assert_eq!(sh("cat /var/calls"), name);
            wait_for_warning(warning);
        }
    });
}
