//! How the supervisor starts an app, and records and reports its exit.

use protocol::{Failure, Limit};

use super::*;

#[test]
fn a_new_watcher_learns_of_the_running_apps_and_the_capabilities() {
    let pod = TestPod::new();
    let running = pod.start(pod.app());
    assert_eq!(running.pid, APP_PID);
    assert_eq!(recorded_status(pod.dir.path()), running);

    let (_, hello) = pod.watch();
    assert_eq!(hello.apps, [running]);
    assert_eq!(hello.capabilities, [capability::AWAIT_OUTPUT]);
}

#[test]
fn whoever_hears_of_an_exit_finds_the_whole_log_and_the_status_file() {
    let pod = TestPod::new();
    pod.start(pod.app());
    let (mut watcher, _) = pod.watch();

    pod.engine.act(Action::Print(APP, "whole\nunfinished"));
    pod.report(Event::Exited {
        task: APP,
        code: 137,
        exceeded: Some(Limit::Pod),
        oom_kills: 1,
        at: protocol::now(),
    });

    let exited = watcher.status();
    assert_eq!(exited.exit_code, 137);
    assert_eq!(exited.reason(), "OOMKilled");
    assert_eq!(recorded_status(pod.dir.path()), exited);
    assert_eq!(
        logged(pod.dir.path()),
        ["stdout F whole", "stdout P unfinished"]
    );
}

#[test]
fn an_app_starts_only_once() {
    let pod = TestPod::new();
    let running = pod.start(pod.app());
    assert_eq!(pod.call(Request::Start(pod.app())).status(), running);

    let (mut watcher, _) = pod.watch();
    pod.report_exit(APP, 3);
    let exited = watcher.status();
    assert_eq!(pod.call(Request::Start(pod.app())).status(), exited);
    pod.engine.expect_nothing();
}

#[test]
fn an_exit_that_cannot_be_recorded_is_kept_for_the_next_watcher() {
    let pod = TestPod::new();
    pod.start(pod.app());
    fs::remove_dir_all(pod.dir.path().join("web")).unwrap();

    let (mut watcher, _) = pod.watch();
    pod.report_exit(APP, 3);
    let exited = watcher.status();
    assert_eq!(pod.watch().1.apps, [exited]);
}

#[test]
fn a_failed_start_is_the_apps_final_status() {
    let pod = TestPod::new();
    let mut start = pod.call(Request::Start(pod.app()));
    pod.engine.expect("start web");
    let failure = Failure::new(Code::NotFound, "no such program");
    pod.report(Event::Failed(APP, failure));

    let status = start.status();
    assert_eq!(status.reason(), "StartError");
    assert_eq!(status.start_error, "no such program");
    assert_eq!(recorded_status(pod.dir.path()), status);
}

#[test]
fn an_app_that_needs_a_missing_capability_never_reaches_the_engine() {
    let pod = TestPod::new();
    let app = App {
        needs: vec![capability::INTEL_RDT.into()],
        ..pod.app()
    };

    let status = pod.call(Request::Start(app)).status();
    assert!(status.start_error.contains("intel-rdt"), "{status:?}");
    pod.engine.expect_nothing();
}

#[test]
fn the_pod_is_set_up_only_once() {
    let pod = TestPod::new();
    let mut again = pod.call(Request::Init(Pod::default()));
    assert_eq!(again.failure_code(), Code::AlreadyExists);
}
