//! Running the daemon: its settings, its health, its metrics, and who may speak to it.

use lab::api::SecurityProfile;
use lab::api::security_profile::ProfileType;
use lab::cli::{self, json, refusal, said};
use lab::request::{app, idle, pod};
use lab::runtime::{CERTS_DIR, CNI_CONFIG};
use lab::shell::{try_sh, write};
use lab::{Init, in_node, sh};
use serde_json::json;

#[test]
fn config_prints_what_is_in_effect_and_a_mistake_has_its_place() {
    in_node(Init::Systemd, |node| {
        write(
            "/etc/nacelle/config.toml",
            "launcher = 'systemd'\ncni-conf-dir = '/from/file'\n",
        );
        node.restart_daemon(&["--cni-conf-dir", "/from/flag"]);
        let config = json("config");
        assert_eq!(
            (&config["launcher"], &config["cni-conf-dir"]),
            (&json!("systemd"), &json!("/from/flag"))
        );
        assert_eq!(
            said("nacelle config >/var/copy.toml; nacelle config --config /var/copy.toml"),
            said("nacelle config")
        );

        write(
            "/etc/nacelle/stage1.d/kvm.toml",
            "[options]\nengine = 'kvm'\nmemory-mib = '1G'\n",
        );
        assert!(
            said("nacelle stage1 list")
                .contains("/etc/nacelle/stage1.d/kvm.toml:3: memory-mib: invalid type")
        );
        write("/etc/nacelle/config.toml", "\nselinux = 'yes'\n");
        assert!(
            refusal("nacelle daemon").contains("/etc/nacelle/config.toml:2: selinux: invalid type")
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
        let deny = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["uname"], "action": "SCMP_ACT_ERRNO"}]});
        write("/var/profile.json", format!("{deny:#}\n"));
        let files = format!(
            "/etc/nacelle/{{config,stage1.d/plain}}.toml {CERTS_DIR}/_default/hosts.toml {CNI_CONFIG} /var/profile.json"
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
fn doctor_gives_each_finding_a_remedy() {
    in_node(Init::Systemd, |node| {
        let finding = |check: &str| {
            let all: serde_json::Value = cli::run("nacelle doctor -o json").1.parse().unwrap();
            let found = all
                .as_array()
                .unwrap()
                .iter()
                .find(|it| it["check"] == check)
                .unwrap()
                .clone();
            assert_eq!(found["state"] == "ok", found["remedy"] == "", "{found}");
            found["state"].as_str().unwrap().to_owned()
        };
        said("nacelle doctor");
        assert_eq!(
            ["daemon", "kernel", "CNI network", "store", "flavour ns"].map(finding),
            ["ok"; 5]
        );

        write("/etc/nacelle/stage1.d/lost.toml", "executable = '/absent'");
        std::fs::remove_file(CNI_CONFIG).unwrap();
        node.kill_daemon();
        assert_eq!(
            ["daemon", "CNI network", "flavour lost"].map(finding),
            ["failed", "warning", "warning"]
        );
        assert_eq!(cli::run("nacelle doctor").0, 1);
        node.start_daemon(&[]);
    });
}

#[test]
fn metrics_are_off_until_they_have_an_address() {
    in_node(Init::Systemd, |node| {
        assert_eq!(
            sh("ss --listening --tcp --processes | grep -c '\"nacelle\"'"),
            "1",
            "the stream server alone"
        );
        node.restart_daemon(&["--metrics-address", "127.0.0.1:9100"]);
        node.add(&node.quick_pod(), idle("app"));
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
            // Even if somebody has opened it up.
            sh(&format!("chmod 777 /run/nacelle {socket}"));
            let greeted =
                |user: &str| sh(&format!("sleep 1 | {user} socat - UNIX:{socket} | wc -c")) != "0";
            assert_eq!((greeted(""), greeted(nobody)), (true, false));
        }
    });
}

#[test]
fn completion_and_the_manual_cover_the_verbs() {
    in_node(Init::None, |_| {
        let offered = "source <(nacelle completion bash); COMP_WORDS=(nacelle image pu) COMP_CWORD=2; _nacelle nacelle pu image";
        assert_eq!(
            said(&format!("{offered}; echo ${{COMPREPLY[*]}}")),
            "pull pulls"
        );
        assert!(
            said("nacelle man /var/man; cat /var/man/nacelle-net-shape.1").contains("\\-\\-rate")
        );
    });
}
