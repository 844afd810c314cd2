//! Tests starting the command line's pods again, by hand and by their keepers.

use lab::cli::{self, error_of, json, stdout_of};
use lab::image::Image;
use lab::node::Node;
use lab::shell::write;
use lab::{Init, eventually, flavour, in_node, leftovers, sh};
use serde_json::json;

/// Returns the attempts of the only pod's apps.
fn attempts() -> String {
    stdout_of("nacelle list -o json | jq '.[0].apps[].attempt' | xargs")
}

/// Waits until no keeper and nothing of any pod is left.
pub fn wait_for_nothing() {
    eventually("no keeper is left", || {
        sh("pgrep -fc 'nacelle --state .* kee[p] ' || true") == "0"
    });
    leftovers::wait_for_none();
}

#[test]
fn a_pod_that_is_started_again_keeps_its_volumes_also_after_a_reboot() {
    in_node(Init::Systemd, |node| {
        node.publish(
            "lab/db:latest",
            &Image::busybox().with("Volumes", json!({"/data": {}})),
        );
        let script = "echo x >>/data/runs; echo x >>/named/runs; cat /data/runs /named/runs | wc -l; exec sleep 1000";
        let id = stdout_of(&format!(
            "nacelle run -d --name db -p 8080:80 -v named:/named lab/db -- sh -c '{script}'"
        ));
        let expect_count =
            |count: &str| eventually("it has counted", || stdout_of("nacelle logs db") == count);
        expect_count("2");

        stdout_of("nacelle stop -t 0 db; nacelle start db; nacelle start db");
        expect_count("4");
        assert_eq!(attempts(), "0 1");
        stdout_of("nacelle restart -t 0 db");
        expect_count("6");
        assert_eq!(attempts(), "1 2");
        assert_eq!(
            sh("ls /var/lib/nacelle/pods/*/logs | xargs"),
            "db@1.log db@2.log"
        );

        // This is how the daemon finds a pod after a reboot.
        let unit = json("list")[0]["unit"].clone();
        node.kill_daemon();
        sh(&format!(
            "systemctl kill --signal KILL {unit}; sed -i 's/\"boot_id\":\"/&old/' /var/lib/nacelle/pods/*/pod.json"
        ));
        node.start_daemon(&[]);
        eventually("it has ended", || json("list")[0]["state"] != "ready");
        stdout_of("nacelle start db");
        expect_count("8");

        node.restart_daemon(&[]);
        let pod = &json("list")[0];
        assert_eq!((&pod["id"], &pod["state"]), (&json!(id), &json!("ready")));
        assert_eq!(
            stdout_of("nacelle enter db -- hostname -i"),
            pod["addresses"][0]
        );
        stdout_of("nacelle rm db");
    });
}

#[test]
fn kill_signals_and_wait_prints_the_exit_code() {
    in_node(Init::Systemd, |node| {
        let script = "trap \"exit 3\" USR1; echo up; while :; do usleep 5000; done";
        stdout_of(&format!(
            "nacelle run -d --name job busybox -- sh -c '{script}'"
        ));
        eventually("it is up", || stdout_of("nacelle logs job") == "up");
        assert!(error_of("nacelle kill -s NOPE job").contains("no signal \"NOPE\""));
        assert_eq!(
            stdout_of("nacelle wait job & nacelle kill -s USR1 job; wait"),
            "3"
        );
        assert!(error_of("nacelle kill job").contains("job is not running"));

        assert_eq!(
            stdout_of("nacelle start job; nacelle kill job; nacelle wait job/busybox"),
            "137"
        );
        stdout_of("nacelle app rm job/busybox");
        assert_eq!(attempts(), "");
        stdout_of("nacelle rm job");

        node.run_host_network_pod();
        assert!(error_of("nacelle restart quick").contains("belongs to kubelet"));
    });
}

fn check_keeper(node: &mut Node) {
    sh("mkdir /var/cues");
    let script = "until rm /cues/exit; do usleep 5000; done 2>/dev/null; exit 1";
    let run = |flags| {
        stdout_of(&format!(
            "nacelle run -d --name job {flags} -v /var/cues:/cues busybox -- sh -c '{script}'"
        ))
    };

    run("--restart on-failure:2");
    write("/var/cues/exit", "");
    eventually("it is restarted", || attempts() == "0 1");
    node.restart_daemon(&[]);
    write("/var/cues/exit", "");
    eventually("it is restarted", || {
        assert_eq!(stdout_of("nacelle gc"), "");
        attempts() == "1 2"
    });
    write("/var/cues/exit", "");
    assert_eq!(stdout_of("nacelle wait job"), "1");
    assert_eq!(attempts(), "1 2");
    stdout_of("nacelle gc");
    wait_for_nothing();

    for ending in [
        "nacelle rm job",
        "nacelle kill job; nacelle wait job; nacelle gc",
    ] {
        run("--restart always");
        stdout_of(ending);
        wait_for_nothing();
    }
    for ending in ["touch /var/cues/exit", "nacelle stop -t 0 job"] {
        run("--rm");
        stdout_of("nacelle restart -t 0 job");
        assert_eq!(attempts(), "0 1");
        stdout_of(ending);
        wait_for_nothing();
    }
}

#[test]
fn a_keeper_restarts_and_removes_and_ends_with_its_pod() {
    in_node(Init::Systemd, check_keeper);
}

#[test]
fn a_keeper_needs_no_systemd() {
    in_node(Init::None, check_keeper);
}

#[test]
fn in_the_foreground_every_attempt_is_shown() {
    in_node(Init::Systemd, |_| {
        let ran =
            cli::run("nacelle run --rm --restart on-failure:1 busybox -- sh -c 'echo try; exit 4'");
        assert_eq!(ran, (4, "try\ntry\n".into(), "".into()));
    });
}

#[test]
fn a_foreground_pod_whose_output_cannot_be_written_is_stopped() {
    in_node(Init::Systemd, |_| {
        let run = "nacelle run --rm --restart always busybox -- \
                   sh -c 'trap exit TERM; while :; do echo line; usleep 5000; done'";
        assert_eq!(
            stdout_of(&format!("{run} | head -n 1 || echo ${{PIPESTATUS[0]}}")),
            "line\n141"
        );
        assert!(error_of(&format!("{run} >/dev/full")).contains("No space left"));
        wait_for_nothing();
    });
}

#[test]
fn a_restart_by_hand_gives_an_app_its_retries_again() {
    in_node(Init::Systemd, |_| {
        sh("mkdir /var/cues");
        let script = "until rm /cues/exit; do usleep 5000; done 2>/dev/null; exit 1";
        stdout_of(&format!(
            "nacelle run -d --name job --restart on-failure:1 -v /var/cues:/cues busybox -- sh -c '{script}'"
        ));
        write("/var/cues/exit", "");
        eventually("it is restarted", || attempts() == "0 1");
        stdout_of("nacelle restart -t 0 job");
        write("/var/cues/exit", "");
        eventually("it is restarted again", || attempts() == "2 3");
        stdout_of("nacelle rm job");
        wait_for_nothing();
    });
}

#[test]
fn a_full_log_is_rotated_and_the_oldest_files_go() {
    in_node(Init::Systemd, |_| {
        sh("mkdir /var/cues");
        let after = |cue| format!("until [ -e /cues/{cue} ]; do usleep 5000; done");
        let script = format!(
            "{}; yes $(seq 200 | xargs) | head -n 16000; {}; echo later; sleep 1000",
            after("fill"),
            after("go")
        );
        stdout_of(&format!(
            "nacelle run -d --name loud -v /var/cues:/cues busybox -- sh -c '{script}'"
        ));
        let logs = sh("echo /var/lib/nacelle/pods/*/logs");
        sh(&format!(
            "touch {logs}/busybox.log.2020010{{1,2,3,4}}-000000 /var/cues/fill"
        ));

        let files = || sh(&format!("ls {logs}"));
        eventually("it is rotated", || {
            !files().contains("20200101") && files().lines().count() == 5
        });
        assert_eq!(
            sh(&format!(
                "ls {logs} | grep -cE '^busybox.log.[0-9]{{8}}-[0-9]{{6}}$'"
            )),
            "4"
        );
        write("/var/cues/go", "");
        eventually("the new file is written", || {
            sh(&format!("tail -n 1 {logs}/busybox.log")).ends_with("later")
        });
        stdout_of("nacelle rm loud");
    });
}

#[test]
fn a_pod_in_a_virtual_machine_is_started_again_with_its_volumes() {
    in_node(Init::Systemd, |node| {
        flavour::build_bootable(&lab::node::nacelle(), "kvm", "--console-dir /var/consoles");
        node.publish(
            "lab/db:latest",
            &Image::busybox().with("Volumes", json!({"/data": {}})),
        );
        let script =
            "echo x >>/data/runs; echo x >>/named/runs; exit $(cat /data/runs /named/runs | wc -l)";
        let flags = "--name db --stage1 kvm -v named:/named --tmpfs /scratch";
        let (code, _, stderr) =
            cli::run(&format!("nacelle run {flags} lab/db -- sh -c '{script}'"));
        assert_eq!(code, 2, "{stderr}");
        assert_eq!(stdout_of("nacelle start db; nacelle wait db"), "4");
        stdout_of("nacelle rm db");
    });
}

#[test]
fn a_pod_that_is_left_by_the_detach_keys_is_still_removed() {
    in_node(Init::Systemd, |_| {
        let terminal = cli::Terminal::open();
        terminal.type_line("nacelle run --rm -it --name shell busybox; echo left with $?");
        terminal.wait_for("/ #");
        terminal.press("C-p C-q");
        terminal.wait_for("left with 0");
        stdout_of("nacelle kill shell");
        wait_for_nothing();
    });
}

#[test]
fn a_pod_whose_second_start_is_cut_short_is_not_ready() {
    in_node(Init::Systemd, |node| {
        stdout_of("nacelle run -d --name web busybox -- sleep 1000; nacelle stop -t 0 web");
        lab::shell::write_script("/run/stuck", "echo $$ >/run/adding; exec sleep 1000");
        stdout_of("mount --bind /run/stuck /usr/lib/cni/portmap; nacelle start web &>/dev/null &");
        eventually("the plugin hangs", || {
            std::fs::exists("/run/adding").unwrap()
        });
        node.kill_daemon();
        sh("kill $(cat /run/adding); umount --lazy /usr/lib/cni/portmap");
        eventually("the supervisor has gone", || {
            sh("pgrep nacelle-stage1 || true").is_empty()
        });

        node.start_daemon(&[]);
        assert_ne!(json("list")[0]["state"], "ready");
        stdout_of("nacelle start web");
        assert!(json("list")[0]["addresses"][0].is_string());
        stdout_of("nacelle rm web");
    });
}
