//! What a client knows of one of its apps, and the checks of the daemon's answers against that.

use fastrand::Rng;

use crate::api::{ContainerConfig, ContainerStatus};
use crate::log::Log;
use crate::request;

/// The exit code of an app that SIGKILL has ended.
const KILLED: i32 = 137;

/// What an app does. Each prints numbered lines, then their count on standard error, and exits with
/// a code of its own.
pub struct Script {
    /// The code that the app exits with, unless it is killed.
    pub exit_code: i32,
    /// How many lines the app prints. With `None`, it goes on until it gets SIGTERM.
    lines: Option<usize>,
}

impl Script {
    /// Chooses what an app does.
    pub fn random(random: &mut Rng) -> Self {
        let exit_code = random.i32(0..100);
        let lines = if random.bool() {
            Some(random.usize(1..20_000))
        } else {
            None
        };
        Self { exit_code, lines }
    }

    /// Returns whether the app runs until it is stopped.
    pub fn runs_until_stopped(&self) -> bool {
        self.lines.is_none()
    }

    /// Returns the request for an app that runs this script.
    pub fn app(&self, name: &str) -> ContainerConfig {
        let print = match self.lines {
            Some(lines) => format!("i={lines}; seq $i"),
            None => {
                "trap stop=1 TERM; until [ $stop ]; do echo $((i += 1)); usleep 100000; done".into()
            }
        };
        let script = format!("{print}; echo $i >&2; exit {}", self.exit_code);
        request::app(name, &script)
    }
}

/// What has been done to an app's pod, which decides how the app may have ended.
#[derive(Clone, Copy)]
pub struct PodHistory {
    /// Whether the client has stopped the pod.
    pub was_stopped: bool,
    /// Whether a fault has killed the pod's supervisor.
    pub was_killed: bool,
}

/// An app that a client has created and started.
pub struct KnownApp {
    /// The app's ID.
    pub id: String,
    /// What the app does.
    pub script: Script,
    /// The PID that was reported after the start, if the app runs until it is stopped.
    pub pid: Option<i64>,
    /// Whether the client has stopped the app.
    pub was_stopped: bool,
    /// The status with which the app was first reported as exited.
    pub exit: Option<ContainerStatus>,
}

impl KnownApp {
    /// Asserts that the app's PID, status and log agree with all that the client knows.
    pub fn check(&mut self, pid: i64, status: ContainerStatus, pod: PodHistory) {
        if let Some(exit) = &self.exit {
            assert_eq!(&status, exit, "an exit has changed");
            return;
        }
        let log = Log::read(&status.log_path);
        assert_no_line_is_missing(&log, &status.log_path);

        if status.finished_at == 0 {
            let was_stopped = pod.was_stopped || self.was_stopped;
            assert!(!was_stopped, "a stopped app still runs: {status:?}");
            if let Some(first_pid) = self.pid {
                assert_eq!(pid, first_pid, "a PID has changed: {status:?}");
            }
            return;
        }
        self.check_exit(&status, &log, pod);
        self.exit = Some(status);
    }

    /// Asserts that the app has ended in the way of its script, or had a reason not to.
    fn check_exit(&self, status: &ContainerStatus, log: &Log, pod: PodHistory) {
        if status.exit_code != self.script.exit_code {
            let was_killed_by_stop = pod.was_stopped && status.exit_code == KILLED;
            assert!(
                pod.was_killed || was_killed_by_stop,
                "an exit code is wrong: {status:?}"
            );
            return;
        }
        assert!(
            self.was_stopped || !self.script.runs_until_stopped(),
            "an app got a SIGTERM that nobody asked for: {status:?}"
        );
        assert_eq!(
            log.stdout.lines().count().to_string(),
            log.stderr.trim(),
            "the end of {} is missing",
            status.log_path
        );
    }
}

/// Asserts that the complete lines of a log are numbered from 1, with no gap.
fn assert_no_line_is_missing(log: &Log, path: &str) {
    for (line, number) in log.stdout.split_inclusive('\n').zip(1..) {
        if let Some(line) = line.strip_suffix('\n') {
            assert_eq!(line, number.to_string(), "there is a gap in {path}");
        }
    }
}
