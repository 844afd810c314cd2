//! Tests devices that are described by the Container Device Interface (CDI), as on nodes with GPUs.

use lab::api::{CdiDevice, ContainerConfig, RunPodSandboxRequest, StatusRequest};
use lab::node::assert_refused;
use lab::request::{app, idle, number, pod};
use lab::shell::{write, write_script};
use lab::{Code, Init, call, in_node, sh};
use serde_json::{Value, json};

/// Adds the CDI device `name` to an app's request.
fn with_cdi_device(config: ContainerConfig, name: &str) -> ContainerConfig {
    config.with(|app| app.cdi_devices.push(CdiDevice { name: name.into() }))
}

/// Writes a spec whose only device, `lab.example/gpu=0`, makes these edits.
fn write_spec(edits: Value) {
    let spec = json!({
        "cdiVersion": "0.7.0",
        "kind": "lab.example/gpu",
        "devices": [{"name": "0", "containerEdits": edits}],
    });
    write("/etc/cdi/gpu.json", spec.to_string());
}

#[test]
fn specs_written_after_the_start_add_devices_mounts_variables_and_groups() {
    in_node(Init::Systemd, |node| {
        let web = node.run_host_network_pod();
        let script = "echo $DRIVER $VISIBLE $(id -G) $(cat /usr/lib/libgpu.so) \
                      $(stat -c %t:%T:%u /dev/gpu0); true >/dev/gpu0";
        let user = || app("app", script).with(|app| app.security().run_as_user = number(33));

        // When no spec has the device, the error names the specs that could not be read.
        write("/etc/cdi/broken.json", "{");
        assert_refused(
            node.try_create(&web, with_cdi_device(user(), "lab.example/gpu=0")),
            Code::InvalidArgument,
            &[
                "no CDI spec has the device lab.example/gpu=0",
                "broken.json",
            ],
        );

        write("/var/driver/libgpu.so", "library");
        write_spec(json!({"env": ["VISIBLE=overridden"]}));
        let yaml = "\u{feff}# The later directory wins.\r
cdiVersion: 0.7.0\r
kind: lab.example/gpu
containerEdits:
  env: [DRIVER=1.0]
  mounts:
    - {hostPath: /var/driver/libgpu.so, containerPath: /usr/lib/libgpu.so,
       options: [ro, nosuid, nodev, rbind, rprivate]}
devices:
  - name: 0
    containerEdits:
      env: [VISIBLE=0]
      additionalGids: [44]
      deviceNodes: [{path: /dev/gpu0, hostPath: /dev/kmsg, permissions: rw}]
";
        write("/var/run/cdi/gpu.yaml", yaml);
        let expected = "1.0 0 33 44 library 1:b:33";
        assert_eq!(
            node.output_of(&web, with_cdi_device(user(), "lab.example/gpu=0")),
            expected
        );

        // An annotation can ask for the device too.
        let annotated = user().with(|app| {
            app.annotations = [("cdi.k8s.io/plugin".into(), "lab.example/gpu=0".into())].into()
        });
        assert_eq!(node.output_of(&web, annotated), expected);

        // Two specs in one directory must not define the same device.
        write("/var/run/cdi/twin.yaml", yaml);
        assert_refused(
            node.try_create(&web, with_cdi_device(user(), "lab.example/gpu=0")),
            Code::FailedPrecondition,
            &["gpu.yaml and /var/run/cdi/twin.yaml"],
        );
    });
}

/// Each hook logs its name, the app's status and PID, and its own mount namespace.
#[test]
fn hooks_get_the_state_and_a_bundle_and_run_where_the_specification_says() {
    in_node(Init::Systemd, |node| {
        let script = r#"state=$(cat); field() { echo "$state" | jq -r ".$1"; }
            echo "$1 $(field status) $(field pid) $(readlink /proc/self/ns/mnt) $GREETING" \
                >>/var/calls
            root=$(jq -r .root.path "$(field bundle)/config.json")
            [ $1 != createContainer ] || {
                cat "$root/data/file" >"$root/etc/made-by-hook"
                field 'annotations["io.kubernetes.cri.sandbox-name"]' >>"$root/etc/made-by-hook"
            }"#;
        write_script("/var/hook", script);

        let hook = |name: &str| {
            json!({
                "hookName": name,
                "path": "/var/hook",
                "args": ["hook", name],
                "env": ["GREETING=hello", "PATH=/usr/bin:/bin"],
            })
        };

        // The spec lists these hooks in the reverse of the order in which they must run.
        let names = [
            "poststop",
            "poststart",
            "createContainer",
            "createRuntime",
            "prestart",
        ];
        let mut hooks = Vec::from(names.map(hook));
        hooks.push(json!({
            "hookName": "startContainer",
            "path": "/bin/sh",
            "args": ["sh", "-c", "echo inside >/dev/shm/started"],
        }));
        write_spec(json!({"hooks": hooks}));
        write("/var/data/file", "from a volume\n");

        let config = with_cdi_device(idle("app"), "lab.example/gpu=0")
            .mounting(lab::request::volume("/var/data", "/data"))
            .with(|app| app.security().readonly_rootfs = true);
        let id = node.add(&node.run_pod(pod("web")), config);
        assert_eq!(
            node.exec(
                &id,
                "cat /etc/made-by-hook /dev/shm/started; test ! -e /var/hook"
            ),
            "from a volume\nweb\ninside"
        );

        let pid = node.pid(&id);
        let host_namespace = sh("readlink /proc/1/ns/mnt");
        let app_namespace = sh(&format!("readlink /proc/{pid}/ns/mnt"));
        assert!(!sh("cat /proc/1/mountinfo").contains(&id));

        node.stop(&id, 0);
        let expected = [
            format!("prestart creating {pid} {host_namespace} hello"),
            format!("createRuntime creating {pid} {host_namespace} hello"),
            format!("createContainer creating {pid} {app_namespace} hello"),
            format!("poststart running {pid} {host_namespace} hello"),
            format!("poststop stopped 0 {host_namespace} hello"),
        ];
        assert_eq!(sh("cat /var/calls"), expected.join("\n"));
    });
}

#[test]
fn a_hook_that_fails_or_hangs_fails_the_start() {
    in_node(Init::Systemd, |node| {
        let web = node.run_host_network_pod();
        for (name, script, cause) in [
            (
                "createContainer",
                "echo no driver >&2; exit 3",
                "exit status: 3: no driver",
            ),
            ("createRuntime", "exec sleep 1000", "timed out after 1s"),
        ] {
            let hook = json!({
                "hookName": name,
                "path": "/bin/sh",
                "args": ["sh", "-c", script],
                "timeout": 1,
            });
            write_spec(json!({"hooks": [hook]}));
            assert_refused(
                node.try_add(&web, with_cdi_device(idle(name), "lab.example/gpu=0")),
                Code::Unknown,
                &[&format!("run the {name} hook /bin/sh"), cause],
            );
        }
    });
}

#[test]
fn an_edit_that_cannot_be_made_is_named() {
    in_node(Init::Systemd, |node| {
        let web = node.run_host_network_pod();
        for (edits, code, cause) in [
            (
                json!({"gadgets": []}),
                Code::FailedPrecondition,
                "devices[0].containerEdits.gadgets of /etc/cdi/gpu.json",
            ),
            (
                json!({"deviceNodes": [{"path": "/dev/a", "type": "a"}]}),
                Code::FailedPrecondition,
                "unknown type \"a\"",
            ),
            (
                json!({"additionalGids": ["video"]}),
                Code::InvalidArgument,
                "additionalGids[0]: expected an integer",
            ),
            (
                json!({"netDevices": [{"hostInterfaceName": "a", "name": "b"}]}),
                Code::FailedPrecondition,
                "host's network",
            ),
        ] {
            write_spec(edits);
            assert_refused(
                node.try_create(&web, with_cdi_device(idle("app"), "lab.example/gpu=0")),
                code,
                &[cause],
            );
        }
    });
}

#[test]
fn a_handler_can_have_aliases() {
    in_node(Init::Systemd, |node| {
        node.restart_daemon(&["--handler-alias", "nvidia=ns", "--handler-alias", "runc=ns"]);
        let handlers = call!(node.runtime.status(StatusRequest::default()))
            .unwrap()
            .runtime_handlers;
        let names: Vec<_> = handlers.iter().map(|it| it.name.as_str()).collect();
        assert_eq!(names, ["", "ns", "nvidia", "runc"]);

        let request = RunPodSandboxRequest {
            config: Some(pod("web")),
            runtime_handler: "nvidia".into(),
        };
        call!(node.runtime.run_pod_sandbox(request)).unwrap();
        assert_eq!(node.pods()[0].runtime_handler, "nvidia");
    });
}
