//! Tests the operation of the daemon: its settings, its metrics, and who may connect to
//! it.

use lab::api::SecurityProfile;
use lab::api::security_profile::ProfileType;
use lab::cli::{error_of, json, stdout_of};
use lab::request::{app, idle, pod};
use lab::runtime::{CERTS_DIR, CNI_CONFIG};
use lab::shell::{try_sh, write};
use lab::{Init, in_node, sh};
use serde_json::json;

#[test]
fn config_prints_the_settings_in_effect_and_an_error_names_its_file_and_line() {
    in_node(Init::Systemd, |node| {
        write(
            "/etc/nacelle/config.toml",
            "launcher = 'systemd'\ncni-conf-dir = '/from/file'\n",
        );
        node.restart_daemon(&["--cni-conf-dir", "/from/flag"]);
        let config = json("config");
        assert_eq!(config["launcher"], "systemd");
        assert_eq!(config["cni-conf-dir"], "/from/flag");

        // The output is itself a valid configuration file.
        assert_eq!(
            stdout_of("nacelle config >/var/copy.toml; nacelle config --config /var/copy.toml"),
            stdout_of("nacelle config")
        );

        write(
            "/etc/nacelle/stage1.d/kvm.toml",
            "[options]\nengine = 'kvm'\nmemory-mib = '1G'\n",
        );
        assert!(
            stdout_of("nacelle stage1 list")
                .contains("/etc/nacelle/stage1.d/kvm.toml:3: memory-mib: invalid type")
        );

        write("/etc/nacelle/config.toml", "\nselinux = 'yes'\n");
        assert!(
            error_of("nacelle daemon")
                .contains("/etc/nacelle/config.toml:2: selinux: invalid type")
        );
        assert_eq!(json("list"), json!([]));
    });
}

#[test]
fn files_with_a_byte_order_mark_and_crlf_read_like_clean_ones() {
    in_node(Init::Systemd, |node| {
        write(
            "/etc/nacelle/config.toml",
            "# mine\n  \"handler-alias\"\t= [\n 'runc=plain' ,\n]\n",
        );
        write(
            "/etc/nacelle/stage1.d/plain.toml",
            "features = ['host-kernel', \"own-namespaces\"]\n",
        );
        let deny = json!({
            "defaultAction": "SCMP_ACT_ALLOW",
            "syscalls": [{"names": ["uname"], "action": "SCMP_ACT_ERRNO"}],
        });
        write("/var/profile.json", format!("{deny:#}\n"));

        // Give each kind of file a byte order mark and CRLF line ends.
        let files = format!(
            "/etc/nacelle/{{config,stage1.d/plain}}.toml {CERTS_DIR}/_default/hosts.toml \
             {CNI_CONFIG} /var/profile.json"
        );
        sh(&format!(
            "sed -i -e '1s/^/\\xef\\xbb\\xbf/' -e 's/$/\\r/' {files}"
        ));

        node.restart_daemon(&[]);
        node.pull("busybox");
        let web = node.try_run_pod_as("runc", pod("web")).unwrap();
        let profile = SecurityProfile {
            profile_type: ProfileType::Localhost.into(),
            localhost_ref: "/var/profile.json".into(),
            ..Default::default()
        };
        assert_eq!(
            node.output_of(
                &web,
                app("app", "uname").with(|it| it.security().seccomp = Some(profile))
            ),
            ""
        );
        assert!(node.address(&web).starts_with("10.88."));
    });
}

#[test]
fn metrics_are_off_until_they_have_an_address() {
    in_node(Init::Systemd, |node| {
        assert_eq!(
            sh("ss --listening --tcp --processes | grep -c '\"nacelle\"'"),
            "1",
            "only the stream server listens"
        );

        node.restart_daemon(&["--metrics-address", "127.0.0.1:9100"]);
        node.add(&node.run_host_network_pod(), idle("app"));
        node.try_pull("lab/absent", None).unwrap_err();

        let page = sh("curl --silent --fail 127.0.0.1:9100/metrics");
        for line in [
            "nacelle_call_duration_seconds_count{call=\"RunPodSandbox\"} 1",
            "nacelle_call_errors_total{call=\"PullImage\",code=\"NotFound\"} 1",
            "nacelle_pods{flavour=\"ns\",ready=\"true\"} 1",
            "nacelle_running_apps 1",
        ] {
            assert!(page.lines().any(|it| it == line), "{line} in {page}");
        }
    });
}

#[test]
fn no_other_user_reaches_the_sockets_or_the_store() {
    in_node(Init::Systemd, |node| {
        sh("chmod 777 /var/lib/nacelle/{layers,pods}");
        node.restart_daemon(&[]);

        let nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups";
        for dir in ["layers", "pods", "images"] {
            assert!(try_sh(&format!("{nobody} ls /var/lib/nacelle/{dir}")).is_err());
        }
        for socket in ["/run/nacelle/admin.sock", "/run/nacelle/nacelle.sock"] {
            assert_eq!(sh(&format!("stat -c %a {socket}")), "600");

            // The daemon rejects another user even if the socket's mode lets that user connect.
            sh(&format!("chmod 777 /run/nacelle {socket}"));
            let is_answered =
                |user: &str| sh(&format!("sleep 1 | {user} socat - UNIX:{socket} | wc -c")) != "0";
            assert!(is_answered(""));
            assert!(!is_answered(nobody));
        }
    });
}

#[test]
fn completion_and_the_manual_cover_the_verbs() {
    in_node(Init::None, |_| {
        assert_eq!(lab::cli::complete("image pu"), "pull pulls");
        assert!(
            stdout_of("nacelle man /var/man; cat /var/man/nacelle-net-shape.1")
                .contains("\\-\\-rate")
        );
    });
}

#[test]
fn the_log_level_is_a_setting_and_a_calls_lines_name_its_pod_and_app() {
    in_node(Init::Systemd, |node| {
        let web = node.run_pod(pod("web").on_host_network());
        let id = node.add(&web, app("job", "true"));
        node.wait_for_exit(&id);
        node.kill_daemon();

        let log_of_a_failed_start = |level: &str| {
            let log = std::fs::File::create("/run/daemon.log").unwrap();
            let mut daemon = std::process::Command::new(lab::node::nacelle())
                .args(["daemon", "--log-level", level])
                .stderr(log)
                .spawn()
                .unwrap();
            node.wait_until_serving();
            node.try_start(&id).unwrap_err();
            daemon.kill().unwrap();
            daemon.wait().unwrap();
            sh("cat /run/daemon.log")
        };
        let call = "call{method=StartContainer pod=lab/web app=job}";
        assert_eq!(log_of_a_failed_start("error"), "");
        let log = log_of_a_failed_start("warn");
        assert!(log.contains(call) && !log.contains("serving CRI"), "{log}");
        let log = log_of_a_failed_start("debug");
        assert!(log.contains(&format!("{call}: Answered")), "{log}");

        node.start_daemon(&[]);
    });
}
