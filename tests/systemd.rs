//! Tests a pod as systemd sees it.

use lab::cli::stdout_of;
use lab::image::Image;
use lab::request::{app, idle, pod};
use lab::runtime::Runtime;
use lab::shell::write;
use lab::{Init, eventually, in_node, sh};

#[test]
fn a_pod_is_a_service_in_its_slice_and_shows_its_apps() {
    in_node(Init::Systemd, |node| {
        let web = node.run_pod(
            pod("web").with(|pod| pod.linux().cgroup_parent = "/a.slice/a-b.slice".into()),
        );
        let id = node.add(&web, app("app", "echo up; exec sleep 12345"));

        eventually("it shows the app", || {
            let status = sh(&format!("systemctl status --full {}", web.unit()));
            let cgroup = format!("/a.slice/a-b.slice/{}", web.unit());
            ["Pod lab/web", "Transient: yes", &cgroup, &id, "sleep 12345"]
                .iter()
                .all(|it| status.contains(it))
        });

        assert_eq!(
            sh(&format!(
                "systemctl daemon-reload; systemctl show --value --property LoadState {}",
                web.unit()
            )),
            "loaded"
        );

        // The unit stops at shutdown, before what its apps may need. It pulls no other unit in.
        let property = |name| {
            sh(&format!(
                "systemctl show --value --property {name} {}",
                web.unit()
            ))
        };
        assert_eq!(property("Requires"), "a-b.slice");
        assert_eq!(property("Conflicts"), "shutdown.target");
        assert_eq!(property("Before"), "shutdown.target");
        assert!(property("After").contains("basic.target"));

        // The pin of the network namespace is the pod's only mount on the host.
        assert_eq!(sh(&format!("grep -c {} /proc/1/mountinfo", web.id)), "1");
    });
}

#[test]
fn stopping_the_unit_stops_apps_gracefully_and_keeps_their_exit_codes_and_logs() {
    in_node(Init::Systemd, |node| {
        node.publish(
            "lab/quits:latest",
            &Image::busybox().with("StopSignal", "SIGUSR1"),
        );
        let web = node.run_pod(pod("web"));
        let until_signal = |signal, code| {
            format!(
                "trap 'sleep 0.2; echo bye; exit {code}' {signal}; echo up; while :; \
                 do sleep 0.1; done"
            )
        };

        let plain = node.add(&web, app("plain", &until_signal("TERM", 3)));
        let own_signal = node.add(
            &web,
            app("own", &until_signal("USR1", 4)).of_image("lab/quits"),
        );

        // This app does not react to SIGTERM, so it is killed after its grace period of one second.
        let grace = [(
            "io.kubernetes.pod.terminationGracePeriod".into(),
            "1".into(),
        )];
        let unresponsive = node.add(
            &web,
            idle("unresponsive").with(|app| app.annotations = grace.into()),
        );
        node.wait_for_output(&plain, "up\n");
        node.wait_for_output(&own_signal, "up\n");

        node.kill_daemon();
        sh(&format!("systemctl stop {}", web.unit()));
        node.start_daemon(&[]);
        assert!(!node.is_ready(&web));
        assert_eq!(
            [&plain, &own_signal, &unresponsive].map(|id| node.status(id).exit_code),
            [3, 4, 137]
        );
        assert_eq!(
            [&plain, &own_signal].map(|id| node.log(id).stdout),
            ["up\nbye\n"; 2]
        );
    });
}

#[test]
fn needrestart_is_told_to_skip_a_pods_unit_but_not_the_daemons() {
    in_node(Init::Systemd, |node| {
        node.run_host_network_pod();
        let file = lab::shell::repository().join("dist/debian/needrestart.conf");
        let settings = std::fs::read_to_string(file).unwrap();
        let (_, rest) = settings.split_once("qr(").unwrap();
        let (pattern, _) = rest.split_once(")}").unwrap();

        let units = "systemctl list-units --plain --quiet 'nacelle-*.service' | cut -d ' ' -f 1";
        let skipped = sh(&format!(
            "({units}; echo nacelle.service) | grep -P '{pattern}'"
        ));
        assert_eq!(skipped, sh(units));
    });
}

#[test]
fn isolating_a_target_leaves_pods_and_their_keepers_running() {
    in_node(Init::Systemd, |node| {
        let id = node.add(&node.run_host_network_pod(), idle("app"));
        let script = "until rm /cues/exit; do usleep 50000; done 2>/dev/null";
        stdout_of(&format!(
            "mkdir /var/cues
             nacelle run -d --name job --restart always -v /var/cues:/cues busybox -- sh -c '{script}'"
        ));
        write(
            "/run/systemd/system/other.target",
            "[Unit]\nAllowIsolate=yes\nWants=default.target\n",
        );
        sh("systemd-run --quiet --unit bystander sleep 1000; systemctl isolate other.target");

        eventually("an ordinary service has been stopped", || {
            sh("systemctl show --value --property ActiveState bystander") == "inactive"
        });
        assert_eq!(node.exec(&id, "echo alive"), "alive");

        write("/var/cues/exit", "");
        eventually("the keeper has restarted its app", || {
            stdout_of("nacelle list -o json | jq '[.[].apps[].attempt] | max'") == "1"
        });
        stdout_of("nacelle rm job");
        eventually("the keeper has ended", || {
            sh("systemctl list-units --plain --quiet 'nacelle-keep-*'").is_empty()
        });
    });
}

#[test]
fn a_pod_whose_slice_was_destroyed_can_be_removed() {
    in_node(Init::Systemd, |node| {
        let web =
            node.run_pod(pod("web").with(|pod| pod.linux().cgroup_parent = "doomed.slice".into()));
        let id = node.add(&web, app("app", "exit 5"));
        node.wait_for_exit(&id);

        sh("systemctl stop doomed.slice");
        eventually("the pod is not ready", || !node.is_ready(&web));
        assert_eq!(node.status(&id).exit_code, 5);
    });
}

#[test]
fn pods_start_after_the_bus_has_been_restarted() {
    in_node(Init::Systemd, |node| {
        let before = node.add(&node.run_pod(pod("before")), idle("app"));
        sh("systemctl restart dbus.service");
        assert_eq!(
            node.output_of(&node.run_pod(pod("after")), app("app", "hostname")),
            "after"
        );
        assert_eq!(node.exec(&before, "hostname"), "before");
    });
}

#[test]
fn a_daemon_that_is_stopped_without_pods_leaves_no_mount() {
    in_node(Init::Systemd, |node| {
        node.kill_daemon();
        // On a test host, the mount table also has the host's own, which the node's /run covers.
        let mounts =
            || sh("find /run/nacelle -type d -exec mountpoint --quiet {} ';' -print | wc -l");
        let cri = Runtime::Nacelle.start(&node.program);
        let running = cri.run_pod(pod("running"));
        sh("systemctl stop runtime");
        assert_eq!(mounts(), "1");

        let cri = Runtime::Nacelle.start(&node.program);
        cri.remove_pod(&running.id);
        sh("systemctl stop runtime");
        assert_eq!(mounts(), "0");
        node.start_daemon(&[]);
    });
}
