//! Tests of the supervisor's loop. It runs on a thread, with a fake engine, and is spoken to over
//! its real socket. So these tests need no root.

mod apps;
mod commands;
mod fake_engine;
mod stopping;

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::Result;
use protocol::error::Code;
use protocol::reply::Kind as Reply;
use protocol::request::Kind as Request;
use protocol::{App, AppStatus, Empty, Hello, Log, Pod, capability, frame, status_file};
use tempfile::TempDir;

use self::fake_engine::{Action, Controls};
use crate::engine::{Event, Task};

/// How long to wait for something before the test counts as hung.
const HANG_TIMEOUT: Duration = Duration::from_secs(60);
const DONE: Reply = Reply::Done(Empty {});
/// The task of the first app that a test starts.
const APP: Task = Task(1);
const APP_PID: i32 = 42;

/// A running supervisor, and the controls of its engine.
struct TestPod {
    dir: TempDir,
    engine: Controls,
    supervisor: JoinHandle<Result<()>>,
}

impl TestPod {
    /// Starts a supervisor that has not been sent its pod.
    fn launch() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let listener = UnixListener::bind(dir.path().join("socket")).unwrap();
        listener.set_nonblocking(true).unwrap();
        let (engine, controls) = fake_engine::pair();

        let pod_dir = dir.path().to_owned();
        let supervisor = thread::spawn(move || {
            fake_engine::prepare(engine);
            let signals = super::catch_signals()?;
            let capabilities = &[capability::AWAIT_OUTPUT];
            super::serve_pod(
                &pod_dir,
                fake_engine::create,
                capabilities,
                &listener,
                &signals,
            )
        });
        Self {
            dir,
            engine: controls,
            supervisor,
        }
    }

    /// Starts a supervisor, and sends it its pod.
    fn new() -> Self {
        let pod = Self::launch();
        assert_eq!(pod.call(Request::Init(Pod::default())).reply(), DONE);
        pod
    }

    fn call(&self, request: Request) -> Call {
        let socket = UnixStream::connect(self.dir.path().join("socket")).unwrap();
        socket.set_read_timeout(Some(HANG_TIMEOUT)).unwrap();
        let mut call = Call {
            socket,
            received: Vec::new(),
        };
        call.send(request);
        call
    }

    fn watch(&self) -> (Call, Hello) {
        let mut call = self.call(Request::Watch(Empty {}));
        match call.reply() {
            Reply::Hello(hello) => (call, hello),
            other => panic!("{other:?} is no hello"),
        }
    }

    /// Makes the bundle of the app `web`, and returns its start message.
    fn app(&self) -> App {
        let bundle = self.dir.path().join("web");
        fs::create_dir_all(&bundle).unwrap();
        App {
            id: "web".into(),
            bundle: bundle.display().to_string(),
            log: Some(Log {
                directory: self.dir.path().display().to_string(),
                path: "web.log".into(),
                ..Default::default()
            }),
            stop_signal: libc::SIGQUIT,
            grace_seconds: 3600,
            ..App::default()
        }
    }

    /// Starts `app` as the task [`APP`].
    fn start(&self, app: App) -> AppStatus {
        let mut call = self.call(Request::Start(app));
        self.engine.expect("start web");
        self.report(Event::Started {
            task: APP,
            pid: APP_PID,
        });
        call.status()
    }

    fn report(&self, event: Event) {
        self.engine.act(Action::Report(event));
    }

    fn report_exit(&self, task: Task, code: i32) {
        self.report(Event::Exited {
            task,
            code,
            exceeded: None,
            oom_kills: 0,
            at: protocol::now(),
        });
    }
}

/// Returns what the status file of `web` says.
fn recorded_status(pod_dir: &Path) -> AppStatus {
    status_file::read(&pod_dir.join("web")).unwrap().unwrap()
}

/// Returns the records in the log of `web`, without their times.
fn logged(pod_dir: &Path) -> Vec<String> {
    let text = fs::read_to_string(pod_dir.join("web.log")).unwrap();
    text.lines()
        .map(|line| line.split_once(' ').unwrap().1.to_owned())
        .collect()
}

/// One connection to the supervisor.
struct Call {
    socket: UnixStream,
    received: Vec<u8>,
}

impl Call {
    fn send(&mut self, request: Request) {
        let mut bytes = Vec::new();
        frame::encode(&protocol::Request::from(request), &mut bytes).unwrap();
        self.socket.write_all(&bytes).unwrap();
    }

    #[track_caller]
    fn reply(&mut self) -> Reply {
        loop {
            if let Some(reply) = frame::decode::<protocol::Reply>(&mut self.received).unwrap() {
                return reply.kind.unwrap();
            }
            let mut buffer = [0; 1024];
            let length = self.socket.read(&mut buffer).unwrap();
            assert_ne!(length, 0, "the supervisor has closed the connection");
            self.received.extend_from_slice(&buffer[..length]);
        }
    }

    #[track_caller]
    fn status(&mut self) -> AppStatus {
        match self.reply() {
            Reply::Status(status) => status,
            other => panic!("{other:?} is no status"),
        }
    }

    #[track_caller]
    fn failure_code(&mut self) -> Code {
        match self.reply() {
            Reply::Failure(failure) => failure.code(),
            other => panic!("{other:?} is no failure"),
        }
    }
}
