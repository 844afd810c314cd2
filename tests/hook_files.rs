//! Tests the operator's OCI hooks, which come from files in the `hooks.d` format.

use lab::node::assert_refused;
use lab::request::{app, idle, pod, volume};
use lab::shell::write;
use lab::{Code, Init, in_node, sh};
use serde_json::{Value, json};

const PACKAGES: &str = "/var/hooks/packages";
const OWN: &str = "/etc/containers/oci/hooks.d";

/// Returns a hook file whose hook appends `word`, and the app's annotation `trace` if it has one.
fn hook(word: &str, stages: &[&str], when: Value) -> String {
    let script = format!("echo {word}$(jq -r '.annotations.trace // empty') >>/var/calls");
    let hook = json!({"path": "/bin/sh", "args": ["sh", "-c", script], "env": ["PATH=/usr/bin"]});
    serde_json::to_string_pretty(
        &json!({"version": "1.0.0", "hook": hook, "stages": stages, "when": when}),
    )
    .unwrap()
}

#[test]
fn hooks_run_in_the_order_of_their_names_for_the_apps_that_meet_their_conditions() {
    in_node(Init::Systemd, |node| {
        let early = ["createRuntime"];
        let always = json!({"always": true});
        write(
            format!("{PACKAGES}/a.json"),
            hook("hidden", &early, always.clone()),
        );
        write(
            format!("{OWN}/a.json"),
            hook("a", &["prestart", "poststop"], always.clone()),
        );
        write(format!("{OWN}/.a.json"), "an editor's file");
        let as_from_windows =
            hook("b", &early, json!({"commands": ["^no$", "h"]})).replace('\n', "\r\n");
        write(
            format!("{PACKAGES}/b.json"),
            format!("\u{feff}{as_from_windows}"),
        );
        write(
            format!("{OWN}/C.json"),
            hook("c", &early, json!({"hasBindMounts": true})),
        );
        write(
            format!("{OWN}/d.json"),
            hook("d", &early, json!({"annotations": {"^trace$": "^-o"}})),
        );
        write(
            format!("{OWN}/e.json"),
            hook("e", &early, json!({"always": true, "commands": ["^no$"]})),
        );
        let take_calls = || sh("touch /var/calls; xargs </var/calls; rm /var/calls");

        let plain = node.run_host_network_pod();
        node.output_of(&plain, app("app", "true"));
        assert_eq!(take_calls(), "", "no directory is read by default");

        node.restart_daemon(&[
            "--hooks-dir",
            PACKAGES,
            "--hooks-dir",
            OWN,
            "--hooks-dir",
            "/absent",
        ]);
        node.output_of(
            &plain,
            app("app", "true").mounting(volume("/var/data", "/data")),
        );
        assert_eq!(take_calls(), "a b c a");

        let traced = node.run_pod(pod("traced").on_host_network().with(|pod| {
            pod.annotations.insert("trace".into(), "-on".into());
        }));
        node.output_of(
            &traced,
            app("app", "").with(|app| app.command = vec!["true".into()]),
        );
        assert_eq!(take_calls(), "a-on d-on a-on");
    });
}

#[test]
fn a_bad_hook_file_is_named_with_its_key_and_no_app_starts_without_its_hook() {
    in_node(Init::Systemd, |node| {
        node.restart_daemon(&["--hooks-dir", OWN]);
        let web = node.run_host_network_pod();
        let good = hook("a", &["prestart"], json!({"always": true}));
        for (content, key) in [
            (good.replace("1.0.0", "0.1.0"), "version"),
            (good.replace("\"/bin/sh", "\"sh"), "hook: the path"),
            (good.replace("prestart", "early"), "stages: "),
            (good.replace("true", "\"yes\""), "always"),
            (hook("a", &["prestart"], json!({})), "when has no condition"),
            (
                hook("a", &["prestart"], json!({"commands": ["("]})),
                "when.commands",
            ),
        ] {
            write(format!("{OWN}/a.json"), content);
            let outcome = node.try_create(&web, idle("app"));
            assert_refused(outcome, Code::FailedPrecondition, &["hooks.d/a.json", key]);
        }

        write(format!("{OWN}/a.json"), good);
        let mapped = node.run_pod(pod("mapped").in_user_namespace());
        let outcome = node.try_create(&mapped, idle("app").inside(&mapped));
        assert_refused(outcome, Code::Unimplemented, &["cannot have hooks"]);
    });
}

#[test]
fn a_hook_gets_neither_blocked_signals_nor_the_apps_limits() {
    in_node(Init::Systemd, |node| {
        // A shell would reset the mask, so grep is the hook, and fails the start if it finds nothing.
        for (name, pattern, file) in [
            ("mask", "^SigBlk:.0*$", "status"),
            ("limit", "^Max open files *[0-9]{4}", "limits"),
        ] {
            let args = ["grep", "-E", pattern, &format!("/proc/self/{file}")];
            let hook = json!({"path": "/bin/grep", "args": args});
            let stages = ["createRuntime"];
            let content = json!({"version": "1.0.0", "hook": hook, "stages": stages, "when": {"always": true}});
            write(format!("{OWN}/{name}.json"), content.to_string());
        }
        node.restart_daemon(&["--hooks-dir", OWN]);
        let run = "nacelle run --rm --ulimit nofile=32 busybox -- sh -c 'ulimit -n'";
        assert_eq!(lab::cli::stdout_of(run), "32");
    });
}
