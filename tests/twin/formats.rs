//! Compares how the runtimes read image documents, seccomp profiles and CDI specs.

use lab::api::security_profile::ProfileType;
use lab::api::{CdiDevice, ContainerConfig, KeyValue, SecurityProfile};
use lab::client::Pod;
use lab::image::{Image, Layer, OCI, compile};
use lab::request::{app, number, pod, volume};
use lab::sh;
use lab::shell::write;
use lab::twin::{Side, twin};
use serde_json::{Value, json};

/// Runs an app, and returns its output, or "refused" if it does not start.
fn run(side: &Side, pod: &Pod, config: ContainerConfig) -> String {
    let id = match side.try_add(pod, config) {
        Ok(id) => id,
        Err(error) => {
            eprintln!("{error}");
            return "refused".into();
        }
    };
    side.wait_for_exit(&id);
    let output = side.log(&id).stdout;

    // The next app of this name would append to this log.
    std::fs::remove_file(side.status(&id).log_path).unwrap();
    side.remove(&id);
    output.trim().into()
}

/// Pushes busybox with the raw JSON members `config` in its configuration, and with `edit` applied
/// to its manifest. The keys of both documents are in unusual letter case. Returns the manifest's
/// descriptor.
fn push_raw(side: &Side, name: &str, config: &[u8], edit: impl FnOnce(&mut Value)) -> Value {
    let busybox = Image::busybox();
    let head = format!(
        r#"{{"OS": "linux", "Architecture": {}, "RootFS": {{"Type": "layers", "Diff_IDs": {}}}, "#,
        busybox.config["architecture"], busybox.config["rootfs"]["diff_ids"]
    );
    let config = side.registry.add_blob(
        &format!("{OCI}.config.v1+json"),
        &[head.as_bytes(), config, b"}"].concat(),
    );
    let layer = side
        .registry
        .add_blob(&busybox.layers[0].0, &busybox.layers[0].1);
    let mut manifest = json!({
        "SchemaVersion": 2,
        "mediaType": format!("{OCI}.manifest.v1+json"),
        "Config": config,
        "LAYERS": [layer],
    });
    edit(&mut manifest);
    side.registry
        .push_document(&format!("{name}:latest"), manifest)
}

#[test]
fn image_documents() {
    twin(|side| {
        let host_pod = side.run_host_network_pod();
        let output_of_image = |name: &str| match side.try_pull(name, None) {
            Ok(_) => run(
                side,
                &host_pod,
                app("app", "echo $(id -u) $PWD $A").of_image(name),
            ),
            Err(error) => {
                eprintln!("{error}");
                "the pull fails".into()
            }
        };

        let configs: [(&str, &[u8], &str); 5] = [
            (
                "lower-case",
                br#""Config": {"user": "1000", "WORKINGDIR": "/tmp",
                    "env": ["A=a"], "Cmd": [null]}"#,
                "1000 /tmp a",
            ),
            (
                "repeated",
                br#""config": {"User": "0", "Env": ["A=a"]},
                    "config": {"user": "5", "User": null}"#,
                "5 / a",
            ),
            (
                "surrogate",
                br#""config": {"Env": ["A=\ud800"]}, "stray": 1e999"#,
                "0 / \u{fffd}",
            ),
            (
                "latin-1",
                b"\"author\": \"Ren\xe9\", \"config\": {\"User\": \"9\"}",
                "9 /",
            ),
            (
                "wrong-type",
                br#""config": {"user": 1000}"#,
                "the pull fails",
            ),
        ];
        for (name, config, right) in configs {
            push_raw(side, &format!("lab/{name}"), config, |_| {});
            side.expect(name, output_of_image(&format!("lab/{name}")), right);
        }

        let attestation = side
            .registry
            .add_blob("application/vnd.in-toto+json", b"{}");
        push_raw(
            side,
            "lab/attested",
            br#""config": {"User": "6"}"#,
            |manifest| {
                manifest["LAYERS"].as_array_mut().unwrap().push(attestation);
            },
        );
        side.expect(
            "an attestation among the layers",
            output_of_image("lab/attested"),
            "6 /",
        );

        let architecture = Image::empty().config["architecture"]
            .as_str()
            .unwrap()
            .to_uppercase();
        let mut plain = push_raw(side, "lab/plain", br#""config": {"User": "7"}"#, |_| {});
        plain["Platform"] = json!({"OS": "Linux", "architecture": architecture, "variant": null});
        let mut featured = push_raw(side, "lab/featured", br#""config": {"User": "8"}"#, |_| {});
        featured["platform"] =
            json!({"os": "linux", "architecture": architecture, "os.features": ["other"]});
        side.registry
            .push_index("lab/index:latest", &[featured, plain]);
        side.expect(
            "platforms in any spelling",
            output_of_image("lab/index"),
            "7 /",
        );

        side.restart();
        side.expect(
            "latin-1 after a restart",
            side.image("lab/latin-1").is_some(),
            true,
        );
    });
}

/// A C program that makes the system calls in its arguments, each given as `NUMBER` or
/// `NUMBER:FIRST_ARGUMENT`. For each call it prints the errno if a seccomp filter could have set
/// it, and otherwise `passes`.
const CALLER: &str = r#"
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
int main(int count, char **words) {
    for (int at = 1; at < count; at++) {
        char *rest;
        long number = strtol(words[at], &rest, 0), first = *rest ? strtol(rest + 1, 0, 0) : -1;
        int failed = syscall(number, first, -1L, -1L, -1L, -1L, -1L) < 0;
        const char *word = "passes";
        if (failed && errno == EPERM) word = "EPERM";
        if (failed && errno == ENOSYS) word = "ENOSYS";
        if (failed && errno == EDOM) word = "EDOM";
        printf("%s ", word);
    }
}"#;

#[test]
fn seccomp_profiles() {
    use nix::libc::{AF_ALG, AF_INET, AF_VSOCK, SYS_getpgid, SYS_getsid, SYS_socket};

    twin(|side| {
        side.publish(
            "lab/caller:latest",
            &Image::busybox().layer(Layer::default().program("bin/call", compile(CALLER))),
        );
        let host_pod = side.run_host_network_pod();
        let by_default =
            |script: &str| run(side, &host_pod, app("app", script).of_image("lab/caller"));
        let under_profile = |profile: Value, script: &str| {
            write("/var/profile.json", profile.to_string());
            let local = SecurityProfile {
                profile_type: ProfileType::Localhost.into(),
                localhost_ref: "/var/profile.json".into(),
                ..Default::default()
            };
            run(
                side,
                &host_pod,
                app("app", script)
                    .of_image("lab/caller")
                    .with(|app| app.security().seccomp = Some(local)),
            )
        };

        let sockets = [AF_INET, AF_ALG, AF_VSOCK, 45, 46]
            .map(|family| format!("{SYS_socket}:{family}"))
            .join(" ");
        side.expect(
            "sockets",
            by_default(&format!("call {sockets}")),
            "passes EPERM EPERM passes EPERM",
        );

        // Whether these pass or get ENOSYS depends on the age of libseccomp.
        let lsm_calls = by_default("call 459 460 461");
        side.expect(
            "the lsm calls are denied",
            lsm_calls.contains("EPERM"),
            false,
        );
        side.note("the lsm calls", lsm_calls);

        let two_calls = format!("call {SYS_getsid} {SYS_getpgid}");

        // Returns a profile that allows everything but the calls in `rule`, which get EDOM.
        let denying = |mut rule: Value| {
            rule["ACTION"] = "SCMP_ACT_ERRNO".into();
            rule["errnoret"] = 33.into();
            json!({"DefaultAction": "SCMP_ACT_ALLOW", "architectures": null, "Syscalls": [rule]})
        };

        let rule = json!({"Names": ["getsid", "no_such_call"], "args": null, "stray": 1});
        side.expect(
            "keys in any case, and an unknown call",
            under_profile(denying(rule), &two_calls),
            "EDOM passes",
        );

        if side.is_nacelle() {
            let journal = side.journal();
            assert!(
                journal.contains("/var/profile.json: the key syscalls[0].stray is unknown"),
                "{journal}"
            );
            assert!(
                journal.contains("/var/profile.json: the rule for no_such_call is ignored"),
                "{journal}"
            );
        }
        let rule = json!({"names": ["file_getattr"]});
        side.expect(
            "a call that is newer than libseccomp",
            under_profile(denying(rule), "call 468"),
            "EDOM",
        );

        let rule = json!({"names": ["getsid"], "includes": {"caps": ["CAP_SYS_ADMIN"]}});
        side.expect(
            "a denial with a condition",
            under_profile(denying(rule), &two_calls),
            "EDOM passes",
        );
        side.expect(
            "an empty profile",
            under_profile(json!({}), &two_calls),
            "passes passes",
        );

        let misspelt = json!({"default_action": "SCMP_ACT_ERRNO"});
        side.expect(
            "a profile of unknown keys",
            under_profile(misspelt, &two_calls),
            "refused",
        );

        let tracing = json!({
            "defaultAction": "SCMP_ACT_ALLOW",
            "syscalls": [
                {
                    "names": ["getsid"],
                    "action": "SCMP_ACT_TRACE",
                    "includes": {"caps": ["CAP_SYS_ADMIN"]},
                },
                {"names": ["no_call_to_trace"], "action": "SCMP_ACT_TRACE"},
            ],
        });
        side.expect(
            "tracing with a condition",
            under_profile(tracing, &two_calls),
            "ENOSYS passes",
        );

        if side.is_nacelle() {
            assert!(
                side.journal()
                    .contains("the rule for no_call_to_trace is ignored")
            );
        }

        // The remaining profiles allow every call that is older than rseq, except getsid and
        // getpgid.
        let listed = sh("echo '#include <sys/syscall.h>' | cc -E -dM - | \
                         sed -n 's/^#define __NR_\\([a-z0-9_]*\\) .*/\\1/p'");
        let number_of =
            |name: &str| libseccomp::ScmpSyscall::from_name(name).map_or(i32::MAX, i32::from);
        let is_old = |name: &&str| {
            number_of(name) < number_of("rseq") && !["getsid", "getpgid"].contains(name)
        };
        let allowing = |extra: Value| {
            let old = json!({
                "names": listed.lines().filter(is_old).collect::<Vec<_>>(),
                "action": "SCMP_ACT_ALLOW",
            });
            json!({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [old, extra]})
        };

        let named = allowing(json!({"name": "getsid", "action": "SCMP_ACT_ALLOW"}));
        let script = format!("{two_calls} {}", number_of("rseq"));
        side.expect(
            "Docker's name, and a call newer than the profile",
            under_profile(named, &script),
            "EPERM EPERM ENOSYS",
        );

        let rule = json!({
            "names": ["getsid"],
            "action": "SCMP_ACT_ALLOW",
            "includes": {"caps": ["CAP_SYS_ADMIN"]},
        });
        side.expect(
            "a permission with a condition",
            under_profile(allowing(rule.clone()), &two_calls),
            "EPERM EPERM",
        );

        side.configure("seccomp-dialect = 'oci'", "");
        side.expect(
            "the same in the OCI dialect",
            under_profile(allowing(rule), &two_calls),
            "passes EPERM",
        );
    });
}

/// Adds a device of [`CDI_SPEC`] to an app's request.
fn with_cdi_device(config: ContainerConfig, device: &str) -> ContainerConfig {
    config.with(|app| {
        app.cdi_devices.push(CdiDevice {
            name: format!("lab.example/gpu={device}"),
        })
    })
}

/// A spec that uses the less common parts of YAML and of CDI.
const CDI_SPEC: &str = "
cdiVersion: 1.1.0
kind: lab.example/gpu
containerEdits:
  intelRdt: null
devices:
  - name: 1.10
    containerEdits:
      env: [PATH=/bin, B=valid]
      additionalGids: [44, 0, 44]
      deviceNodes:
        - &node {path: /dev/given, type: c, major: 1, minor: 3, fileMode: 0660}
        - {<<: *node, path: /dev/merged, uid: 0x10}
        - {path: /dev/hosts-mode, hostPath: /var/node, type: c, major: 1, minor: 3}
        - {path: /dev/no-number, hostPath: /var/node, type: c, major: 0}
        - {path: /dev/no-host, type: c, major: 1, minor: 3}
  - name: mounts
    containerEdits:
      mounts: [{hostPath: /var/data, containerPath: /a, options: [rbind, ro]}]
  - name: nic
    containerEdits:
      netDevices: [{hostInterfaceName: spare, name: fast0}]
  - name: rdt
    containerEdits:
      intelRdt: {closID: absent}
";

#[test]
fn cdi_specs() {
    twin(|side| {
        sh("mknod -m 640 /var/node c 1 5; mkdir -p /var/data/b
            ip link add spare type veth peer name spare-peer
            ip address add 192.0.2.9/24 dev spare");
        // A spec is read as YAML, whatever its file's extension.
        write("/etc/cdi/gpu.json", CDI_SPEC);
        // These two would override it, but one has the wrong extension and the other is too old a
        // version for its fields.
        let conflicting = CDI_SPEC.replace("B=valid", "B=invalid");
        write("/var/run/cdi/gpu.yml", &conflicting);
        write(
            "/var/run/cdi/old.yaml",
            conflicting.replace("1.1.0", "0.3.0"),
        );
        // containerd learns of new specs in the background.
        side.restart();
        let web = side.run_pod(pod("web"));

        let script = "cd /dev; echo $B $(id -G); \
                      stat -c '%n %t:%T %a %u' given merged hosts-mode no-number no-host";
        let user = app("app", script).with(|app| app.security().run_as_user = number(33));
        let nodes = "given 1:3 660 33\nmerged 1:3 660 16\nhosts-mode 1:3 640 33\n\
                     no-number 1:5 640 33\nno-host 1:3 666 33";
        side.expect(
            "nodes",
            run(side, &web, with_cdi_device(user, "1.10")),
            format!("valid 33 44\n{nodes}"),
        );

        let mounting = |script, other| {
            let config = app("app", script)
                .mounting(volume("/var/data", "/a/b"))
                .mounting(volume("/var/data", other));
            with_cdi_device(config, "mounts")
        };

        let id = side.try_create(&web, mounting("true", "/z")).unwrap();
        let info = side.info(&id);
        let destinations = info["runtimeSpec"]["mounts"]
            .as_array()
            .unwrap()
            .iter()
            .map(|mount| &mount["destination"]);
        let watched = ["/a", "/a/b", "/z", "/dev/pts", "/sys/fs/cgroup"];
        let order: Vec<_> = destinations
            .filter_map(Value::as_str)
            .filter(|path| watched.contains(path))
            .collect();
        side.expect(
            "the order of mounts",
            order.join(" "),
            "/z /a /dev/pts /a/b /sys/fs/cgroup",
        );

        side.remove(&id);
        side.expect(
            "a cgroup mount inside a volume",
            run(side, &web, mounting("ls /sys/fs", "/sys/fs")),
            "b",
        );

        let script = "echo $(ip address show fast0 | grep -oE ',UP|inet [^ ]+')";
        side.expect(
            "a network device",
            run(side, &web, with_cdi_device(app("app", script), "nic")),
            ",UP inet 192.0.2.9/24",
        );

        // nacelle warns of an app that asks for GPUs by NVIDIA's variable and has no CDI device.
        if side.is_nacelle() {
            let wanting = |value: &str| {
                let variable = KeyValue {
                    key: "NVIDIA_VISIBLE_DEVICES".into(),
                    value: value.into(),
                };
                app(value, "true").with(|app| app.envs.push(variable))
            };

            for config in [
                wanting("all"),
                wanting("void"),
                with_cdi_device(wanting("0"), "mounts"),
            ] {
                run(side, &web, config);
            }

            let journal = side.journal();
            let warnings: Vec<_> = journal
                .lines()
                .filter(|line| line.contains("DEVICE_LIST_STRATEGY=cdi-cri"))
                .collect();
            assert!(
                matches!(warnings[..], [only] if only.contains("app all of pod")),
                "{journal}"
            );
        }
        side.expect(
            "a group that resctrl lacks",
            run(side, &web, with_cdi_device(app("app", "true"), "rdt")),
            "refused",
        );
    });
}
