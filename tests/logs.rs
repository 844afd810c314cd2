//! Tests how iottymux writes an app's output in CRI's log format.

use lab::api::ReopenContainerLogRequest;
use lab::log::Log;
use lab::node::assert_refused;
use lab::request::{app, pod, volume};
use lab::shell::write;
use lab::{Code, Init, call, eventually, in_node, sh};

/// A record's tag is `F` if it ends a line, and `P` if it is only a part of one.
#[test]
fn records_have_streams_tags_and_parts() {
    in_node(Init::Systemd, |node| {
        let script = "printf 'one\\r\\n\\n'; head -c 20000 /dev/zero | tr '\\0' x; \
                      printf '\\ntail'; echo oops >&2";
        let id = node.add(&node.run_host_network_pod(), app("app", script));
        let records = |stream| {
            sh(&format!(
                "cut -d ' ' -f 2- {} | grep ^{stream}",
                node.wait_for_exit(&id).log_path
            ))
        };

        let part = "x".repeat(16384);
        let rest = "x".repeat(20000 - 16384);
        assert_eq!(
            records("stdout"),
            format!("stdout F one\nstdout F \nstdout P {part}\nstdout F {rest}\nstdout P tail")
        );
        assert_eq!(records("stderr"), "stderr F oops");
    });
}

#[test]
fn all_output_is_in_the_file_before_the_exit_shows() {
    in_node(Init::Systemd, |node| {
        let web = node.run_host_network_pod();
        let script = "head -c 2097152 /dev/zero | tr '\\0' x";
        let mut ids = Vec::new();
        for index in 0..20 {
            ids.push(node.add(&web, app(&format!("app-{index}"), script)));
        }

        for id in ids {
            let status = node.wait_for_exit(&id);
            assert_eq!(Log::read(&status.log_path).stdout.len(), 2 << 20);
        }
    });
}

#[test]
fn rotation_loses_no_line() {
    in_node(Init::Systemd, |node| {
        let script = "i=0; until [ -e /cues/enough ]; do echo $((i += 1)); done";
        let id = node.add(
            &node.run_host_network_pod(),
            app("app", script).mounting(volume("/var/cues", "/cues")),
        );
        let path = node.status(&id).log_path;
        let reopen = || {
            let request = ReopenContainerLogRequest {
                container_id: id.clone(),
            };
            call!(node.runtime.reopen_container_log(request))
        };

        let mut files: Vec<_> = (0..10).map(|index| format!("{path}.{index}")).collect();
        for rotated in &files {
            eventually("the new file is written to", || {
                std::fs::metadata(&path).unwrap().len() > 0
            });
            std::fs::rename(&path, rotated).unwrap();
            reopen().unwrap();
        }

        write("/var/cues/enough", "");
        node.wait_for_exit(&id);

        files.push(path.clone());
        let text: String = files.iter().map(|file| Log::read(file).stdout).collect();
        for (line, number) in text.lines().zip(1..) {
            assert_eq!(line, number.to_string());
        }

        // The log of an app that has exited is not created again.
        std::fs::remove_file(&path).unwrap();
        assert_refused(reopen(), Code::FailedPrecondition, &["not running"]);
        assert!(!std::fs::exists(path).unwrap());
    });
}

#[test]
fn a_full_disk_drops_whole_records_and_never_blocks_the_app() {
    in_node(Init::Systemd, |node| {
        sh("mkdir -p /var/log/pods/web; mount -t tmpfs -o size=64k tmpfs /var/log/pods/web");
        let script = "seq 100000; touch /cues/flooded; while :; do echo later; sleep 0.05; done";
        let id = node.add(
            &node.run_pod(pod("web")),
            app("app", script).mounting(volume("/var/cues", "/cues")),
        );
        eventually("the app has written it all", || {
            std::fs::exists("/var/cues/flooded").unwrap()
        });

        sh("mount -o remount,size=16m /var/log/pods/web");
        node.wait_for_output(&id, "later\n");
        for line in node.log(&id).stdout.lines() {
            assert!(line == "later" || line.parse::<u32>().is_ok(), "{line:?}");
        }
        eventually("the loss is reported", || {
            sh("journalctl --no-pager").contains("the log app.log has lost")
        });
    });
}

/// The app writes more than a pipe holds, so it would block if nothing read its output.
#[test]
fn without_a_log_output_is_drained() {
    in_node(Init::Systemd, |node| {
        let id = node.add(
            &node.run_host_network_pod(),
            app("app", "seq 200000").with(|app| app.log_path.clear()),
        );
        assert_eq!(node.wait_for_exit(&id).exit_code, 0);
    });
}
