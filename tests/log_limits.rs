//! Tests the operator's limits on the rate and the size of an app's log.

use std::fs;

use lab::api::ReopenContainerLogRequest;
use lab::request::{app, volume};
use lab::shell::write;
use lab::{Init, call, eventually, in_node};

/// Returns the sum of the numbers in the notices that say how many records were dropped.
fn count_dropped(notices: &str) -> usize {
    let count = |line: &str| {
        line.strip_prefix("nacelle: dropped ")?
            .split(' ')
            .next()?
            .parse::<usize>()
            .ok()
    };
    notices.lines().filter_map(count).sum()
}

#[test]
fn a_flood_is_cut_to_the_rate_and_every_record_is_accounted_for() {
    in_node(Init::Systemd, |node| {
        node.restart_daemon(&["--log-rate-limit", "16KiB"]);
        let id = node.add(
            &node.run_host_network_pod(),
            app("flood", "seq 100000; sleep 2; echo last"),
        );
        let status = node.wait_for_exit(&id);

        let log = node.log(&id);
        assert!(log.stdout.starts_with("1\n2\n") && log.stdout.ends_with("\nlast\n"));
        assert!(
            log.stderr.contains("limited to 16384 bytes a second"),
            "{}",
            log.stderr
        );
        assert_eq!(
            log.stdout.lines().count() + count_dropped(&log.stderr),
            100_001
        );

        let seconds = (status.finished_at - status.started_at).unsigned_abs() / 1_000_000_000 + 2;
        assert!(fs::metadata(status.log_path).unwrap().len() <= seconds * (17 << 10));
    });
}

#[test]
fn a_log_never_outgrows_its_size_and_goes_on_after_a_rotation() {
    in_node(Init::Systemd, |node| {
        node.restart_daemon(&["--log-size-limit", "64KiB"]);
        let script =
            "seq 20000; touch /cues/written; until [ -e /cues/go ]; do sleep 0.1; done; echo after";
        let config = app("burst", script).mounting(volume("/var/cues", "/cues"));
        let id = node.add(&node.run_host_network_pod(), config);
        eventually("the app has written all", || {
            fs::exists("/var/cues/written").unwrap()
        });
        eventually("the log is full", || {
            node.log(&id).stderr.contains("limited to 65536 bytes")
        });

        let path = node.status(&id).log_path;
        fs::rename(&path, "/var/log/pods/rotated").unwrap();
        let request = ReopenContainerLogRequest {
            container_id: id.clone(),
        };
        call!(node.runtime.reopen_container_log(request)).unwrap();
        write("/var/cues/go", "");
        node.wait_for_exit(&id);

        assert!(
            (60 << 10..=64 << 10).contains(&fs::metadata("/var/log/pods/rotated").unwrap().len())
        );
        let (old, new) = (lab::log::Log::read("/var/log/pods/rotated"), node.log(&id));
        assert!(new.stdout.ends_with("after\n"), "{new:?}");
        let written = old.stdout.lines().count() + new.stdout.lines().count();
        assert_eq!(written + count_dropped(&new.stderr), 20_001);
    });
}
