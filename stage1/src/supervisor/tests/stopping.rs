//! When and how the supervisor ends.

use protocol::EXIT_REASON_FILE;

use super::*;

#[test]
fn a_supervisor_without_a_pod_exits_with_its_last_connection() {
    let pod = TestPod::launch();
    drop(pod.watch());
    pod.supervisor.join().unwrap().unwrap();
}

#[test]
fn killing_the_pod_records_the_exits() {
    let pod = TestPod::new();
    pod.start(pod.app());

    let _call = pod.call(Request::KillPod(Empty {}));
    pod.engine.expect("kill 1");
    pod.report_exit(APP, 137);
    pod.supervisor.join().unwrap().unwrap();
    assert_eq!(recorded_status(pod.dir.path()).exit_code, 137);
}

#[test]
fn sigterm_sends_each_app_its_stop_signal_and_waits() {
    let pod = TestPod::new();
    pod.start(pod.app());

    pod.engine.act(Action::Terminate);
    pod.engine.expect(&format!("signal 1 {}", libc::SIGQUIT));
    pod.report_exit(APP, 0);
    pod.supervisor.join().unwrap().unwrap();
    pod.engine.expect_nothing();
    assert_eq!(recorded_status(pod.dir.path()).reason(), "Completed");
}

#[test]
fn an_app_is_killed_when_its_grace_period_is_over() {
    let pod = TestPod::new();
    pod.start(App {
        grace_seconds: 0,
        ..pod.app()
    });

    pod.engine.act(Action::Terminate);
    pod.engine.expect(&format!("signal 1 {}", libc::SIGQUIT));
    pod.engine.expect("kill 1");
}

#[test]
fn an_engine_that_fails_leaves_whole_logs_and_the_reason() {
    let pod = TestPod::new();
    pod.start(pod.app());

    pod.engine.act(Action::Print(APP, "unfinished"));
    pod.engine.act(Action::Fail("the guest has panicked"));
    pod.supervisor.join().unwrap().unwrap_err();

    let reason = fs::read_to_string(pod.dir.path().join(EXIT_REASON_FILE)).unwrap();
    assert_eq!(reason, "the guest has panicked");
    assert_eq!(logged(pod.dir.path()), ["stdout P unfinished"]);
}
