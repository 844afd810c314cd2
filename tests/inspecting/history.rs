//! Earlier attempts, rotated logs and past events.

use lab::cli::{error_of, stdout_of};
use lab::request::{app, pod};
use lab::{Init, in_node, sh};

#[test]
fn logs_reach_back_to_rotated_files_and_the_previous_attempt() {
    in_node(Init::Systemd, |node| {
        let pod = node.run_pod(pod("web"));
        let attempt = |number: u32, script| {
            let config = app("server", script).with(|app| {
                app.metadata.as_mut().unwrap().attempt = number;
                app.log_path = format!("{number}.log");
            });
            node.add(&pod, config)
        };
        let first = attempt(0, "echo first; exec sleep 1000");
        node.wait_for_output(&first, "first");
        assert!(error_of("nacelle logs --previous web").contains("no earlier attempt"));
        node.stop(&first, 0);
        let second = attempt(1, "echo one; exec sleep 1000");
        node.wait_for_output(&second, "one");
        assert_eq!(stdout_of("nacelle logs --previous web"), "first");

        // These are kubelet's names. It has not yet asked for the log to be reopened.
        let log = node.status(&second).log_path;
        sh(&format!(
            "record() {{ echo 2020-01-01T00:00:00.000000000Z stdout F $1; }}
             record oldest | gzip >{log}.20200101-000000.gz
             record older | tee {log}.20200101-000001 | gzip >{log}.20200101-000001.gz
             record unfinished >{log}.20200101-000002.tmp
             mv {log} {log}.20200101-000003"
        ));
        assert_eq!(stdout_of("nacelle logs web"), "oldest\nolder\none");
        sh(&format!("touch {log}"));
        assert_eq!(stdout_of("nacelle logs --tail 2 web"), "older\none");
    });
}

#[test]
fn events_go_back_to_removed_pods_and_beyond_a_restart() {
    in_node(Init::Systemd, |node| {
        let past = |since| {
            stdout_of(&format!(
                "nacelle events --since {since} --no-follow -o json | \
                 jq -r '[(.pod | sub(\".*/\"; \"\")), .app.name // empty, .change] | join(\" \")'"
            ))
        };
        node.remove_pod(&node.run_pod(pod("gone")).id);
        let kept = node.run_pod(pod("kept"));
        node.wait_for_exit(&node.add(&kept, app("job", "exit 3")));
        let of_job = "kept job created\nkept job started\nkept job stopped";
        assert!(
            past("1h").contains("gone removed\nkept created"),
            "{}",
            past("1h")
        );
        assert!(past("1h").ends_with(of_job));
        assert_eq!(past("0s"), "");

        node.restart_daemon(&[]);
        assert_eq!(past("1h"), format!("kept created\n{of_job}"));
    });
}

#[test]
fn events_that_follow_the_past_have_each_stop_of_a_pod() {
    in_node(Init::Systemd, |_| {
        stdout_of("nacelle run -d --name web busybox -- sleep 1000; nacelle stop -t 0 web");
        stdout_of("nacelle events --since 1h -o json >/run/events 2>&1 &");
        let stops = || {
            sh(
                "jq -s 'map(select(.app == null and .change == \"stopped\")) | length' /run/events || true",
            )
        };
        lab::eventually("it has the past", || stops() == "1");
        stdout_of("nacelle start web; nacelle stop -t 0 web");
        lab::eventually("it has the second stop", || stops() == "2");
        stdout_of("nacelle rm web");
    });
}
