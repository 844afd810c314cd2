//! A string that systemd or the kernel cannot take is refused at once, and the longest that they
//! can take works.

use lab::api::security_profile::ProfileType;
use lab::api::*;
use lab::node::assert_refused;
use lab::request::{app, idle, pod, volume};
use lab::{Code, Init, call, cli, in_node, sh};

const PAGE: usize = 64 << 10;

/// The limit that applies, and a change that puts a given string in a request.
type Case<T> = (usize, fn(&mut T, String));

fn longest_argument() -> usize {
    32 * sh("getconf PAGESIZE").parse::<usize>().unwrap() - 1
}

#[track_caller]
fn assert_too_long<T: std::fmt::Debug>(outcome: Result<T, lab::Status>, limit: usize) {
    if let Err(status) = &outcome {
        assert!(status.message().len() < 300, "a long error for {limit}");
    }
    let phrase = format!("longer than {limit} bytes");
    assert_refused(outcome, Code::InvalidArgument, &[&phrase]);
}

fn name_of(pod: &mut PodSandboxConfig) -> &mut PodSandboxMetadata {
    pod.metadata.as_mut().unwrap()
}

fn local_profile(name: String) -> Option<SecurityProfile> {
    Some(SecurityProfile {
        profile_type: ProfileType::Localhost.into(),
        localhost_ref: name,
        ..Default::default()
    })
}

fn selinux_level(level: String) -> Option<SeLinuxOption> {
    Some(SeLinuxOption {
        level,
        ..Default::default()
    })
}

fn variable(key: &str, length: usize) -> KeyValue {
    KeyValue {
        key: key.into(),
        value: vec![b'x'; length],
    }
}

#[test]
fn a_pod_with_too_long_a_string_is_refused() {
    in_node(Init::Systemd, |node| {
        let cases: [Case<PodSandboxConfig>; 10] = [
            (32 << 10, |pod, text| name_of(pod).name = text),
            (32 << 10, |pod, text| name_of(pod).namespace = text),
            (32 << 10, |pod, text| name_of(pod).uid = text),
            (64, |pod, text| pod.hostname = text),
            (4095, |pod, text| pod.log_directory = text),
            (4095, |pod, text| pod.linux().cgroup_parent = text),
            (255, |pod, text| pod.linux().cgroup_parent = text + ".slice"),
            (4095, |pod, text| {
                pod.linux().sysctls = [(text, "1".into())].into()
            }),
            (4 << 20, |pod, text| {
                pod.linux().sysctls = [("net.a".into(), text)].into()
            }),
            (PAGE, |pod, text| {
                pod.security().selinux_options = selinux_level(text)
            }),
        ];
        for (limit, put) in cases {
            let config = pod("web").with(|pod| put(pod, "x".repeat(limit + 1)));
            assert_too_long(node.try_run_pod(config), limit);
        }
        assert_eq!(node.pods(), []);
    });
}

#[test]
fn an_app_with_too_long_a_string_is_refused() {
    in_node(Init::Systemd, |node| {
        let web = node.run_host_network_pod();
        let longest = longest_argument();
        let cases: [Case<ContainerConfig>; 16] = [
            (longest, |app, text| app.args = vec![text]),
            (longest, |app, text| {
                app.envs = vec![variable("A", text.len() - 2)]
            }),
            (6 << 20, |app, text| {
                app.args = vec!["x".repeat(1023); text.len() / 1024]
            }),
            (4095, |app, text| app.working_dir = text),
            (4095, |app, text| app.log_path = text),
            (4095, |app, text| app.mounts = vec![volume(&text, "/data")]),
            (4095, |app, text| {
                app.mounts = vec![volume("/var/data", &text)]
            }),
            (4095, |app, text| app.security().masked_paths = vec![text]),
            (4095, |app, text| app.security().readonly_paths = vec![text]),
            (4095, |app, text| {
                app.security().seccomp = local_profile(text)
            }),
            (PAGE, |app, text| {
                app.security().apparmor = local_profile(text)
            }),
            (PAGE, |app, text| {
                app.security().selinux_options = selinux_level(text)
            }),
            (PAGE, |app, text| app.resources().cpuset_cpus = text),
            (PAGE, |app, text| {
                app.resources().unified = [("io.max".into(), text)].into()
            }),
            (255, |app, text| {
                app.resources().unified = [(text, "1".into())].into()
            }),
            (PAGE, |app, text| {
                app.mounts = vec![volume("/var/data", "/data")];
                app.mounts[0].mount_options = vec![text];
            }),
        ];
        for (limit, put) in cases {
            let config = idle("web").with(|app| put(app, "x".repeat(limit + 1)));
            assert_too_long(node.try_create(&web, config), limit);
        }
        let with_nul = idle("web").with(|app| app.working_dir = "/a\0b".into());
        assert_refused(
            node.try_create(&web, with_nul),
            Code::InvalidArgument,
            &["NUL byte"],
        );
        assert_eq!(node.apps(), []);

        let resize = UpdateContainerResourcesRequest {
            container_id: node.add(&web, idle("web")),
            linux: Some(LinuxContainerResources {
                cpuset_mems: "0".repeat(PAGE + 1),
                ..Default::default()
            }),
            ..Default::default()
        };
        assert_too_long(call!(node.runtime.update_container_resources(resize)), PAGE);

        let path = format!("/{}", "x".repeat(4095));
        for verb in [
            format!("run -v /var:{path} busybox"),
            format!("image export busybox {path}"),
        ] {
            let message = cli::error_of(&format!("nacelle {verb}"));
            assert!(message.contains("longer than 4095 bytes"), "{message}");
        }
    });
}

#[test]
fn the_longest_strings_work() {
    in_node(Init::Systemd, |node| {
        // Of all characters, this one grows the most in the unit's description.
        let name = "\u{7f}".repeat(32 << 10);
        let web = node.run_pod(pod("web").with(|pod| {
            pod.hostname = "h".repeat(64);
            name_of(pod).name = name.clone();
            name_of(pod).namespace = name.clone();
            name_of(pod).uid = name.clone();
        }));
        sh("systemctl daemon-reload");

        let longest = longest_argument();
        let config = app("web", "echo ${#0} ${#A} ${#HOSTNAME}").with(|app| {
            app.args.push("x".repeat(longest));
            app.envs = vec![variable("A", 2 * longest), variable("A", longest - 2)];
        });
        assert_eq!(
            node.output_of(&web, config),
            format!("{longest} {} 64", longest - 2)
        );

        let unused_hostname = pod("host").with(|pod| pod.hostname = "h".repeat(100));
        node.run_pod(unused_hostname.on_host_network());
    });
}
