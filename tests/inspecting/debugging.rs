//! `debug`, `enter`, and the habits that people bring from other tools.

use lab::cli::{self, error_of, json, stdout_of};
use lab::request::{app, idle, pod};
use lab::{Init, eventually, in_node, sh};
use serde_json::json;

use super::publish_bare_image;

#[test]
fn debug_sees_an_app_without_a_shell_and_leaves_nothing() {
    in_node(Init::Systemd, |node| {
        publish_bare_image(node);
        let pod = node.run_pod(pod("web"));
        let bare = idle("bare").of_image("lab/bare").with(|app| {
            app.command.clear();
            app.args.clear();
            app.security().run_as_user = lab::request::number(1000);
        });
        let bare = bare.in_pid_namespace(lab::api::NamespaceMode::Container);
        let id = node.add(&pod, bare);
        assert!(error_of("nacelle enter web").contains("`nacelle debug web --image busybox`"));

        let look = "nacelle debug web/bare --image busybox -- sh -c";
        assert_eq!(
            stdout_of(&format!("{look} 'cat $TARGET/note'")),
            "from the image"
        );
        assert!(stdout_of(&format!("{look} ps")).contains("/sleep 1000"));
        assert!(stdout_of(&format!("{look} 'ip address'")).contains(&node.address(&pod)));
        assert_eq!(cli::run("echo 'exit 5' | nacelle debug web -- sh").0, 5);
        let answer = stdout_of("nacelle -o json debug web -- sh -c 'cat; echo out; echo err >&2'");
        assert_eq!(
            answer.parse::<serde_json::Value>().unwrap(),
            json!({"exit_code": 0, "stdout": "out\n", "stderr": "err\n"})
        );
        let app_count = || json("status web")["apps"].as_array().unwrap().len();
        assert_eq!(app_count(), 1);

        // The daemon cleans up after a command line that is killed.
        stdout_of("nacelle debug web -- sleep 777 >/dev/null 2>&1 & echo $! >/var/cli.pid");
        eventually("it runs", || sh("pgrep -fcx 'sleep 777' || true") == "1");
        assert_eq!(node.apps().len(), 1, "kubelet must not see it");
        sh("kill -9 $(cat /var/cli.pid)");
        eventually("it has gone", || app_count() == 1);
        assert_eq!(sh("pgrep -fcx 'sleep 777' || true"), "0");

        stdout_of("nacelle debug web -- sleep 777 >/dev/null 2>&1 &");
        eventually("it runs", || sh("pgrep -fcx 'sleep 777' || true") == "1");
        node.restart_daemon(&[]);
        eventually("the next daemon has removed it", || app_count() == 1);

        node.stop(&id, 0);
        assert!(error_of("nacelle debug web").contains("is not running"));
    });
}

#[test]
fn a_pods_name_stands_for_its_default_app() {
    in_node(Init::Systemd, |node| {
        let add_apps = |config| {
            let pod = node.run_pod(config);
            node.wait_for_exit(&node.add(&pod, app("init", "true")));
            for name in ["first", "web", "last"] {
                let id = node.add(&pod, idle(name));
                node.exec(&id, &format!("echo {name} >/name"));
            }
        };
        add_apps(pod("plain"));
        add_apps(pod("web-5d9f"));
        add_apps(pod("annotated").with(|pod| {
            let key = "kubectl.kubernetes.io/default-container";
            pod.annotations.insert(key.into(), "last".into());
        }));

        let (_, stdout, stderr) = cli::run("nacelle exec plain cat /name");
        assert_eq!(stdout, "first\n");
        assert_eq!(
            stderr,
            "nacelle: using the app first; the pod also runs web, last\n"
        );
        assert_eq!(stdout_of("nacelle enter -i web-5d9f cat /name"), "web");
        assert_eq!(stdout_of("nacelle enter -it annotated cat /name"), "last");
        assert!(error_of("nacelle app stop --force plain").contains("could be"));
    });
}

#[test]
fn the_usual_verbs_work_and_completion_offers_names() {
    in_node(Init::Systemd, |node| {
        node.add(&node.run_pod(pod("web")), idle("server"));
        node.run_pod(pod("we$(reboot)").on_host_network());
        assert_eq!(json("ps -a"), json("list"));
        assert_eq!(json("images"), json("image list"));
        assert_eq!(json("pull busybox")[0]["id"], json("images")[0]["id"]);
        assert_eq!(stdout_of("nacelle version"), stdout_of("nacelle --version"));

        assert_eq!(cli::complete("status we"), "web");
        assert_eq!(cli::complete("logs we"), "web web/server");
        assert_eq!(cli::complete("image rm bu"), "busybox:latest");
        node.kill_daemon();
        assert_eq!(cli::complete("status we"), "");
        node.start_daemon(&[]);
    });
}

#[test]
fn a_verb_that_loses_the_daemon_says_so() {
    in_node(Init::Systemd, |node| {
        node.run_host_network_pod();
        stdout_of("nacelle events --since 1h >/var/events 2>/var/errors &");
        eventually("it watches", || !sh("cat /var/events").is_empty());
        node.restart_daemon(&[]);
        eventually("it has failed", || !sh("cat /var/errors").is_empty());
        assert_eq!(
            sh("cat /var/errors"),
            "nacelle: the daemon has stopped or restarted; pods keep running"
        );
    });
}

#[test]
fn enter_runs_as_another_user_of_the_image() {
    in_node(Init::Systemd, |node| {
        let config =
            idle("app").with(|app| app.security().run_as_user = lab::request::number(1000));
        node.add(&node.run_pod(pod("web")), config);
        let ids = |flags| {
            stdout_of(&format!(
                "nacelle enter {flags} web -- sh -c 'id -u; id -G' | xargs"
            ))
        };
        assert_eq!(ids(""), "1000 0");
        assert_eq!(ids("--user root"), "0 0 10");
        assert_eq!(ids("-u www-data:7"), "33 7");
        assert!(error_of("nacelle enter -u absent web").contains("has no user"));
    });
}
