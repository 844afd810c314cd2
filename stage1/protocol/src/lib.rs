//! The contract between nacelle's daemon and a stage1, which is the program that runs a pod.
//!
//! This crate has the messages of `stage1.proto`, their framing, the status file and the parts of an app's bundle.
//! `docs/stage1.md` explains how to write a stage1 with them.

pub mod error;
pub mod frame;
pub mod oci;
pub mod status_file;

include!(concat!(env!("OUT_DIR"), "/nacelle.stage1.rs"));

pub const VERSION: u32 = 1;

/// A file in the pod's directory, in which a stage1 that gives up says why.
pub const LAST_WORDS: &str = "last-words";
/// Links of the pod's network that have this name are the stage1's own, and are left out of statistics.
pub const TAP_PREFIX: &str = "nacelle";

/// The parts of an app's bundle.
pub mod bundle {
    pub const CONFIG: &str = "config.json";
    pub const ROOTFS: &str = "rootfs";
    pub const UPPER: &str = "upper";
    pub const WORK: &str = "work";
    pub const STATUS: &str = "status";
}

impl From<request::Kind> for Request {
    fn from(kind: request::Kind) -> Self {
        Self { kind: Some(kind) }
    }
}

impl From<reply::Kind> for Reply {
    fn from(kind: reply::Kind) -> Self {
        Self { kind: Some(kind) }
    }
}

impl Hierarchy {
    /// Returns true if this is a v1 hierarchy with that controller.
    pub fn has(&self, controller: &str) -> bool {
        self.controllers.iter().any(|name| name == controller)
    }
}

impl AppStatus {
    /// The exit code of an app that could not start, as other runtimes report it.
    const START_FAILED: i32 = 128;

    pub fn start_failed(id: String, failure: Failure) -> Self {
        Self {
            id,
            finished_at: now(),
            exit_code: Self::START_FAILED,
            start_error: failure.message,
            start_error_code: failure.code,
            ..Self::default()
        }
    }

    /// For an app whose true end died with its supervisor.
    pub fn lost(self, why: Option<String>) -> Self {
        Self {
            pid: 0,
            finished_at: now(),
            exit_code: 255,
            lost: true,
            why_lost: why.unwrap_or_default(),
            ..self
        }
    }

    /// Why it could not start, or why its exit is unknown.
    pub fn failure(&self) -> &str {
        match self {
            Self {
                lost: false,
                start_error,
                ..
            } => start_error,
            Self { why_lost, .. } if !why_lost.is_empty() => why_lost,
            _ => "the pod's supervisor ended before the app did",
        }
    }

    /// How it ended, in CRI's word. Empty until it has.
    pub fn reason(&self) -> &'static str {
        match self {
            _ if !self.has_exited() => "",
            _ if !self.start_error.is_empty() => "StartError",
            Self { lost: true, .. } => "Unknown",
            Self {
                oom_killed: true, ..
            } => "OOMKilled",
            Self { exit_code: 0, .. } => "Completed",
            _ => "Error",
        }
    }

    pub fn is_running(&self) -> bool {
        self.started_at != 0 && !self.has_exited()
    }

    pub fn has_exited(&self) -> bool {
        self.finished_at != 0
    }
}

/// Unix nanoseconds, the unit of every time in the protocol.
pub fn now() -> i64 {
    let since_epoch = std::time::SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default();
    i64::try_from(since_epoch.as_nanos()).unwrap_or(i64::MAX)
}
