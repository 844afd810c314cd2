//! Tests that a request that cannot be honoured gets the right code, and one message that names the
//! action, the object and the cause. `in_node` checks that nothing is left behind.

use lab::api::*;
use lab::node::assert_refused;
use lab::request::{app, idle, number, pod, volume};
use lab::runtime::{CNI_CONFIG, bridge, set_network};
use lab::shell::{try_sh, write, write_script};
use lab::{Code, Init, call, in_node, leftovers, sh};
use serde_json::json;

#[test]
fn a_bad_pod_is_refused() {
    in_node(Init::Systemd, |node| {
        let request = RunPodSandboxRequest {
            config: Some(pod("web")),
            runtime_handler: "gvisor".into(),
        };
        assert_refused(
            call!(node.runtime.run_pod_sandbox(request)),
            Code::InvalidArgument,
            &["run pod lab/web", "no runtime handler \"gvisor\""],
        );

        let sysctl = |key: &str, value: &str| {
            pod("web").with(|pod| pod.linux().sysctls = [(key.into(), value.into())].into())
        };
        let dns = DnsConfig {
            searches: vec!["a\nnameserver 192.0.2.9".into()],
            ..Default::default()
        };
        for (config, [object, cause]) in [
            (
                sysctl("net.ipv4.nonsense", "1"),
                ["sysctl net.ipv4.nonsense", "No such file"],
            ),
            (
                sysctl("net.ipv4.ip_forward", "maybe"),
                ["sysctl net.ipv4.ip_forward", "Invalid argument"],
            ),
            (
                sysctl("vm.swappiness", "1"),
                ["sysctl vm.swappiness", "change the host"],
            ),
            (
                sysctl("net.ipv4.ip_forward", "1").on_host_network(),
                ["sysctl net.ipv4.ip_forward", "change the host"],
            ),
            (
                pod("web").with(|pod| pod.linux().cgroup_parent = "/kubepods/pod1".into()),
                ["/kubepods/pod1", "not a systemd slice"],
            ),
            (
                pod("web").with(|pod| pod.hostname = "x".repeat(65)),
                ["the hostname", "longer than 64 bytes"],
            ),
            (
                pod("web").with(|pod| pod.dns_config = Some(dns)),
                ["DNS setting", "line break"],
            ),
        ] {
            assert_refused(
                node.try_run_pod(config),
                Code::InvalidArgument,
                &["run pod lab/web", object, cause],
            );
            assert_eq!(node.pods(), []);
            leftovers::assert_none();
        }
    });
}

#[test]
fn a_failing_plugin_is_named_and_the_plugins_before_it_are_undone() {
    in_node(Init::Systemd, |node| {
        write_script(
            "/var/cni/failing",
            r#"echo '{"code": 11, "msg": "no tunnel", "details": "the peer is down"}'; exit 1"#,
        );
        node.restart_daemon(&["--cni-bin-dir", "/var/cni", "--cni-bin-dir", "/usr/lib/cni"]);
        set_network(&[bridge(), json!({"type": "failing"})]);

        let phrases = [
            "run pod lab/web",
            "CNI plugin failing ADD",
            "no tunnel: the peer is down",
        ];
        assert_refused(node.try_run_pod(pod("web")), Code::Unknown, &phrases);
        leftovers::assert_none();

        set_network(&[json!({"type": "absent"})]);
        assert_refused(
            node.try_run_pod(pod("web")),
            Code::FailedPrecondition,
            &["absent is not in /var/cni or /usr/lib/cni"],
        );

        set_network(&[json!({"type": "../../bin/true"})]);
        assert_refused(
            node.try_run_pod(pod("web")),
            Code::FailedPrecondition,
            &["not a bare file name"],
        );

        write(CNI_CONFIG, "{");
        assert_refused(
            node.try_run_pod(pod("web")),
            Code::FailedPrecondition,
            &[CNI_CONFIG, "line 1"],
        );
    });
}

#[test]
fn a_bad_app_is_not_created() {
    in_node(Init::Systemd, |node| {
        let web = node.run_host_network_pod();
        let step = "create app web in pod lab/quick";
        assert_refused(
            node.try_create(&web, idle("web").of_image("absent:1")),
            Code::NotFound,
            &[step, "image absent:1 not found"],
        );

        let missing = SecurityProfile {
            profile_type: security_profile::ProfileType::Localhost.into(),
            localhost_ref: "/var/absent.json".into(),
            ..Default::default()
        };
        for (config, cause) in [
            (
                idle("web").with(|app| app.security().run_as_username = "mallory".into()),
                "no user \"mallory\"",
            ),
            (
                idle("web").with(|app| app.security().run_as_group = number(5)),
                "without a user",
            ),
            (
                idle("web").with(|app| app.security().seccomp = Some(missing)),
                "seccomp profile /var/absent.json: No such file",
            ),
            (
                idle("web").with(|app| app.log_path = "../../escape.log".into()),
                "beneath the pod's log directory",
            ),
            (idle("web").privileged(), "needs a privileged pod"),
            (
                idle("web").mounting(volume("relative", "/data")),
                "mount /data: the host path \"relative\" is not absolute",
            ),
        ] {
            assert_refused(
                node.try_create(&web, config),
                Code::InvalidArgument,
                &[step, cause],
            );
        }

        let huge_uid = idle("web").with(|app| app.security().run_as_user = number(1 << 32));
        assert_refused(
            node.try_create(&web, huge_uid),
            Code::InvalidArgument,
            &["4294967296 is out of range"],
        );

        assert_eq!(node.apps(), []);
        assert_eq!(sh(&format!("ls /var/lib/nacelle/pods/{}/apps", web.id)), "");
    });
}

#[test]
fn an_app_that_cannot_start_has_exited_and_says_why() {
    in_node(Init::Systemd, |node| {
        let web = node.run_host_network_pod();
        let running = |word: &str| idle("web").with(|app| app.command = vec![word.into()]);
        for (config, [action, cause]) in [
            (running("absent"), ["run \"absent\"", "not found in $PATH"]),
            (
                running("/etc/passwd"),
                ["run \"/etc/passwd\"", "Permission denied"],
            ),
            (
                idle("web").with(|app| app.working_dir = "/etc/passwd/x".into()),
                ["working directory /etc/passwd/x", "Not a directory"],
            ),
            (
                idle("web").mounting(volume("/var/data", "/proc/sys")),
                ["mount /proc/sys", "inside /proc"],
            ),
            (
                idle("web").mounting(volume("/var/data", "/etc/passwd")),
                ["mount /etc/passwd", "both be directories"],
            ),
            (
                idle("web").with(|app| app.resources().cpuset_cpus = "9999".into()),
                ["cpuset.cpus to 9999", "os error"],
            ),
        ] {
            let id = node.try_create(&web, config).unwrap();
            assert_refused(
                node.try_start(&id),
                Code::InvalidArgument,
                &["start app web of pod lab/quick", action, cause],
            );

            let status = node.status(&id);
            assert_eq!(status.state(), ContainerState::ContainerExited);
            assert_eq!(status.exit_code, 128);
            assert_eq!(status.reason, "StartError");
            assert!(status.message.contains(cause), "{status:?}");
            assert!(status.finished_at > 0, "{status:?}");

            let cgroups = sh(&format!(
                "find /sys/fs/cgroup -name {id} 2>/dev/null || true"
            ));
            assert_eq!(cgroups, "");
            node.remove(&id);
        }

        // The failed starts have not harmed the pod.
        assert_eq!(node.output_of(&web, app("web", "echo fine")), "fine");
    });
}

#[test]
fn a_bad_setting_stops_the_daemon_with_one_line() {
    in_node(Init::None, |node| {
        let daemon_error = |flags: &str| {
            try_sh(&format!(
                "'{}' daemon {flags}",
                lab::node::nacelle().display()
            ))
            .unwrap_err()
        };

        assert_eq!(
            daemon_error(""),
            "exit status: 1: nacelle: another daemon is using /var/lib/nacelle\n"
        );

        node.kill_daemon();
        assert!(daemon_error("--launcher systemd").contains("systemd is not running"));
        assert!(
            daemon_error("--config /var/absent.toml")
                .contains("read /var/absent.toml: No such file")
        );

        write("/var/future/format", "99");
        assert!(daemon_error("--root /var/future").contains("has the format \"99\""));
        assert_eq!(sh("ls /var/future"), "format");

        write("/etc/nacelle/config.toml", "\nlisen = '/run/a.sock'");
        assert!(daemon_error("").contains("/etc/nacelle/config.toml:2: lisen: unknown field"));

        // A flag overrides the file. The file may have a byte order mark and CRLF line ends.
        write(
            "/etc/nacelle/config.toml",
            "\u{feff}listen = '/run/a.sock'\r\nroot = '/var/elsewhere'\r\n",
        );
        node.start_daemon(&["--listen", lab::runtime::SOCKET]);
        // The format is "1", with no line break after it. The two modes follow.
        let format_and_modes = sh(
            "cat /var/elsewhere/format; stat -c %a /run/nacelle/nacelle.sock /var/elsewhere/layers",
        );
        assert_eq!(format_and_modes, "1600\n700");
    });
}
