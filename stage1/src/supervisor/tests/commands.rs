//! How the supervisor connects its clients to execs.

use protocol::Exec;

use super::*;

const COMMAND: Task = Task(2);

fn exec(handle: u64) -> Request {
    Request::Exec(Exec {
        app: "web".into(),
        args: vec!["cat".into()],
        stdin: true,
        handle,
        ..Exec::default()
    })
}

/// Starts the app, and a command in it as the task [`COMMAND`].
fn start_command(pod: &TestPod, handle: u64) -> Call {
    pod.start(pod.app());
    let mut call = pod.call(exec(handle));
    pod.engine.expect("exec 1 cat");
    pod.report(Event::Started {
        task: COMMAND,
        pid: APP_PID + 1,
    });
    assert_eq!(call.reply(), DONE);
    call
}

#[test]
fn an_exec_carries_input_output_and_the_exit_code() {
    let pod = TestPod::new();
    let mut call = start_command(&pod, 0);

    call.send(Request::Input(b"in".into()));
    pod.engine.expect("write 2 in");
    pod.report(Event::InputTaken(COMMAND));
    call.send(Request::CloseInput(Empty {}));
    pod.engine.expect("close_input 2");

    pod.engine.act(Action::Print(COMMAND, "out\n"));
    pod.report_exit(COMMAND, 7);
    assert_eq!(call.reply(), Reply::Stdout(b"out\n".into()));
    assert_eq!(call.reply(), Reply::Exit(7));
    assert!(logged(pod.dir.path()).is_empty());
}

#[test]
fn an_exec_needs_a_running_app() {
    let pod = TestPod::new();
    assert_eq!(pod.call(exec(0)).failure_code(), Code::FailedPrecondition);
    pod.engine.expect_nothing();
}

#[test]
fn a_command_is_killed_when_its_caller_leaves() {
    let pod = TestPod::new();
    drop(start_command(&pod, 0));
    pod.engine.expect("kill 2");
}

#[test]
fn a_command_with_a_handle_only_loses_its_input_when_its_caller_leaves() {
    let pod = TestPod::new();
    drop(start_command(&pod, 9));
    pod.engine.expect("close_input 2");

    // Once this is answered, the supervisor has done all that it does for the caller's leaving.
    pod.watch();
    pod.engine.expect_nothing();
}

#[test]
fn a_command_is_killed_by_its_handle() {
    let pod = TestPod::new();
    let _call = start_command(&pod, 9);

    assert_eq!(pod.call(Request::KillExec(8)).reply(), DONE);
    pod.engine.expect_nothing();
    assert_eq!(pod.call(Request::KillExec(9)).reply(), DONE);
    pod.engine.expect("kill 2");
}
